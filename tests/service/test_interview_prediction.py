"""A model of `segment`'s turns scores a new interview alike in `predict`, the service and the page.

The interviews are the synthetic ones of the worked study.
"""

import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from conversations import write_wav

import embedstore
from embedstore import ModelError, UsageError
from embedstore.corpora.turns import read_turns
from helpers.audio import SAMPLE_RATE
from helpers.browser import PHONE_VIEWPORT, launch_chromium
from helpers.cli import run_cli
from helpers.files import REPOSITORY_ROOT, write_file
from helpers.media import decode_samples
from helpers.results import has_note
from helpers.service import WAV_HEADER_BYTES, serve_store, stream_audio

pytestmark = pytest.mark.slow

CLINIC = REPOSITORY_ROOT / "data/clinic"
SAMPLE = CLINIC / "interviewer.ogg"
INTERVIEW = CLINIC / "new/p15/visit1.ogg"


@pytest.fixture(scope="module")
def study(tmp_path_factory, tiny_model):
    """A served model of six interviews, and its result for INTERVIEW with `segment`'s turns."""
    directory = tmp_path_factory.mktemp("interviews")
    interviews = directory / "interviews"
    for path in sorted(CLINIC.glob("interviews/*/visit1.ogg"))[:6]:
        write_file(interviews / path.parent.name / path.name, path.read_bytes())
    embedstore.segment(interviews, directory / "turns", interviewer=SAMPLE)
    store = directory / "store"
    embedstore.extract(
        interviews,
        store,
        turns=directory / "turns",
        speaker="participant",
        pattern="{speaker}/visit{visit}.ogg",
        model=tiny_model,
    )
    labels = "".join(f"p0{number},{3 * number}\n" for number in range(1, 7))
    embedstore.label(store, write_file(directory / "labels.csv", f"speaker,score\n{labels}"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("embedstore.heads.report.figures.render_figures", lambda *_: ())
        options = {"kind": "numeric", "heads": "ridge", "layers": 1, "folds": 3, "repeats": 1}
        run = Path(embedstore.train(store, target="score", **options)["run"])
    embedstore.segment(INTERVIEW, directory / "new", interviewer=SAMPLE)
    rttm = directory / "new/visit1.rttm"
    expected = embedstore.predict(run, INTERVIEW, turns=rttm, speaker="participant")
    with serve_store(store) as client:
        yield SimpleNamespace(run=run, rttm=rttm, expected=expected, client=client)


def post_form(study, query=(), **files):
    parts = {name: (path.name, path.read_bytes()) for name, path in files.items()}
    return study.client.post("/predict", params={"run": study.run.name, **dict(query)}, files=parts)


def list_segment_values(result):
    rows = [(row["start"], row["end"], row["prediction"]) for row in result["segments"]]
    return np.array(rows)


def assert_same_segments(result, expected, tolerance=1e-3):
    np.testing.assert_allclose(
        list_segment_values(result), list_segment_values(expected), atol=tolerance
    )


def read_participant_intervals(study):
    times = list_segment_values(study.expected)[:, :2]
    return (times * SAMPLE_RATE).round().astype(int)


def test_one_step_equals_segment_and_then_predict(study):
    arguments = [study.run, INTERVIEW, "--interviewer", SAMPLE, "--json"]
    result = json.loads(run_cli("predict", *arguments).stdout)
    assert len(result["segments"]) == 3
    assert_same_segments(result, study.expected)
    assert has_note(result, "of the interviewer")
    assert_same_segments(post_form(study, file=INTERVIEW, interviewer=SAMPLE).json(), result)


def test_a_recording_that_cannot_be_diarized_is_skipped_by_name(study):
    result = embedstore.predict(study.run, [SAMPLE, INTERVIEW], interviewer=SAMPLE)
    assert [entry["path"] for entry in result["skipped"]] == [str(SAMPLE)]
    assert_same_segments(result, study.expected)
    assert post_form(study, file=SAMPLE, interviewer=SAMPLE).status_code == 422


def test_the_service_takes_turn_files_of_any_format(study, tmp_path):
    assert_same_segments(post_form(study, file=INTERVIEW, turns=study.rttm).json(), study.expected)
    lines = ["speaker,start,end"]
    for turn in read_turns(study.rttm).turns:  # in milliseconds, which the table does not state
        lines.append(f"{turn.speaker[:3]},{1000 * turn.start:.0f},{1000 * turn.end:.0f}")
    files = {"file": INTERVIEW, "turns": write_file(tmp_path / "t.csv", "\n".join(lines))}
    assert_same_segments(post_form(study, {"speaker": "par"}, **files).json(), study.expected)
    # page.js matches this phrase.
    assert "Choose with `speaker=NAME`" in post_form(study, **files).json()["error"]
    assert "one speaker" in post_form(study, {"speaker": "all"}, **files).json()["error"]


def test_a_turn_file_of_several_recordings_is_matched_by_file_name(study, tmp_path):
    other_turn = "SPEAKER other 1 0 20 <NA> <NA> participant <NA> <NA>\n"
    turns = write_file(tmp_path / "all.rttm", study.rttm.read_text() + other_turn)
    assert_same_segments(post_form(study, file=INTERVIEW, turns=turns).json(), study.expected)
    assert "several recordings" in post_form(study, file=SAMPLE, turns=turns).json()["error"]


def test_invalid_interview_inputs_are_rejected(study, tmp_path):
    invalid = write_file(tmp_path / "bad.rttm", "SPEAKER oops")
    error = post_form(study, file=INTERVIEW, turns=invalid).json()["error"]
    assert error.startswith("turns.rttm cannot be read")  # without the server's directory
    assert "`interviewer`" in post_form(study, file=INTERVIEW, interviewer=invalid).json()["error"]
    assert "must end in" in post_form(study, file=INTERVIEW, turns=SAMPLE).json()["error"]
    assert post_form(study, file=INTERVIEW, intervewer=SAMPLE).status_code == 400
    assert "either" in post_form(study, file=INTERVIEW, interviewer=SAMPLE, turns=study.rttm).text
    with pytest.raises(UsageError, match="either"):
        embedstore.predict(study.run, INTERVIEW, interviewer=SAMPLE, single_speaker=True)


def test_a_single_speakers_turn_is_scored_whole(study, tmp_path):
    samples = decode_samples(INTERVIEW)
    intervals = read_participant_intervals(study)
    for (start, end), expected in zip(intervals, study.expected["segments"], strict=True):
        clip = write_wav(tmp_path / "turn.wav", samples[start:end])
        result = embedstore.predict(study.run, clip, single_speaker=True)
        (segment,) = result["segments"]
        assert segment["end"] - segment["start"] == (end - start) / SAMPLE_RATE
        assert segment["prediction"] == pytest.approx(expected["prediction"], abs=0.05)
        assert_same_segments(post_form(study, {"single_speaker": True}, file=clip).json(), result)


def test_a_single_speakers_recording_is_cut_into_its_turns(study, tmp_path):
    samples = decode_samples(INTERVIEW)
    is_kept = np.zeros(len(samples), bool)
    for start, end in read_participant_intervals(study):
        is_kept[start - SAMPLE_RATE // 4 : end + SAMPLE_RATE // 4] = True
    recording = write_wav(tmp_path / "muted.wav", samples * is_kept)
    result = embedstore.predict(study.run, recording, single_speaker=True)
    expected_times = list_segment_values(study.expected)[:, :2]
    np.testing.assert_allclose(list_segment_values(result)[:, :2], expected_times, atol=0.15)
    assert has_note(result, "without speech in 'muted.wav'")
    response = post_form(study, {"single_speaker": True}, file=recording).json()
    assert_same_segments(response, result)
    assert has_note(response, "without speech")
    query = f"run={study.run.name}&single_speaker=true"
    pcm_bytes = recording.read_bytes()[WAV_HEADER_BYTES:]
    *messages, _ = stream_audio(study.client, query, pcm_bytes, 10**6)
    stream_times = list_segment_values({"segments": messages})[:, :2]
    np.testing.assert_allclose(stream_times, expected_times, atol=0.15)


def test_an_export_has_the_speaker_models_name_and_no_voice(study, tmp_path):
    export = tmp_path / "export"
    files = embedstore.export_model(study.run, export)["files"]
    assert files == ["README.md", "model.json", "model.npz"]
    with np.load(export / "model.npz") as arrays:
        assert {name.partition("/")[0] for name in arrays} == {"0", "range"}
    document = json.loads((export / "model.json").read_text())
    settings = document["recipe"]["diarization"]
    assert settings.keys() == {"speaker_model", "weights_digest", "speakers"}
    assert settings["speaker_model"] == "resemblyzer"

    settings["speaker_model"] = str(tmp_path / "moved.pt")
    write_file(export / "model.json", json.dumps(document))
    with pytest.raises(ModelError, match=r"diarized with moved\.pt"):
        embedstore.predict(export, INTERVIEW, interviewer=SAMPLE)
    result = embedstore.predict(export, INTERVIEW, interviewer=SAMPLE, speaker_model="resemblyzer")
    assert_same_segments(result, study.expected)
    settings["weights_digest"] = "other"
    write_file(export / "model.json", json.dumps(document))
    with pytest.raises(ModelError, match="not the speaker model that training used"):
        embedstore.predict(export, INTERVIEW, interviewer=SAMPLE, speaker_model="resemblyzer")


def test_the_documented_examples_run(study, tmp_path):
    shutil.copy(INTERVIEW, tmp_path / "interview.wav")
    shutil.copy(SAMPLE, tmp_path / "interviewer.wav")
    shutil.copy(SAMPLE, tmp_path / "clip.wav")
    examples = re.findall(r"<pre[^>]*>(.*?)</pre>", study.client.get("/docs").text, re.S)
    variables = {"URL": study.client.url, "TOKEN": "", "RUN": study.run.name, "no_proxy": "*"}
    clip_result, interview_result = (
        json.loads(
            subprocess.check_output(
                html.unescape(example), shell=True, cwd=tmp_path, env=os.environ | variables
            )
        )
        for example in examples
        if "$URL/predict?" in example
    )
    assert clip_result["segments"]
    assert_same_segments(interview_result, study.expected)


def test_the_page_scores_an_interview_with_a_sample_or_with_turns(study, tmp_path):
    (expected,) = study.expected["predictions"]
    heading = f"score: {expected['prediction']:.3g}"
    with launch_chromium(tmp_path) as page:
        page.set_viewport(PHONE_VIEWPORT)
        page.get(study.client.url)
        page.wait_for_text("#worst-errors", "Worst errors")
        page.wait_for_element("#file-input").send_keys(str(INTERVIEW))
        page.wait_for_text("#error-message", "Choose a sample of the interviewer, or a turn file.")
        assert "`" not in page.get_text("#error-message")

        page.wait_for_element("#interviewer-input").send_keys(str(SAMPLE))
        page.wait_for_text("#prediction", heading)
        assert "of the participant" in page.get_text("#prediction")
        assert page.get_text("#neighbours") == ""
        assert page.fits_viewport_width()
        page.capture_screenshot("interview")

        page.wait_for_element("#turns-input").send_keys(str(study.rttm))
        page.wait_for_text("#prediction", heading)
        assert "of the participant" not in page.get_text("#prediction")

        # Another recording must not be scored with these turns.
        page.wait_for_element("#file-input").send_keys(str(SAMPLE))
        page.wait_for_text("#error-message", "Choose a sample of the interviewer")
        page.wait_for_element("#dismiss-error").click()
        page.wait_for_element("#single-speaker").click()
        page.wait_for_text("#prediction", "score: ")
        assert [entry for entry in page.get_log("browser") if entry["source"] != "network"] == []
