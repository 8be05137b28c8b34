"""Named features describe a whole segment, and the values of earlier versions are not used."""

from contextlib import contextmanager

import numpy as np
import opensmile
import pytest
from conversations import write_wav

import embedstore
from embedstore.encoders.handcrafted import egemaps
from embedstore.encoders.handcrafted.config import HandcraftedArchitecture, PhonationArchitecture
from embedstore.errors import StoreError
from helpers.audio import SAMPLE_RATE, make_noise, make_vowel
from helpers.files import write_file
from helpers.results import has_note, read_feature_table
from helpers.turns import format_textgrid

PITCH_COLUMN = "F0semitoneFrom27.5Hz_sma3nz_amean"


def make_silence(seconds):
    return make_noise(seconds, amplitude=0.0001)


@contextmanager
def use_first_version():
    """Give new feature sets the identity that release 0.2.0 wrote, which has no version."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(HandcraftedArchitecture, "identity")
        yield


def test_egemaps_equals_opensmile_for_a_segment_longer_than_the_context(
    corpus, extract, store, tiny_model
):
    path = write_wav(corpus / "a.wav", np.concatenate([make_vowel(1, 150), make_silence(2)]))
    result = extract(corpus, model=["egemaps", tiny_model], context=1)
    actual = read_feature_table(store, "egemaps").iloc[0]
    expected = opensmile.Smile(opensmile.FeatureSet.eGeMAPSv02).process_file(path).iloc[0]
    np.testing.assert_allclose(actual.fillna(0), expected, rtol=1e-4)
    assert actual[PITCH_COLUMN] == pytest.approx(12 * np.log2(150 / 27.5), abs=0.3)
    assert embedstore.open(store).features(tiny_model.name).covered().all()
    assert result["encoded"] == 1
    assert result["encoded_seconds"] == 3


def test_named_set_is_added_beside_a_complete_encoder(corpus, extract, tiny_model):
    write_wav(corpus / "a.wav", make_vowel(3, 150))
    extract(corpus, context=1)
    assert extract(corpus, model=[tiny_model, "egemaps"])["encoded_seconds"] == 3
    assert extract(corpus, model=[tiny_model, "egemaps"])["encoded"] == 0


def test_egemaps_measures_of_voicing_are_missing_for_noise(corpus, extract, store):
    write_wav(corpus / "noise.wav", make_noise(1))
    result = extract(corpus, model="egemaps")
    row = read_feature_table(store).iloc[0]
    assert row.filter(regex="^F[0-3]|jitter|shimmer|HNR|mfcc.V|MeanVoiced").isna().all()
    assert row.filter(regex="loudness_sma3_amean|UV|MeanUnvoiced").notna().all()
    assert row["VoicedSegmentsPerSec"] == 0
    assert has_note(result, f"are missing: {PITCH_COLUMN!r}")


def test_egemaps_segment_statistics_are_missing_beyond_the_limit_of_opensmile(monkeypatch):
    monkeypatch.setattr(egemaps, "_MAX_SEGMENT_COUNT", 3)
    waveform = np.tile(np.concatenate([make_vowel(0.25, 150), make_silence(0.25)]), 3)
    values = dict(zip(egemaps.EGEMAPS_COLUMNS, egemaps.compute_features(waveform), strict=True))
    assert np.isnan(values["VoicedSegmentsPerSec"])
    assert np.isfinite(values[PITCH_COLUMN])


def test_pause_is_measured_across_the_context(corpus, extract, store):
    parts = [make_vowel(1, 150), make_silence(2), make_vowel(1, 150)]
    write_wav(corpus / "a.wav", np.concatenate(parts))
    extract(corpus, model="prosody", context=2)
    assert read_feature_table(store)["pause_seconds"].item() == pytest.approx(2, abs=0.2)


def test_segment_over_the_length_limit_is_skipped(corpus, extract, monkeypatch):
    monkeypatch.setattr(PhonationArchitecture, "MAX_SECONDS", 1)
    write_wav(corpus / "long.wav", make_vowel(2, 150))
    write_wav(corpus / "short.wav", make_vowel(0.5, 150))
    (entry,) = extract(corpus, model="phonation")["skipped"]
    assert "measures a segment whole, up to 1 s" in entry["reason"]


@pytest.mark.parametrize(
    ("name", "other_name", "other_seconds", "is_one_conversation"),
    [
        ("c1_patient", "c1_doctor", 3, True),
        ("patient/c1", "doctor/c1", 3, True),
        ("c1_ch1", "c1_ch2", 5, True),
        ("c1_reading", "c1_story", 3, False),
        ("c1_patient", "c2_doctor", 5, False),
        ("c1", "c2", 5, False),
    ],
)
def test_turn_on_another_track_is_not_a_pause(
    corpus, extract, store, name, other_name, other_seconds, is_one_conversation
):
    vowel = make_vowel(1, 150)
    write_wav(corpus / f"{name}.wav", np.concatenate([vowel, make_silence(3), vowel]))
    other_waveform = np.pad(make_vowel(2, 110), (SAMPLE_RATE, (other_seconds - 3) * SAMPLE_RATE))
    write_wav(corpus / f"{other_name}.wav", other_waveform)
    write_file(corpus / f"{name}.TextGrid", format_textgrid(words=[(0, 1, "yes"), (4, 5, "no")]))
    write_file(corpus / f"{other_name}.TextGrid", format_textgrid(words=[(1, 3, "and then")]))
    extract(corpus, model="prosody")
    table = read_feature_table(store)
    assert table["pause_seconds"].isna().all() == is_one_conversation
    assert (table["response_delay"] == 1).any() == is_one_conversation


@pytest.mark.slow
def test_outdated_values_are_refused_until_extract_measures_them_again(
    extract_vowel_corpus, store, corpus, tmp_path
):
    options = {"target": "kind", "folds": 3, "repeats": 1, "heads": "ridge"}
    with use_first_version():
        extract_vowel_corpus(model="prosody")
        old_run = embedstore.train(store, **options)["run"]
    assert embedstore.info(store)["feature_sets"][0]["outdated"]
    assert len(embedstore.runs(store)["runs"]) == 1
    with pytest.raises(StoreError, match="earlier release"):
        embedstore.export(store, tmp_path / "features.csv")
    with pytest.raises(StoreError, match="earlier release"):
        embedstore.sweep(store, **options)

    assert has_note(extract_vowel_corpus(model="mfcc"), "Measuring prosody again for 24 segments")
    assert not has_note(extract_vowel_corpus(model="prosody"), "again")
    assert read_feature_table(store, "prosody")["pitch_hz"].count() == 23
    assert embedstore.train(store, model="prosody", **options)["run"] != old_run
    with pytest.raises(StoreError, match="earlier release"):
        embedstore.predict(old_run, corpus / "high/s1/0.wav")
