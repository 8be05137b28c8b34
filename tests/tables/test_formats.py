"""Every table format gives the same listing as a clean CSV file, or raises SourceError."""

import datetime
import json

import pandas as pd
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from embedstore import SourceError, tables
from embedstore.message_log import MessageLog
from helpers.files import write_file
from helpers.tables import encode_xlsx, list_manifest_rows

CLEAN_CSV = (
    "path,speaker,start,end,score,group\nx/a.wav,007,0.5,62.5,1.5,Müller\nx/b.wav,7,1,,12,NA\n"
)
SEMICOLON_CSV = CLEAN_CSV.replace(",", ";").replace(".5", ",5")
RECORDS = [
    {
        "path": "x/a.wav",
        "speaker": "007",
        "start": 0.5,
        "end": 62.5,
        "score": 1.5,
        "group": "Müller",
    },
    {"path": "x/b.wav", "speaker": "7", "start": 1.0, "score": 12.0, "group": "NA"},
]


HEADER = list(RECORDS[0])
FIRST_ROW = list(RECORDS[0].values())
SECOND_ROW = ["x/b.wav", 7, 1, None, 12, "NA"]
CONTENT_BY_FILE_NAME = {
    "semicolons.csv": SEMICOLON_CSV,
    "sep-line.csv": "sep=;\n" + SEMICOLON_CSV,
    "tabs.tsv": SEMICOLON_CSV.replace(";", "\t"),
    "bom.csv": CLEAN_CSV.encode("utf-8-sig"),
    "utf16.txt": CLEAN_CSV.replace(",", "\t").encode("utf-16"),
    "windows.csv": CLEAN_CSV.replace("\n", "\r\n").replace("/", "\\").encode("cp1252"),
    "old-mac.csv": CLEAN_CSV.replace("\n", "\r"),
    "headers.CSV": CLEAN_CSV.replace("path,speaker,start", " Path ,SPEAKER,\u00a0Start"),
    "aliases.csv": CLEAN_CSV.replace(
        "path,speaker,start,end", "File,speaker_id,start_time,stop_time"
    ),
    "spaces.csv": CLEAN_CSV.replace(",", " , "),
    "empty-rows.csv": CLEAN_CSV.replace("\n", "\n\n,,,,,\n"),
    "title.csv": 'Study 7; "voices, by path\n,,\n' + CLEAN_CSV,
    "trailing.csv": CLEAN_CSV.replace("\n", ",,\n"),
    "joined.csv": CLEAN_CSV.replace("x/b", CLEAN_CSV.split("\n")[0] + "\nx/b"),
    "clock.csv": CLEAN_CSV.replace("62.5", "1:02.5").replace("0.5", "00:00:00.500"),
    "clock-comma.csv": SEMICOLON_CSV.replace("62,5", "1:02,5"),
    "dots.csv": CLEAN_CSV.replace("x/", "./y/../x//"),
    "lines.jsonl": "\n\n".join(map(json.dumps, RECORDS)),
    "columns.parquet": pd.DataFrame(RECORDS, index=[5, 3]).to_parquet(),
    "book.xlsx": encode_xlsx([["Notes"]], [["Title"], [], HEADER, FIRST_ROW, [], SECOND_ROW]),
    "formats.xlsx": encode_xlsx(
        [HEADER, ["x/a.wav", 7, 0.5, datetime.time(0, 1, 2, 500_000), 1.5, "Müller"], SECOND_ROW],
        number_formats=[("B2", "000"), ("D2", "mm:ss.0")],
    ),
}


def test_clean_csv_is_listed(tmp_path):
    rows = list_manifest_rows(tmp_path / "m.csv", CLEAN_CSV)
    assert rows[["path", "speaker", "spans", "label:score", "label:group"]].values.tolist() == [
        [str(tmp_path / "x/a.wav"), "007", "8000:1000000", "1.5", "Müller"],
        [str(tmp_path / "x/b.wav"), "7", "16000:", "12", "NA"],
    ]


@pytest.mark.parametrize("filename", CONTENT_BY_FILE_NAME)
def test_each_format_variant_matches_the_clean_csv(tmp_path, filename):
    pd.testing.assert_frame_equal(
        list_manifest_rows(tmp_path / filename, CONTENT_BY_FILE_NAME[filename]),
        list_manifest_rows(tmp_path / "m.csv", CLEAN_CSV),
    )


@pytest.mark.parametrize(
    ("encoding", "expected"),
    [
        ("gbk", ["抑郁", "健康"]),
        ("gbk", ["男", "女"]),
        ("big5", ["憂鬱", "健康"]),
        ("cp1251", ["депрессия", "контроль"]),
    ],
)
def test_legacy_encodings_are_detected(tmp_path, encoding, expected):
    text = f"path,group\na.wav,{expected[0]}\nb.wav,{expected[1]}\n"
    rows = list_manifest_rows(tmp_path / "m.csv", text.encode(encoding))
    assert rows["label:group"].tolist() == expected


def test_end_is_computed_from_start_and_duration(tmp_path):
    rows = list_manifest_rows(tmp_path / "m.csv", "path,start,duration\na.wav,1,2")
    assert rows["spans"][0] == "16000:48000"


@pytest.mark.parametrize(
    ("filename", "content", "message"),
    [
        ("m.csv", "Title\npath,start\n\na.wav,soon", "row 4: start 'soon' is not a time"),
        ("m.csv", "path,start\na.wav,-1", "row 2: start '-1'"),
        ("m.csv", "path,start\na.wav,1:75", "row 2: start '1:75'"),
        ("m.csv", 'path,start\na.wav,"1,234"', "row 2: .* decimal or a thousands comma"),
        ("m.csv", "path,start\na.wav,1,5", "row 2: it has 3 cells and the header 2"),
        ("m.csv", 'path,note\na.wav,"open\nb.wav,x', "row 2: a quotation mark"),
        ("m.csv", 'path,note,x\na.wav,"a,1\nb.wav,b,2\nc.wav,c",3', "join lines 2 to 4"),
        ("m.csv", "path,age,Age\na.wav,1,2", "two columns called 'age'"),
        ("m.csv", "path,speaker\n,1", "row 2: path '' is empty"),
        ("m.csv", "path,channel\na.wav,top", "row 2: channel 'top'"),
        ("m.csv", "a.wav,1", "no header with a column called path"),
        ("m.csv", "", "no header"),
        ("m.csv", "path\n", "no segments"),
        ("m.xlsx", "text", "not a readable workbook"),
        (
            "m.xlsx",
            encode_xlsx([HEADER, FIRST_ROW], [HEADER, SECOND_ROW]),
            "each contain such a table",
        ),
        ("m.xls", "", "save it as .xlsx"),
        ("m.jsonl", '{"path": "a"}\n{"path"', "row 2 is not JSON"),
        ("m.parquet", "text", "not readable Parquet"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_invalid_table_raises_source_error(tmp_path, filename, content, message):
    with pytest.raises(SourceError, match=message):
        list_manifest_rows(tmp_path / filename, content)


def test_table_over_the_size_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(tables.limits, "MAX_TABLE_BYTES", 10)
    with pytest.raises(SourceError, match="larger than 1 GiB"):
        list_manifest_rows(tmp_path / "m.csv", CLEAN_CSV)


@given(
    st.lists(st.text('ab ,;"\t\n=é', max_size=6).map(str.strip), min_size=1, max_size=4),
    st.sampled_from(",;\t"),
)
def test_quoted_text_round_trips(tmp_path_factory, notes, separator):
    # Such a cell is also valid as further rows of an unquoted TSV file.
    assume(not any("\n" in note and "\t" in note for note in notes))
    table = pd.DataFrame({"path": "a.wav", "note": notes}).to_csv(sep=separator, index=False)
    path = write_file(tmp_path_factory.mktemp("table") / "m.csv", table)
    assert tables.read_table(path, ["path"], MessageLog())["note"].tolist() == notes


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_encoding_is_detected_from_the_last_row_of_a_large_table(tmp_path, encoding):
    text = "path,group\n" + "a.wav,control\n" * 50_000 + "b.wav,Müller\n"
    path = write_file(tmp_path / "m.csv", text.encode(encoding))
    assert tables.read_table(path, ["path"], MessageLog())["group"].iloc[-1] == "Müller"


@pytest.mark.parametrize(
    "sentences",
    [
        ['"Come in.', "Sit down.", 'That is all."'],
        ['"Come in," said the nurse.', "Sit down.", "Yes."],
        ["Sit down.", "Yes.", '"Come in.'],
    ],
)
@pytest.mark.parametrize("trailing_cells", ["", "\tf"])
def test_quotation_marks_in_an_unquoted_tsv_are_text(tmp_path, sentences, trailing_cells):
    lines = [f"a.wav\t{sentence}{trailing_cells}" for sentence in ["sentence", *sentences]]
    text = "\n".join(lines).replace("a.wav", "path", 1)
    table = tables.read_table(write_file(tmp_path / "m.tsv", text), ["path"], MessageLog())
    assert table["sentence"].tolist() == sentences


def test_quoted_cell_that_may_contain_a_row_is_reported(tmp_path):
    notes = MessageLog()
    path = write_file(tmp_path / "m.csv", 'path,note\na.wav,"well, yes\nb.wav,no"')
    tables.read_table(path, ["path"], notes)
    assert "join lines 2 to 3 into one row" in notes[0]
