"""Keys that a label table spells differently: numeric ids, day numbers, codes and path ends."""

import pandas as pd
import pytest

from embedstore import SourceError
from embedstore.corpora import audio_paths
from helpers.tables import join_label_table, list_manifest_rows

GROUPS = ["ALS"] * 3 + ["HC"] * 3
CODES = ["001", "002", "009", "003", "004", "009"]
GROUPED_SEGMENTS = pd.DataFrame(
    {
        "speaker": [f"{group}-{code}" for group, code in zip(GROUPS, CODES, strict=True)],
        "label:group": GROUPS,
        "label:code": CODES,
    }
)


@pytest.mark.parametrize(
    ("speakers", "table_ids"),
    [
        (["007", "100"], ["7", "100"]),
        (["007", "100"], ["7.0", "100.0"]),
        (["7", "8"], ["07", "08"]),
    ],
)
def test_ids_that_were_saved_as_numbers_match(tmp_path, speakers, table_ids):
    text = "Unnamed: 0,speaker,phq\n0,{},1\n1,{},2".format(*table_ids)
    labels, notes = join_label_table(tmp_path, text, pd.DataFrame({"speaker": speakers}))
    assert labels == {"phq": ["1", "2"]}
    assert "by number" in notes


@pytest.mark.parametrize(
    ("speakers", "table_ids"), [(["007", "008"], ["7", "008"]), (["007", "07"], ["7", "9"])]
)
def test_ambiguous_numeric_id_is_rejected(tmp_path, speakers, table_ids):
    text = "speaker,phq\n{},1\n{},2".format(*table_ids)
    with pytest.raises(SourceError, match="'7' matches nobody"):
        join_label_table(tmp_path, text, pd.DataFrame({"speaker": speakers}))


def test_day_numbers_match_dates_and_become_dates(tmp_path):
    segments = pd.DataFrame({"speaker": "a", "label:visit": ["2021-03-25", "2021-04-01"]})
    text = "speaker,visit,end_date,income\na,44280,44281.5,44280\na,44287,-999,44287"
    labels, _ = join_label_table(tmp_path, text, segments)
    assert labels == {"end_date": ["2021-03-26 12:00:00", "-999"], "income": ["44280", "44287"]}


@pytest.mark.parametrize(("value", "expected"), [("44280", "2021-03-25"), ("20210325", "20210325")])
def test_day_numbers_in_a_manifest(tmp_path, value, expected):
    rows = list_manifest_rows(tmp_path / "m.csv", f"path,date\na.wav,{value}")
    assert rows["label:date"].tolist() == [expected]


def test_group_codes_are_inferred_from_unique_ids(tmp_path):
    text = "id,dx,phq\n1,1,a\n2,1,b\n9,1,c\n9,0,f\n3,0,d\n4,0,e"
    labels, notes = join_label_table(tmp_path, text, GROUPED_SEGMENTS, "code=id,group=dx")
    assert labels == {"phq": list("abcdef")}
    assert "'1' is 'ALS'" in notes


def test_inconsistent_group_codes_are_not_joined(tmp_path):
    text = "id,dx,phq\n1,1,a\n2,0,b\n3,0,d\n4,0,e"
    with pytest.raises(SourceError, match="No code and group"):
        join_label_table(tmp_path, text, GROUPED_SEGMENTS, "code=id,group=dx")


def test_row_that_matches_two_people_is_rejected(tmp_path):
    with pytest.raises(SourceError, match="matches the speakers 'ALS-009', 'HC-009'"):
        join_label_table(tmp_path, "id,phq\n1,5\n9,6", GROUPED_SEGMENTS, "code=id")


def test_ids_that_are_part_of_the_speaker_get_a_hint(tmp_path):
    with pytest.raises(SourceError, match="on='code=speaker'"):
        join_label_table(tmp_path, "speaker,phq\n1,5\n2,6", GROUPED_SEGMENTS)


def test_row_about_a_group_matches_all_of_its_speakers(tmp_path):
    labels, _ = join_label_table(tmp_path, "group,ill\nALS,1\nHC,0", GROUPED_SEGMENTS, "group")
    assert labels == {"ill": list("111000")}


def test_merged_rows_are_reported(tmp_path):
    text = "speaker,phq,bdi\na,1,\na,,2"
    labels, notes = join_label_table(tmp_path, text, pd.DataFrame({"speaker": ["a"]}))
    assert labels == {"phq": ["1"], "bdi": ["2"]}
    assert "merging 1 row" in notes


def test_table_without_rows_is_rejected(tmp_path):
    with pytest.raises(SourceError, match="has a header, but no rows"):
        join_label_table(tmp_path, "speaker,phq\n", GROUPED_SEGMENTS)


def test_path_ends_are_matched_with_few_comparisons(tmp_path, monkeypatch):
    comparisons = []

    class CountingText(str):
        def endswith(self, suffix):
            comparisons.append(suffix)
            return super().endswith(suffix)

    monkeypatch.setattr(audio_paths, "normalize_text", CountingText)
    names = [f"p{index}/visit1" for index in range(200)]
    segments = pd.DataFrame({"path": [f"/audio/{name}.wav" for name in names], "member": ""})
    text = "\n".join(["path,number", *(f"{name}.wav,{name}" for name in names)])
    labels, _ = join_label_table(tmp_path, text, segments)
    assert labels == {"number": names}
    assert len(comparisons) <= len(names)
