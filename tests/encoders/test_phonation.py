"""`phonation` and `prosody` on sustained vowels: synthetic ones of known values, and real ones."""

import numpy as np
import parselmouth
import pytest
from conversations import load_clip, write_wav
from parselmouth import praat
from scipy.signal import lfilter

from embedstore.audio.intervals import sum_lengths
from embedstore.audio.vad.detection import detect_speech
from embedstore.audio.waveform import Waveform
from embedstore.encoders.handcrafted import phonation, prosody
from embedstore.encoders.handcrafted.config import PhonationArchitecture, ProsodyArchitecture
from helpers.audio import SAMPLE_RATE, make_noise, make_vowel
from helpers.results import has_note, read_feature_table


def measure_phonation(waveform):
    values = phonation.compute_features(np.float32(waveform))
    return dict(zip(PhonationArchitecture.COLUMNS, values, strict=True))


def measure_prosody(waveform):
    values = prosody.compute_features(np.float32(waveform))
    return dict(zip(ProsodyArchitecture.COLUMNS, values, strict=True))


def synthesize_cycles(periods, amplitudes):
    """Return a damped oscillation for each period in seconds, starting between samples."""
    onsets = np.cumsum(periods) - periods[0]
    times = np.arange(int(onsets[-1] * SAMPLE_RATE)) / SAMPLE_RATE
    indices = np.searchsorted(onsets, times, "right") - 1
    elapsed = times - onsets[indices]
    envelope = 300 * elapsed * np.exp(-1000 * elapsed)
    return amplitudes[indices] * envelope * np.sin(2 * np.pi * 700 * elapsed)


def synthesize_harmonics(pitch_hz, seconds=1.0, *, semitones=0.2, decibels=0.0, rate_hz=5):
    """Return harmonics whose pitch and level oscillate by those amplitudes, at `rate_hz`."""
    modulation = np.sin(2 * np.pi * rate_hz * np.arange(int(seconds * SAMPLE_RATE)) / SAMPLE_RATE)
    phase = 2 * np.pi * np.cumsum(pitch_hz * 2 ** (semitones * modulation / 12)) / SAMPLE_RATE
    harmonics = sum(np.sin(number * phase) / number for number in range(1, 4000 // pitch_hz))
    return 0.1 * harmonics * 10 ** (decibels * modulation / 20)


@pytest.mark.parametrize("measure", [measure_phonation, measure_prosody])
@pytest.mark.parametrize("pitch_hz", [70, 140, 450, 560, 650, 900])
def test_pitch_range_is_fitted_to_the_voice(measure, pitch_hz):
    assert measure(synthesize_harmonics(pitch_hz))["pitch_hz"] == pytest.approx(pitch_hz, rel=0.01)


def test_weak_subharmonic_does_not_halve_the_pitch():
    amplitudes = np.resize([1.1, 0.9], 140)
    features = measure_phonation(synthesize_cycles(np.full(140, 1 / 140), amplitudes))
    assert features["pitch_hz"] == pytest.approx(140, rel=0.01)


@pytest.mark.parametrize("deviation", [0.004, 0.015])
def test_jitter_equals_that_of_the_synthesized_periods(deviation):
    periods = np.random.default_rng(0).normal(1, deviation, 120) / 120
    features = measure_phonation(synthesize_cycles(periods, np.ones(120)))
    expected_seconds = np.abs(np.diff(periods)).mean()
    expected_rap = np.abs(np.diff(periods, 2)).mean() / 3 / periods.mean()
    assert features["jitter"] == pytest.approx(expected_seconds / periods.mean(), rel=0.05)
    assert features["jitter_seconds"] == pytest.approx(expected_seconds, rel=0.05)
    assert features["jitter_rap"] == pytest.approx(expected_rap, rel=0.05)


@pytest.mark.parametrize("deviation", [0.02, 0.06])
def test_shimmer_equals_that_of_the_synthesized_amplitudes(deviation):
    amplitudes = np.random.default_rng(0).normal(1, deviation, 120)
    features = measure_phonation(synthesize_cycles(np.full(120, 1 / 120), amplitudes))
    expected_db = np.abs(np.diff(20 * np.log10(amplitudes))).mean()
    assert features["shimmer"] == pytest.approx(np.abs(np.diff(amplitudes)).mean(), rel=0.05)
    assert features["shimmer_db"] == pytest.approx(expected_db, rel=0.05)


@pytest.mark.parametrize("rate_hz", [4, 9])
def test_tremor_equals_the_synthesized_modulation(rate_hz):
    waveform = synthesize_harmonics(150, 2, semitones=0.5, decibels=1.5, rate_hz=rate_hz)
    features = measure_phonation(waveform)
    assert features["pitch_tremor_hz"] == pytest.approx(rate_hz, abs=0.1)
    assert features["amplitude_tremor_hz"] == pytest.approx(rate_hz, abs=0.1)
    assert features["pitch_tremor_semitones"] == pytest.approx(0.5, rel=0.1)
    assert features["amplitude_tremor_db"] == pytest.approx(1.5, rel=0.1)


def test_hnr_equals_the_synthesized_ratio():
    waveform = synthesize_harmonics(150, semitones=0)
    noise = np.random.default_rng(0).normal(0, waveform.std() / 10, len(waveform))
    assert measure_phonation(waveform + noise)["hnr_db"] == pytest.approx(20, abs=1)


def test_formants_equal_the_synthesized_resonances():
    waveform = lfilter([1], [1, -0.97], np.arange(SAMPLE_RATE) % 160 == 0)
    for formant_hz in (700, 1200, 2600, 3500, 4500):
        angle = 2 * np.pi * formant_hz / SAMPLE_RATE
        waveform = lfilter([1], [1, -2 * 0.98 * np.cos(angle), 0.98**2], waveform)
    features = measure_phonation(0.1 * waveform / waveform.std())
    formants_hz = [features["f1_hz"], features["f2_hz"], features["f3_hz"]]
    assert formants_hz == pytest.approx([700, 1200, 2600], rel=0.05)


def test_cpps_and_phonation_time_exclude_the_surrounding_silence():
    vowel = make_vowel(1.5, 130)
    sound = parselmouth.Sound(vowel.astype(float), SAMPLE_RATE)
    cepstrogram = praat.call(sound, "To PowerCepstrogram", 60, 0.002, 5000, 50)
    arguments = ("no", 0.01, 0.001, 60, 330, 0.05, "Parabolic", 0.001, 0, "Straight", "Robust")
    features = measure_phonation(np.pad(vowel, SAMPLE_RATE) + make_noise(3.5, amplitude=1e-6))
    assert features["cpps_db"] == pytest.approx(
        praat.call(cepstrogram, "Get CPPS", *arguments), abs=0.3
    )
    assert features["phonation_seconds"] == pytest.approx(1.5, abs=0.05)
    assert features["voice_break_share"] == 0


def test_voice_break_is_part_of_the_phonation():
    vowel = synthesize_harmonics(150, 0.4)
    features = measure_phonation(np.concatenate([vowel, np.zeros(SAMPLE_RATE // 5), vowel]))
    assert features["phonation_seconds"] == pytest.approx(1, abs=0.05)
    assert features["voice_break_share"] == pytest.approx(0.2, abs=0.03)


@pytest.mark.parametrize("waveform", [make_noise(1), np.zeros(SAMPLE_RATE), make_noise(0.03)])
def test_audio_without_voicing_has_only_missing_values(waveform):
    assert np.isnan(list(measure_phonation(waveform).values())).all()


@pytest.mark.parametrize(
    ("name", "pitch_hz"),
    [("ALS/046_i", 304), ("HC/113_i", 281), ("HC/006_i", 138), ("ALS/098_i", 186)],
)
def test_real_vowel_is_speech_with_a_pitch_and_no_rate(real_data_directory, name, pitch_hz):
    (path,) = (real_data_directory / "speech/als").glob(f"{name}.*")
    waveform = load_clip(path)
    features = measure_prosody(waveform)
    speech_intervals = detect_speech(Waveform.from_samples(waveform)).intervals
    assert sum_lengths(speech_intervals) > 0.95 * len(waveform)
    assert features["pitch_hz"] == pytest.approx(pitch_hz, rel=0.02)
    assert np.isnan(features["speaking_rate"])


def test_end_of_a_short_vowel_is_speech(real_data_directory):
    waveform = load_clip(real_data_directory / "speech/als/HC/121_i.flac")
    speech_intervals = detect_speech(Waveform.from_samples(waveform)).intervals
    assert sum_lengths(speech_intervals) > 0.95 * len(waveform)


def test_very_hoarse_vowel_has_no_speaking_rate(real_data_directory):
    features = measure_prosody(load_clip(real_data_directory / "speech/als/ALS/058_a.flac"))
    assert features["pitch_hz"] == pytest.approx(109, rel=0.02)
    assert np.isnan(features["speaking_rate"])


@pytest.mark.slow
def test_extract_reports_vowels_and_counts_missing_values(corpus, extract, store):
    write_wav(corpus / "vowel.wav", make_vowel(1.5, 130))
    write_wav(corpus / "noise.wav", make_noise(1))
    result = extract(corpus, model=["prosody", "phonation"])
    assert has_note(result, "sustained vowel in 1 of 2 segments")
    assert has_note(result, "missing: 'speaking_rate', 'pause_seconds', 'response_delay' in 2;")
    assert has_note(result, "phonation features cannot be measured")
    assert read_feature_table(store, "phonation")["pitch_hz"].max() == pytest.approx(130, rel=0.02)
