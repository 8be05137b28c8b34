"""`predict` and the service segment new audio like the training audio, or reject it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from conversations import load_clip as read_clip
from conversations import write_wav as save_clip

import embedstore
from embedstore import SourceError, UsageError
from helpers.audio import (
    encode_wav,
    make_noise,
    make_stereo_interview,
    make_tone,
    make_voice,
    write_audio,
)
from helpers.cli import run_cli
from helpers.files import REPOSITORY_ROOT, write_file
from helpers.media import write_container
from helpers.mock_corpora import make_interview, write_daic_labels, write_daic_session, write_modma
from helpers.results import has_note
from helpers.service import WAV_HEADER_BYTES, serve_store, stream_audio
from helpers.speech import join_with_pauses
from helpers.turns import write_rttm


@pytest.fixture
def extract_voices(corpus, extract):
    """Write 1.3 s of two voices for six speakers, and return a function that extracts them."""
    for speaker in range(6):
        for kind in ("low", "high"):
            write_audio(corpus / f"s{speaker}/{kind}.wav", make_voice(kind, speaker, 1.3))
    return lambda **options: extract(corpus, pattern="{speaker}/{kind}.wav", **options)


def train_ridge(store, target="kind", folds=3, **options):
    return Path(
        embedstore.train(store, target=target, heads="ridge", folds=folds, **options)["run"]
    )


def post_prediction(client, run, path, **query):
    query["run"] = run.name
    return client.post("/predict", params=query, content=path.read_bytes()).json()


@pytest.mark.slow
def test_a_model_scores_its_training_channel(stereo_manifest, extract, store, tmp_path):
    extract(stereo_manifest)
    run = train_ridge(store)
    stereo = write_file(tmp_path / "new.wav", make_stereo_interview("low", 20))
    (prediction,) = embedstore.predict(run, stereo)["predictions"]
    assert prediction["prediction"] == "low"
    assert prediction["channel"] == 1
    assert embedstore.predict(run, stereo, channel="left")["predictions"][0]["prediction"] == "high"
    mono = write_audio(tmp_path / "mono.wav", make_voice("low", 20))
    with pytest.raises(SourceError, match="single_speaker=True"):
        embedstore.predict(run, mono)
    assert embedstore.predict(run, mono, single_speaker=True)["predictions"]

    expected_probabilities = pytest.approx(prediction["probabilities"], abs=1e-4)
    with serve_store(store) as client:
        assert post_prediction(client, run, stereo)["probabilities"] == expected_probabilities
        assert post_prediction(client, run, stereo, channel="left")["prediction"] == "high"
        # page.js matches this phrase.
        assert "pass `single_speaker=true`" in post_prediction(client, run, mono)["error"]
        pcm_bytes = stereo.read_bytes()[WAV_HEADER_BYTES:]
        message, _ = stream_audio(client, f"run={run.name}&channels=2", pcm_bytes, 10**6)
        assert message["probabilities"] == expected_probabilities


@pytest.mark.slow
def test_a_model_scores_its_training_track(corpus, extract, store, tmp_path):
    def write_two_tracks(path, kind, seed):
        frequency = 20 * seed + (2000 if kind == "high" else 300)
        first_track = make_tone(1, 2500 - frequency, 48_000)
        return write_container(path, "aac", first_track, make_tone(1, frequency, 48_000))

    for index in range(12):
        kind = ("low", "high")[index % 2]
        write_two_tracks(corpus / f"s{index // 2}/{kind}.m4a", kind, index)
    extract(corpus, pattern="{speaker}/{kind}.m4a", track=2, model="mfcc")
    run = train_ridge(store)
    clip = write_two_tracks(tmp_path / "new.m4a", "high", 5.5)
    assert embedstore.predict(run, clip)["predictions"][0]["prediction"] == "high"
    assert '"prediction": "low"' in run_cli("predict", run, clip, "--track", 1, "--json").stdout
    with serve_store(store) as client:
        assert post_prediction(client, run, clip)["prediction"] == "high"
        assert "`track=1`" in client.post("/embed", content=clip.read_bytes()).text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("where", "expected_durations"),
    [
        ("cut == whole", [1.3]),
        ("duration > 1", [1.3]),
        ("cut == window", [0.5, 0.5, 0.3]),
        ("duration == 0.5", [0.5, 0.5]),
        ("duration < 100 and start == 0 and cut == window", [0.5, 0.5, 0.3]),
    ],
)
def test_the_recipe_follows_the_training_filter(
    extract_voices, store, corpus, where, expected_durations
):
    extract_voices(window=0.5, with_whole=True)
    run = train_ridge(store, where=where)
    clip = corpus / "s0/low.wav"
    with serve_store(store) as client:
        results = [embedstore.predict(run, clip), post_prediction(client, run, clip)]
    for result in results:
        durations = [segment["end"] - segment["start"] for segment in result["segments"]]
        assert durations == pytest.approx(expected_durations)


def test_a_per_speaker_model_does_not_predict_for_a_whole_speaker(extract_voices, store, corpus):
    extract_voices(window=0.5)
    run = train_ridge(store, per_speaker=True)
    result = embedstore.predict(run, corpus, pattern="{speaker}/*.wav")
    assert [recording["prediction"] for recording in result["predictions"]] == ["high", "low"] * 6
    assert result["speakers"] == []
    result = embedstore.predict(run, corpus, pattern="{speaker}/low.wav")
    assert result["predictions"] == []
    assert len(result["segments"]) == 18
    assert has_note(result, "with one recording")
    assert "0 to 0.5 s" in run_cli("predict", run, corpus, "--pattern", "{speaker}/low.wav").stdout
    with serve_store(store) as client:
        response = client.post(
            f"/predict?run={run.name}", content=encode_wav(make_voice("low", 9, 2))
        )
        assert response.status_code == 422
        assert "--per-speaker" in response.text
        assert not client.get("/runs").json()["runs"][0]["predicts"]


@pytest.mark.slow
def test_a_model_trained_on_turns_does_not_score_an_interviewer(corpus, extract, store, tmp_path):
    participants = range(300, 306)
    for participant in participants:
        _, transcript = make_interview(participant)
        # Noise, since the same tones in every session would count as copies of one recording.
        write_daic_session(corpus, participant, make_noise(8, participant), transcript)
    labels = [(number, number % 2, number % 2 * 20, 0) for number in participants]
    write_daic_labels(corpus, train=labels)
    extract(corpus)
    run = train_ridge(store, target="depressed")
    waveform, transcript = make_interview(1)
    visit = write_file(tmp_path / "new/visit.wav", waveform)
    with pytest.raises(SourceError, match="interviewer's voice"):
        embedstore.predict(run, visit)
    assert embedstore.predict(run, visit, single_speaker=True)["predictions"][0]["segments"] > 1

    turns = [(speaker, start, end) for start, end, speaker, _ in transcript]
    rttm = write_rttm(visit.with_suffix(".rttm"), turns)
    segments = embedstore.predict(run, rttm, speaker="Participant")["segments"]
    assert [(segment["start"], segment["end"]) for segment in segments] == [(0.5, 5), (5.5, 7)]
    other_visit = write_audio(tmp_path / "b/next.wav", make_noise(3))
    other_rttm = write_rttm(other_visit.with_suffix(".rttm"), [("Participant", 0, 3)])
    assert embedstore.predict(run, [rttm, other_rttm], speaker="Participant")["speakers"] == []
    assert embedstore.predict(run, corpus / "300_P.zip")["speakers"][0]["prediction"] in (0, 1)


def test_a_model_trained_on_modma_requires_the_task(corpus, extract, store, tmp_path):
    participants = {f"0201000{index}": (("MDD", "HC")[index % 2], 3 * index) for index in range(8)}
    corpus_directory = write_modma(corpus, participants, {1: 5, 19: 1, 20: 1})
    extract(corpus_directory)
    run = train_ridge(store, target="phq9", where="task != words", folds=2)
    clip = write_audio(tmp_path / "new.wav", make_noise(10))
    with pytest.raises(UsageError, match="`task`: interview, passage"):
        embedstore.predict(run, clip)
    (prediction,) = embedstore.predict(run, clip, task="interview")["predictions"]
    assert prediction["segments"] == 3
    assert prediction["probabilities"] == {}
    assert type(prediction["prediction"]) is float
    assert len(embedstore.predict(run, corpus_directory)["predictions"]) == 16


@pytest.mark.slow
@pytest.mark.real_vad
@pytest.mark.parametrize("speech", [False, True])
def test_a_model_trained_on_speech_rejects_a_tone(
    speech_paths_by_speaker, corpus, extract, store, tmp_path, speech
):
    for gender, speakers in (("m", ("03", "10", "11")), ("f", ("08", "09", "13"))):
        for speaker in speakers:
            for index, path in enumerate(speech_paths_by_speaker[f"emodb-{speaker}"][:2]):
                save_clip(corpus / f"{gender}/{speaker}/{index}.wav", read_clip(path))
    extract(corpus, pattern="{gender}/{speaker}/*.wav", speech=speech)
    run = train_ridge(store, target="gender", repeats=1)
    tone = write_audio(tmp_path / "tone.wav", make_tone(3, 440))
    speech_waveform = join_with_pauses(speech_paths_by_speaker["emodb-14"][:2])[0]
    utterance = save_clip(tmp_path / "new.wav", speech_waveform)
    result = embedstore.predict(run, [tone, utterance])
    (prediction,) = result["predictions"]
    assert prediction["segments"] == (2 if speech else 1)
    assert result["skipped"][0]["path"] == str(tone)
    assert "no speech" in run_cli("predict", run, tone).output
    with serve_store(store) as client:
        assert "no speech" in post_prediction(client, run, tone)["error"]
        probabilities = post_prediction(client, run, utterance)["probabilities"]
        assert probabilities == pytest.approx(prediction["probabilities"], abs=1e-4)
        pcm_bytes = tone.read_bytes()[WAV_HEADER_BYTES:]
        messages = stream_audio(client, f"run={run.name}", pcm_bytes, 10**6)
        assert not any("prediction" in message for message in messages)


@pytest.mark.slow
def test_extract_defaults_to_the_stores_context(extract_voices, corpus, store, tiny_xlsr_model):
    extract_voices(context=1)
    result = embedstore.extract(corpus, store, pattern="{speaker}/{kind}.wav")
    assert result["encoded"] == 0
    assert has_note(result, "own context: 1 s")
    extract_voices(model=tiny_xlsr_model)
    assert {spec.context for spec in embedstore.open(store).specs} == {16_000}
    extract_voices(context=2)
    with pytest.raises(UsageError, match="'1 s', '2 s'"):
        extract_voices()


@pytest.mark.slow
def test_an_unrelated_label_does_not_restart_a_run(extract_voices, store, tmp_path, monkeypatch):
    extract_voices()
    options = {"target": "kind", "schedule": "head:1,full:1", "folds": "4:1:1", "device": "cpu"}
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr("embedstore.heads.finetuning.phases.ScheduleRunner._train_full_phase", None)
        embedstore.finetune(store, **options)
    embedstore.label(store, write_file(tmp_path / "l.csv", "speaker,site\ns0,north"))
    result = embedstore.finetune(store, **options)
    assert has_note(result, "Resuming")
    assert str(tmp_path) not in Path(result["report"]).read_text()
    embedstore.label(store, write_file(tmp_path / "l.csv", "path,kind\ns0/low.wav,high"))
    assert embedstore.finetune(store, **options)["run"] != result["run"]


@pytest.mark.slow
@pytest.mark.real_vad
def test_silence_around_a_clip_is_not_scored(corpus, extract, store, tmp_path):
    for path in sorted(REPOSITORY_ROOT.glob("data/sample/s0[1-6]/*_1.ogg")):
        save_clip(corpus / path.parent.name / f"{path.stem}.wav", read_clip(path))
    extract(corpus, pattern="{speaker}/{kind}_1.wav")
    run = train_ridge(store, repeats=1, layers=1)
    samples = read_clip(corpus / "s01/slow_1.wav")
    clip = save_clip(tmp_path / "clip.wav", samples)
    padded = save_clip(tmp_path / "padded.wav", np.pad(samples, (80_000, 32_000)))
    expected = embedstore.predict(run, clip)["predictions"][0]["probabilities"]
    result = embedstore.predict(run, padded)
    assert result["predictions"][0]["probabilities"] == pytest.approx(expected, abs=1e-3)
    assert has_note(result, "Left out 7.0 s without speech")
    with serve_store(store) as client:
        response = post_prediction(client, run, padded)
    assert response["probabilities"] == pytest.approx(expected, abs=1e-3)

    document = json.loads((run / "model.json").read_text())
    for name in ("max_seconds", "silence", "diarization", "scores_interviewer"):
        del document["recipe"][name]
    (run / "model.json").write_text(json.dumps(document | {"version": 3}))
    for directory in (run, shutil.copytree(run, tmp_path / "outside-the-store")):
        (prediction,) = embedstore.predict(directory, padded)["predictions"]
        assert prediction["probabilities"] == pytest.approx(expected, abs=1e-3)


def test_audio_after_the_last_window_is_reported(extract_voices, store, tmp_path):
    extract_voices(window=0.5)
    run = train_ridge(store, repeats=1, layers=1)
    clip = write_audio(tmp_path / "new.wav", make_voice("low", 20, 1.2))
    assert has_note(embedstore.predict(run, clip), "Left out 0.20 s of 'new.wav'")
    with serve_store(store) as client:
        assert has_note(post_prediction(client, run, clip), "Left out 0.20 s")
