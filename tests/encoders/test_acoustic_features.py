import re
from pathlib import Path

import numpy as np
import opensmile
import pandas as pd
import parselmouth
import pytest
from conversations import list_speakers, load_clip, write_wav
from parselmouth import praat

import embedstore
from embedstore.audio.vad.timing import SpeakerTimeline
from helpers.audio import SAMPLE_RATE, encode_wav, make_noise, make_vowel
from helpers.files import write_file
from helpers.results import read_feature_table
from helpers.service import serve_store


@pytest.fixture(scope="module")
def speech_paths(real_data_directory):
    """The clips of one EmoDB speaker."""
    return list_speakers(real_data_directory / "speech")["emodb-08"][0]


def test_prosody_matches_praat_commands(speech_paths, corpus, extract, store):
    paths = [
        write_wav(corpus / f"{index}.wav", load_clip(path))
        for index, path in enumerate(speech_paths[:6])
    ]
    extract(corpus, model="prosody")
    for path, row in zip(paths, read_feature_table(store).itertuples(), strict=True):
        sound = parselmouth.Sound(str(path))
        pitch = praat.call(sound, "To Pitch", 0.01, 65, 500)
        pulses = praat.call([sound, pitch], "To PointProcess (cc)")
        median_hz = praat.call(pitch, "Get quantile", 0, 0, 0.5, "Hertz")
        sd_semitones = praat.call(pitch, "Get standard deviation", 0, 0, "semitones")
        jitter = praat.call(pulses, "Get jitter (local)", 0, 0, 0.0001, 0.02, 1.3)
        voice_report = praat.call(
            [sound, pitch, pulses], "Voice report", 0, 0, 65, 500, 1.3, 1.6, 0.03, 0.45
        )
        hnr_db = float(re.search(r"harmonics-to-noise ratio: (\S+)", voice_report)[1])
        assert row.pitch_hz == pytest.approx(median_hz, rel=0.02)
        assert row.pitch_sd_semitones == pytest.approx(sd_semitones, rel=0.05)
        assert row.jitter == pytest.approx(jitter, rel=0.01)
        assert row.hnr_db == pytest.approx(hnr_db, abs=0.2)
        assert 3 < row.speaking_rate < 8


def test_pauses_are_measured_within_one_speakers_turns():
    def to_intervals(*seconds):
        return [(int(start * SAMPLE_RATE), int(end * SAMPLE_RATE)) for start, end in seconds]

    speech = to_intervals((0, 2), (3, 5), (6, 8), (9, 10), (12, 14))
    speaker_turns = to_intervals((3, 8), (12, 14))
    other_turns = to_intervals((0, 2), (9, 10))
    dialogue = SpeakerTimeline(speech, speaker_turns, other_turns).measure_timing(speaker_turns)
    monologue = SpeakerTimeline(speech, speaker_turns).measure_timing(speaker_turns)
    assert dialogue == pytest.approx([1 / 7, 1, 60 / 7, 1.5])
    assert monologue[:2] == pytest.approx([1 / 7, 1])
    assert np.isnan(monologue[3])


def test_pause_and_response_delay_follow_the_turn_file(speech_paths, corpus, extract, store):
    utterance = load_clip(speech_paths[0])[: 3 * SAMPLE_RATE // 2]
    waveform = make_noise(12, 0, 0.0005)
    for start_seconds in (1, 4, 7):
        waveform[start_seconds * SAMPLE_RATE :][: len(utterance)] += utterance
    write_wav(corpus / "p.wav", waveform)

    for question_end, expected_delay in ((2.5, 1.5), (3.5, 0.5)):
        turns = [(1, question_end - 1, "doctor"), (4, 1.5, "patient"), (7, 1.5, "patient")]
        lines = [
            f"SPEAKER p 1 {start} {duration} <NA> <NA> {speaker} <NA> <NA>"
            for start, duration, speaker in turns
        ]
        write_file(corpus / "p.rttm", "\n".join(lines))
        extract(corpus, model="prosody", speaker="patient", join=2)
        (row,) = read_feature_table(store).itertuples()
        assert row.pause_seconds == pytest.approx(1.5, abs=0.2)
        assert row.response_delay == pytest.approx(expected_delay, abs=0.2)


def test_egemaps_matches_opensmile(speech_paths, corpus, extract, store):
    path = write_wav(corpus / "a.wav", load_clip(speech_paths[0]))
    extract(corpus, model="egemaps")
    actual = read_feature_table(store)
    expected = opensmile.Smile(opensmile.FeatureSet.eGeMAPSv02).process_file(path)
    assert list(actual.columns) == list(expected.columns)
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


@pytest.mark.real_figures
def test_handcrafted_features_support_sweep_serve_export_and_predict(
    extract_vowel_corpus, store, tiny_model, tmp_path
):
    extract_vowel_corpus(model=["prosody", tiny_model])
    assert read_feature_table(store, "prosody")["pitch_hz"].isna().sum() == 1

    options = {"target": "kind", "folds": 3, "repeats": 1}
    result = embedstore.sweep(store, heads="ridge", **options)
    top_difference = result["differences"][0]
    lower_bound, upper_bound = top_difference["interval"]
    assert top_difference["feature"] == "pitch_hz"
    assert lower_bound * upper_bound > 0
    assert "pitch_hz" in Path(result["run"], "report.html").read_text()

    with serve_store(store, model="prosody") as client:
        response = client.post("/embed?window=1", content=encode_wav(make_vowel(2, 99)))
    assert "pauses" in response.text

    embedstore.export(store, tmp_path / "features.csv", model="prosody")
    assert {"speaker", "jitter"} <= set(pd.read_csv(tmp_path / "features.csv"))

    new_path = write_wav(tmp_path / "new.wav", make_vowel(1, 215))
    for head in ("logistic", "mlp"):
        run = embedstore.train(store, model="prosody", heads=head, **options)["run"]
        (prediction,) = embedstore.predict(run, new_path)["predictions"]
        assert prediction["prediction"] == "high"
