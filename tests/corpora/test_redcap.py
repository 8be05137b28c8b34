"""REDCap exports as label tables. The tables are synthetic."""

import io

import pandas as pd
import pytest

from embedstore import SourceError
from helpers.tables import join_label_table

SEGMENTS = pd.DataFrame(
    {"speaker": ["1", "1", "2", "2"], "label:visit": ["baseline", "week8"] * 2}
).assign(path=["/a", "/b", "/c", "/d"])
RAW_EXPORT = """\
pid,redcap_event_name,redcap_repeat_instrument,redcap_repeat_instance,arm,intake_complete,phq,\
signs___1,visit_complete,drug,medication_complete
1,enrolment_arm_1,,,3,2,,,,,
1,baseline_arm_1,,,,,11,1,2,,
1,week_8_arm_1,,,,,4,0,2,,
1,baseline_arm_1,medication,1,,,,0,,x,2
1,baseline_arm_1,medication,2,,,,0,,y,2
2,enrolment_arm_1,,,5,2,,,,,
2,baseline_arm_1,,,,,,0,0,,
"""
LABELLED_EXPORT = """\
"Record ID","Event Name","Repeat Instrument","Repeat Instance",Arm,Complete?,PHQ,\
"Signs (choice=Tremor)",Complete?,Drug,Complete?
1,"Enrolment (Arm 1: Drug A)",,,3,Complete,,,,,
1,"Baseline (Arm 1: Drug A)",,,,,11,Checked,Complete,,
1,"Week 8 (Arm 1: Drug A)",,,,,4,Unchecked,Complete,,
1,"Baseline (Arm 1: Drug A)",Medication,1,,,,,,x,Complete
1,"Baseline (Arm 1: Drug A)",Medication,2,,,,,,y,Complete
2,"Enrolment (Arm 1: Drug A)",,,5,Complete,,,,,
2,"Baseline (Arm 1: Drug A)",,,,,,Unchecked,Incomplete,,
"""


@pytest.mark.parametrize(
    ("export", "on", "checkbox"),
    [
        (RAW_EXPORT, "speaker=pid,visit=redcap_event_name", "signs___1"),
        (LABELLED_EXPORT, "speaker=Record ID,visit=Event Name", "signs (choice=tremor)"),
    ],
    ids=["raw", "labelled"],
)
def test_export_is_joined_by_event(tmp_path, export, on, checkbox):
    labels, notes = join_label_table(tmp_path, export, SEGMENTS, on)
    assert labels["phq"] == ["11", "4", "", ""]
    assert labels["arm"] == ["3", "3", "5", "5"]
    assert labels[checkbox] == ["1", "0", "", ""]
    assert "drug" not in labels
    assert "leaving out 2 rows of 'medication' (fields: 'drug'" in notes.lower()


def test_export_with_two_arms_survives_pandas(tmp_path):
    export = RAW_EXPORT.replace("2,enrolment_arm_1", "2,enrolment_arm_2")
    export = pd.read_csv(io.StringIO(export + "3,enrolment_arm_1,,,7,2,,,,,")).to_csv()
    on = "speaker=pid,visit=redcap_event_name"
    labels, notes = join_label_table(tmp_path, export, SEGMENTS, on)
    assert labels["arm"] == ["3.0", "3.0", "5.0", "5.0"]
    assert labels["signs___1"] == ["1", "0", "", ""]
    assert "without audio: '3 enrolment_arm_1'" in notes


def test_default_join_asks_for_the_event(tmp_path):
    with pytest.raises(SourceError, match="speaker=pid,visit=redcap_event_name"):
        join_label_table(tmp_path, RAW_EXPORT, SEGMENTS)


def test_join_by_speaker_names_the_fields_that_vary(tmp_path):
    labels, notes = join_label_table(tmp_path, RAW_EXPORT, SEGMENTS, "speaker=pid")
    assert labels["arm"] == ["3", "3", "5", "5"]
    assert "phq" not in labels
    assert "leaving out 'phq', 'signs___1'" in notes


def test_only_demographics_of_a_recorded_event_apply_to_other_visits(tmp_path):
    export = "record_id,redcap_event_name,sex,bdi\n1,baseline_arm_1,f,20\n1,week_8_arm_1,,"
    on = "speaker=record_id,visit=redcap_event_name"
    labels, _ = join_label_table(tmp_path, export, SEGMENTS, on)
    assert labels["sex"] == ["f", "f", "", ""]
    assert labels["bdi"] == ["20", "", "", ""]


def test_instances_can_be_the_visits(tmp_path):
    export = (
        "record_id,redcap_repeat_instrument,redcap_repeat_instance,site,phq\n"
        "1,,,A,\n1,phq,1,,9\n1,phq,2,,5\n2,,,B,"
    )
    segments = SEGMENTS.assign(**{"label:visit": ["1", "2"] * 2})
    on = "speaker=record_id,visit=redcap_repeat_instance"
    labels, _ = join_label_table(tmp_path, export, segments, on)
    assert labels == {"phq": ["9", "5", "", ""], "site": ["A", "A", "B", "B"]}
