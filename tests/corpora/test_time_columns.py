"""Detecting and parsing time columns, and skipping invalid rows."""

import datetime
import json

import pandas as pd
import pytest

import embedstore
from embedstore import SourceError, UsageError
from helpers.audio import encode_wav, make_noise, make_tone, write_audio
from helpers.cli import run_cli
from helpers.files import write_file
from helpers.results import has_note
from helpers.tables import encode_xlsx, list_manifest_rows


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("Begin Time - ss.msec,End Time - ss.msec", "4.0,8.0"),
        ("Begin Time - hh:mm:ss.ms,Begin Time - msec,Duration - msec", "00:00:04.000,4000,4000"),
        ("tmin,tmax", "4,8"),
        ("onset (s),duration", "4,4"),
        ("onset,offset", "0:04,0:08"),
        ("offset,duration", "4,4"),
        ("from,to", "0:04,0:08"),
        ("Start (s),End (s)", "4,8"),
        ("start_ms,end_ms", "4000,8000"),
        ("StartTime [ms],EndTime", "4000,8000"),
        ("segment_start,segment_end", "4s,PT8S"),
        ("t_start,t_stop", "0 days 00:00:04,0 days 00:00:08"),
        ("开始时间,结束时间", "４,０：０８"),
    ],
)
def test_time_column_names_and_units_are_detected(tmp_path, header, cells):
    rows = list_manifest_rows(tmp_path / "m.csv", f"path,{header}\na.wav,{cells}")
    assert rows["spans"].tolist() == ["64000:128000"]


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("age_of_onset,illness_duration", "23,30"),
        ("phq_start,phq_end", "18,6"),
        ("start,end", "2021-03-04,2021-06-04"),
        ("duration,time", "300,pre"),
    ],
)
def test_non_time_columns_are_labels(tmp_path, header, cells):
    rows = list_manifest_rows(tmp_path / "m.csv", f"path,{header}\na.wav,{cells}")
    assert rows["spans"].tolist() == ["0:"]


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("onset", "1"),
        ("offset", "1"),
        ("onset,duration", "1,1"),
        ("onset,offset", "1,2"),
        ("story_start,story_end", "1,2"),
        ("timestamp,dur", "1,1"),
    ],
)
def test_ambiguous_columns_require_the_times_option(corpus, extract, read_column, header, cells):
    write_audio(corpus / "a.wav", make_noise(2))
    table = write_file(corpus / "m.csv", f"path,{header}\na.wav,{cells}")
    with pytest.raises(SourceError, match=r"times='seconds'.*times='labels'"):
        extract(table)
    extract(table, times="seconds")
    assert read_column("start") == [1]
    extract(table, times="labels")
    assert read_column("start") == [0]
    assert read_column(header.split(",")[0]) == [1]


def test_stored_onset_label_is_not_reread_as_a_time(corpus, extract):
    write_audio(corpus / "a.wav", make_noise(2))
    table = write_file(corpus / "m.csv", "path,onset,duration\na.wav,1,1\na.wav,0,1")
    extract(table, times="labels")
    with pytest.raises(SourceError, match="times='labels'"):
        extract(table)
    extract(table, times="seconds")
    assert has_note(extract(table), "such as an illness")


def test_conflicting_start_columns_are_rejected(tmp_path):
    with pytest.raises(SourceError, match="could each be the start"):
        list_manifest_rows(tmp_path / "m.csv", "path,start_time,start_ms\na.wav,14:30,200")


@pytest.mark.parametrize(("unit", "unit_rate"), [("ms", 1000), ("samples", 44_100)])
def test_other_units_are_suggested_and_converted(
    corpus, extract, store, read_column, unit, unit_rate
):
    write_file(corpus / "a.wav", encode_wav(make_tone(3, 440, 44_100), 44_100))
    table = write_file(
        corpus / "m.csv", f"wav,start,stop\na.wav,0,{unit_rate}\na.wav,{unit_rate},{3 * unit_rate}"
    )
    assert f"--times {unit}" in run_cli("extract", table, "--dry-run").stderr
    extract(table, times=unit)
    assert read_column("start") == [0, 1]
    assert read_column("end") == [1, 3]
    with pytest.raises(UsageError, match="says seconds"):
        extract(write_file(table, "path,start_s\na.wav,1"), times=unit)


def test_times_of_precut_clips_are_rejected(corpus, extract, read_column):
    for index in (1, 2):
        write_audio(corpus / f"{index}.wav", make_noise(1, index))
    table = write_file(corpus / "m.csv", "path,start,end\n1.wav,0.4,1.4\n2.wav,250,251")
    with pytest.raises(SourceError, match=r"cut already.*times='labels'"):
        extract(table)
    extract(table, times="labels")
    assert read_column("duration") == [1, 1]
    assert read_column("label_start") == [0.4, 250]


def test_pandas_timedeltas_are_parsed(tmp_path):
    times = {"start": pd.to_timedelta([4, 8.5], "s"), "end": pd.to_timedelta([8.5, None], "s")}
    table = pd.DataFrame({"file": "a.wav"} | times)
    for name, content in (("m.csv", table.to_csv(na_rep="NaT")), ("m.parquet", table.to_parquet())):
        rows = list_manifest_rows(tmp_path / name, content)
        assert rows["spans"].tolist() == ["64000:136000", "136000:"]


def test_excel_hours_are_read_as_minutes(tmp_path):
    cells = [datetime.timedelta(hours=23, minutes=50), datetime.timedelta(hours=24, minutes=10)]
    workbook = encode_xlsx(
        [["path", "start", "end"], ["a.wav", *cells]],
        number_formats=[("B2", "h:mm"), ("C2", "[h]:mm:ss")],
    )
    for name, content in (("m.xlsx", workbook), ("m.csv", "path,start,end\na.wav,23:50,24:10:00")):
        rows = list_manifest_rows(tmp_path / name, content)
        assert rows["spans"][0] == f"{1430 * 16_000}:{1450 * 16_000}"
    full_day_rows = list_manifest_rows(
        tmp_path / "m.csv", "path,start\na.wav,23:59:07\na.wav,24:10:00"
    )
    assert full_day_rows["spans"][1] == f"{87_000 * 16_000}:"


@pytest.mark.parametrize(
    "invalid_row",
    ["a.wav,-0.02,1", "a.wav,soon,1", "Total,,12 min 3", ",,7", "a.wav,1,5,2", "a.wav,1,0.5"],
)
def test_invalid_manifest_row_is_skipped(corpus, extract, read_column, invalid_row):
    write_audio(corpus / "a.wav", make_noise(2))
    result = extract(
        write_file(corpus / "m.csv", f"path,start,end\na.wav,0,1\n{invalid_row}\na.wav,1,2")
    )
    assert read_column("start") == [0, 1]
    assert [item["reason"][:5] for item in result["skipped"]] == ["row 3"]


def test_invalid_label_row_is_reported(corpus, extract, store, read_column):
    write_audio(corpus / "1/a.wav", make_noise(1))
    extract(corpus, pattern="{speaker}/*")
    result = embedstore.label(store, write_file(corpus / "l.csv", "speaker,phq\n1,5\n,5\nTotal,5"))
    assert read_column("phq") == [5]
    assert result["skipped"][0]["reason"] == "row 3: speaker '' is empty"


def test_nemo_manifest_with_json_suffix_is_read(tmp_path):
    records = [
        {"audio_filepath": "a.wav", "offset": index, "duration": 1, "text": "é"} for index in (0, 4)
    ]
    for content in ("\n".join(map(json.dumps, records)), json.dumps(records, indent=1)):
        rows = list_manifest_rows(tmp_path / "train.json", content.encode("utf-16"))
        assert rows["spans"].tolist() == ["0:16000", "64000:80000"]


@pytest.mark.parametrize(
    "header",
    ["task_start,end", "start,task_end", "StoryStart,StoryEnd", "t0,t1", "In,Out", "start1,end1"],
)
def test_inferred_column_pair_requires_the_times_option(corpus, extract, read_column, header):
    write_audio(corpus / "a.wav", make_noise(3))
    table = write_file(corpus / "m.csv", f"path,{header}\na.wav,1,2")
    with pytest.raises(SourceError, match="pass `times='seconds'"):
        extract(table)
    extract(table, times="seconds")
    assert read_column("start") == [1]
    assert read_column("end") == [2]


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("beg,len", "4,4"),
        ("Start (min:sec),End (min:sec)", "00:04:00,0:08"),
        ("start,end", f"{4 / 86_400},{8 / 86_400}"),  # as pandas writes durations to a workbook
    ],
)
def test_abbreviated_clock_and_day_fraction_times_are_parsed(tmp_path, header, cells):
    rows = list_manifest_rows(tmp_path / "m.csv", f"path,{header}\na.wav,{cells}")
    assert rows["spans"].tolist() == ["64000:128000"]


def test_decimal_in_a_minutes_and_seconds_column_is_rejected(tmp_path):
    with pytest.raises(SourceError, match="is not a time"):
        list_manifest_rows(tmp_path / "m.csv", "path,start (mm:ss)\na.wav,1.30")
