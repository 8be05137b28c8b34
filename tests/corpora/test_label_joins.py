"""Joining label tables: keys, visits, dates and Unicode normalization."""

import datetime
import io
import unicodedata

import openpyxl
import pandas as pd
import pytest

import embedstore
from embedstore import SourceError, UsageError
from embedstore.store.catalog import Catalog, write_delta
from embedstore.store.filters import compute_filter_mask
from helpers.audio import make_noise, write_audio
from helpers.cli import run_cli
from helpers.files import write_file
from helpers.results import has_note
from helpers.tables import list_manifest_rows

PATTERN = "{speaker}/visit{visit}.wav"


@pytest.fixture
def run_label(corpus, extract, store, tmp_path):
    """Extract two visits of two speakers, and return a function that applies a CSV's labels."""
    for index in range(4):
        write_audio(corpus / f"P{index // 2 + 1}/visit{index % 2 + 1}.wav", make_noise(0.3, index))
    extract(corpus, pattern=PATTERN)
    return lambda text, **options: embedstore.label(
        store, write_file(tmp_path / "l.csv", text), **options
    )


@pytest.mark.parametrize(
    ("header", "on"),
    [
        ("speaker,visit", None),
        ("Record ID,Visit", None),
        ("record_id,visit", "speaker=record_id,visit"),
        ("pid,redcap_repeat_instance", "visit=redcap_repeat_instance, Speaker=PID"),
    ],
)
def test_labels_are_joined_by_speaker_and_visit(run_label, read_column, header, on):
    run_label(f"{header},phq\nP1,01,5\nP1,2.0,9\nP2,1,6", on=on)
    assert read_column("phq") == [5, 9, 6, "-"]
    assert read_column("visit") == [1, 2, 1, 2]


def test_extract_accepts_join_keys(run_label, corpus, store, tmp_path, read_column):
    table = write_file(tmp_path / "l.csv", "id,t,phq\nP1,2,9")
    options = ("--pattern", PATTERN, "--labels", table, "--on", "speaker=id,visit=t")
    assert "has no row for 3 visits" in run_cli("extract", corpus, store, *options).stderr
    assert read_column("phq") == ["-", 9, "-", "-"]


@pytest.mark.parametrize(
    ("text", "on", "message"),
    [
        ("speaker,visit,phq\nP1,1,5", "speaker", "would overwrite visit"),
        ("speaker,t,visit,phq\nP1,1,x,5", "speaker,visit=t", "would overwrite"),
        ("speaker,redcap_event_name,phq\nP1,base,5", None, "on='speaker,visit=redcap_event_name'"),
        ("speaker,n,phq\nP1,1,5\nP1,2,9", None, "name the columns to match, as in `on="),
        ("speaker,visit,phq\nP1,base,5", None, "It has 'P1 base'; the segments have 'P1 1'"),
        ("pid,phq\nP1,5", None, "on='speaker=id'"),
        ("pid,phq\nP1,5", "pid=speaker", "no header"),
        ("speaker,wave,phq\nP1,1,5", "speaker,wave", "the segments have: path, speaker, visit"),
    ],
)
def test_ambiguous_join_leaves_the_store_unchanged(run_label, store, text, on, message):
    original_segments = embedstore.open(store).segments
    with pytest.raises((SourceError, UsageError), match=message):
        run_label(text, on=on)
    assert embedstore.open(store).segments.equals(original_segments)


def test_shared_varying_column_requires_explicit_keys(run_label, read_column):
    run_label("speaker,visit,task\nP1,1,read\nP1,2,talk")
    with pytest.raises(SourceError, match=r"on='speaker,task'.*`on='speaker'`\."):
        run_label("speaker,task,score\nP1,read,3")
    run_label("speaker,task,score\nP1,READ,3", on="speaker,task")
    assert read_column("score") == [3, "-", "-", "-"]


def test_non_numeric_channel_column_becomes_a_label(run_label, read_column):
    run_label("speaker,channel\nP1,phone\nP2,zoom")
    assert read_column("label_channel") == ["phone", "phone", "zoom", "zoom"]


def format_date_table(*dates):
    rows = (f'P{index // 2 + 1},{index % 2 + 1},"{date}"' for index, date in enumerate(dates))
    return "\n".join(["speaker,visit,seen", *rows])


@pytest.mark.parametrize(
    "date_format",
    [
        "%d/%m/%Y",
        "%m/%d/%Y",
        "%d.%m.%Y",
        "%Y/%m/%d",
        "%d-%b-%y",
        "%B %d, %Y",
        "%d%b%Y",
        "%Y年%m月%d日",
    ],
)
def test_dates_in_any_format_are_normalized_and_filtered(
    run_label, store, read_column, date_format
):
    iso_dates = ["2021-12-03", "2022-01-25", "2021-03-04", "2020-11-30"]
    run_label(
        format_date_table(
            *(datetime.date.fromisoformat(date).strftime(date_format) for date in iso_dates)
        )
    )
    assert read_column("seen") == iso_dates
    segments = embedstore.open(store).segments
    mask = compute_filter_mask(segments, "seen >= 2021-04-01")
    assert mask.tolist() == [True, True, False, False]
    mask = compute_filter_mask(segments, "seen in ('4 March 2021', 25/1/2022)")
    assert mask.tolist() == [False, True, True, False]
    with pytest.raises(UsageError, match="write it year first"):
        compute_filter_mask(segments, "seen < 01/04/2021")


def test_ambiguous_dates_require_an_order_for_comparisons(run_label, store, read_column):
    table = format_date_table("03/04/2021", "01/05/2021")
    assert has_note(run_label(table), "kept as typed")
    segments = embedstore.open(store).segments
    mask = compute_filter_mask(segments, "seen == 03/04/2021")
    assert mask.tolist() == [True, False, False, False]
    with pytest.raises(UsageError, match="dates='dmy'"):
        compute_filter_mask(segments, "seen > 2021-04-01")
    with pytest.raises(UsageError, match="dates='dmy'"):
        run_label("speaker,seen,phq\nP1,2021-04-03,7", on="speaker,seen")
    run_label(table, dates="dmy")
    run_label("speaker,seen,phq\nP1,3 Apr 2021,7", on="speaker,seen")
    assert read_column("seen")[:2] == ["2021-04-03", "2021-05-01"]
    assert read_column("phq")[:2] == [7, "-"]


def test_date_filters_handle_times_and_non_dates():
    dates = ["3/25/2021 2:30 PM", "2021-03-26T09:00:00", "NA", "2021-03-24"]
    segments = pd.DataFrame({"seen": dates, "odd": [*dates[:3], "soon"]})
    mask = compute_filter_mask(segments, "seen <= 2021-03-25")
    assert mask.tolist() == [True, False, False, True]
    mask = compute_filter_mask(segments, "not seen > '2021-03-25 14:00'")
    assert mask.tolist() == [False, False, False, True]
    with pytest.raises(UsageError, match="but also 'soon'"):
        compute_filter_mask(segments, "odd < 2021-03-25")


def test_date_like_codes_are_not_converted(tmp_path):
    rows = list_manifest_rows(tmp_path / "m.csv", "path,code,version\na.wav,01-15-03,1.2.10")
    assert rows[["label:code", "label:version"]].values.tolist() == [["01-15-03", "1.2.10"]]


def test_unicode_variants_are_normalized(tmp_path):
    clean_csv = "path,speaker,start,phq 9,note\na.wav,Zoë 01,1.5,12,好，很好\n"
    variant_csv = "path,speaker\u200b,start,phq\u00a09,note\n"
    variant_csv += "a.wav,Zoe\u0308\u00a0０１,１．５,１２\u200e,好，很好\n"
    pd.testing.assert_frame_equal(
        list_manifest_rows(tmp_path / "m.csv", variant_csv),
        list_manifest_rows(tmp_path / "m.csv", clean_csv),
    )


def test_decomposed_file_names_match_composed_ones(corpus, extract, store, read_column):
    for number, normal_form in enumerate(("NFD", "NFC")):
        write_audio(
            corpus / unicodedata.normalize(normal_form, f"é{number}/Zoë_{number}.wav"),
            make_noise(0.3, number),
        )
    extract(corpus, pattern="é?/{speaker}_*.wav")
    assert read_column("speaker") == ["Zoë", "Zoë"]
    embedstore.label(store, write_file(corpus / "l.csv", "path,phq\nZoë_0,1\nZoe\u0308_1.wav,2"))
    assert read_column("phq") == [1, 2]
    assert extract(write_file(corpus / "m.csv", "path\né0/Zoë_0.wav"))["reused"] == 1


def test_stored_unicode_variants_are_one_speaker(run_label, store, read_column):
    rows = Catalog(store).get_rows()[["source", "id"]]
    write_delta(store, labelled=rows.assign(speaker=["Zoë", "Zoe\u0308", "P2", "P2"]))
    assert read_column("speaker") == ["Zoë", "Zoë", "P2", "P2"]
    assert embedstore.forget(store, speaker="Zoe\u0308", yes=True)["segments"] == 2


def test_merged_excel_cells_are_expanded(tmp_path):
    workbook = openpyxl.Workbook()
    rows = [["Study"], ["path", "speaker", "PHQ"], [None, None, "before", "after"]]
    for row in [*rows, ["a.wav", "P1", 3, 4], ["b.wav", None, 0], ["c.wav", None, 5, 6]]:
        workbook.active.append(row)
    for cell_range in ("A1:D1", "A2:A3", "B2:B3", "C2:D2", "B4:B5", "C5:D5"):
        workbook.active.merge_cells(cell_range)
    buffer = io.BytesIO()
    workbook.save(buffer)
    clean_csv = "path,speaker,phq before,phq after\na.wav,P1,3,4\nb.wav,P1,0,0\nc.wav,,5,6"
    pd.testing.assert_frame_equal(
        list_manifest_rows(tmp_path / "m.xlsx", buffer.getvalue()),
        list_manifest_rows(tmp_path / "m.csv", clean_csv),
    )


@pytest.mark.parametrize(
    ("filename", "program"), [("a.sav", "SPSS"), ("a.dta", "Stata"), ("a.RData", "R")]
)
def test_statistics_file_error_has_an_export_hint(run_label, store, tmp_path, filename, program):
    path = write_file(tmp_path / filename, b"\0\1")
    for command in (("label", store, path), ("extract", path, store)):
        assert f"in {program}, export it as CSV" in run_cli(*command).stderr


def test_label_that_distinguishes_visits_is_not_overwritten(corpus, extract, store, tmp_path):
    for index in range(2):
        write_audio(corpus / f"P1/{index}.wav", make_noise(0.3, index))
    extract(corpus, pattern="{speaker}/{step}.wav")
    for text, on in (("speaker,step\nP1,1", None), ("speaker,step,phq\nP1,1,9", "speaker")):
        with pytest.raises(SourceError, match="would overwrite step"):
            embedstore.label(store, write_file(tmp_path / "l.csv", text), on=on)


@pytest.mark.parametrize("column", ["redcap_repeat_instance", "VISCODE"])
def test_unmatched_visit_column_is_rejected(run_label, column):
    with pytest.raises(SourceError, match="If a row is about one visit"):
        run_label(f"record_id,{column},phq\nP1,1,10\nP2,2,4")


def test_redcap_row_without_a_visit_is_broadcast(run_label, read_column):
    table = "record_id,instance,sex,phq\nP1,,f,\nP1,1,,5\nP1,2,,9\nP2,,m,3\nP2,1,,6"
    result = run_label(table, on="speaker=record_id,visit=instance")
    assert read_column("sex") == ["f", "f", "-", "-"]
    assert len(result["skipped"]) == 1  # a score without its visit


@pytest.mark.parametrize("table_date", ["2021-03-25", "25/03/2021 14:30"])
def test_date_in_a_file_name_matches_the_table_date(
    corpus, extract, read_column, tmp_path, table_date
):
    write_audio(corpus / "P1/20210325.wav", make_noise(0.3))
    table = write_file(tmp_path / "l.csv", f"speaker,date,phq\nP1,{table_date},7")
    extract(corpus, pattern="{speaker}/{date}.wav", labels=table, on="speaker,date")
    assert read_column("phq") == [7]
