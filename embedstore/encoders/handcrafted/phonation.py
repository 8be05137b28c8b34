"""Measures of a sustained vowel from Praat's algorithms. Voicing is found by periodicity alone."""

import numpy as np
import parselmouth
from parselmouth import praat
from scipy import signal

from embedstore.audio import SAMPLE_RATE
from embedstore.audio.intervals import Interval, find_true_runs, merge_intervals, sum_lengths
from embedstore.encoders.handcrafted import praat_voice
from embedstore.encoders.handcrafted.config import PhonationArchitecture
from embedstore.encoders.handcrafted.praat_voice import PITCH_STEP_SECONDS, PitchRange

# Praat's name for the measure in each column.
_JITTER_MEASURES = {
    "jitter": "local",
    "jitter_seconds": "local, absolute",
    "jitter_rap": "rap",
    "jitter_ppq5": "ppq5",
}
_SHIMMER_MEASURES = {
    "shimmer": "local",
    "shimmer_db": "local_dB",
    "shimmer_apq3": "apq3",
    "shimmer_apq5": "apq5",
    "shimmer_apq11": "apq11",
}
_MAX_BREAK_FRAMES = 25  # a longer unvoiced gap ends a phonation
_MIN_PHONATION_FRAMES = 15  # longer than the cepstrogram's window of 0.1 s
_CPPS_CEILING_HZ = 330.0
_MIN_TREMOR_FRAMES = 100
_TREMOR_BAND_HZ = (2.0, 15.0)
_TREMOR_FFT_LENGTH = 1 << 15  # over the frame count of the longest segment
# A broader pole models the spectral slope. In a high /i/ it would be counted as F2.
_MAX_FORMANT_BANDWIDTH_HZ = 800.0
_MAX_LOW_VOICE_HZ = 160.0  # up to this F0, the formant ceiling is that of a male vocal tract


def compute_features(waveform: np.ndarray) -> list[float]:
    """Return the values of `PhonationArchitecture.COLUMNS` for 16 kHz audio, NaN if undefined."""
    features = {}
    if len(waveform) >= praat_voice.MIN_SAMPLE_COUNT and np.isfinite(waveform).all():
        features = _measure_vowel(parselmouth.Sound(waveform.astype(float), SAMPLE_RATE))
    return [features.get(column, np.nan) for column in PhonationArchitecture.COLUMNS]


def _measure_vowel(sound: parselmouth.Sound) -> dict[str, float]:
    """Return features by column name, omitting those that cannot be measured."""
    coarse_hz = praat_voice.estimate_coarse_pitch(sound)
    if not len(coarse_hz):
        return {}
    pitch_range = praat_voice.fit_vowel_pitch_range(coarse_hz)
    pitch = praat_voice.track_pitch(sound, pitch_range)
    pitch_hz = pitch.selected_array["frequency"]
    is_voiced = pitch_hz > 0
    phonations = _find_phonations(is_voiced)
    if not phonations:
        return {}

    features = praat_voice.summarize_pitch(pitch_hz[is_voiced])
    cycles = praat_voice.GlottalCycles(sound, pitch)
    features |= {column: cycles.measure_jitter(name) for column, name in _JITTER_MEASURES.items()}
    features |= {column: cycles.measure_shimmer(name) for column, name in _SHIMMER_MEASURES.items()}
    harmonicity = sound.to_harmonicity_cc(PITCH_STEP_SECONDS, pitch_range.floor_hz)
    features["hnr_db"] = praat.call(harmonicity, "Get mean", 0, 0)

    times = pitch.xs()
    lengths = [end - start for start, end in phonations]
    vowels = [sound.extract_part(times[start], times[end - 1]) for start, end in phonations]
    prominences_db = [_measure_cpps(vowel, pitch_range) for vowel in vowels]
    features["cpps_db"] = float(np.average(prominences_db, weights=lengths))
    features |= _measure_formants(sound, times[is_voiced], features["pitch_hz"])

    voiced_count = sum(is_voiced[start:end].sum() for start, end in phonations)
    features["voice_break_share"] = 1 - voiced_count / sum_lengths(phonations)
    features["phonation_seconds"] = max(lengths) * PITCH_STEP_SECONDS
    longest = slice(*phonations[np.argmax(lengths)])
    if is_voiced[longest].sum() >= _MIN_TREMOR_FRAMES:
        features |= _measure_tremor(sound, times[longest], pitch_hz[longest], pitch_range)
    return features


def _find_phonations(is_voiced: np.ndarray) -> list[Interval]:
    """Return the frame intervals of continuous voicing, including short breaks."""
    voiced_runs = find_true_runs(is_voiced, praat_voice.MIN_FRAME_COUNT)
    intervals = merge_intervals(voiced_runs, _MAX_BREAK_FRAMES)
    return [(start, end) for start, end in intervals if end - start >= _MIN_PHONATION_FRAMES]


def _measure_cpps(vowel: parselmouth.Sound, pitch_range: PitchRange) -> float:
    """Return the smoothed cepstral peak prominence, with the settings of the clinical AVQI script.

    They are also 60 times as fast as the defaults of Praat's dialog, whose line fit is quadratic.
    """
    cepstrogram = praat.call(vowel, "To PowerCepstrogram", 60, 0.002, 5000, 50)
    smoothing = ("no", 0.01, 0.001)  # subtract the trend first; time and quefrency windows
    peak_search = (60, max(_CPPS_CEILING_HZ, pitch_range.ceiling_hz), 0.05, "Parabolic")
    trend_line = (0.001, 0, "Straight", "Robust")
    return praat.call(cepstrogram, "Get CPPS", *smoothing, *peak_search, *trend_line)


def _measure_formants(
    sound: parselmouth.Sound, voiced_times: np.ndarray, median_pitch_hz: float
) -> dict[str, float]:
    """Return the median frequency of the first three formants at `voiced_times`."""
    ceiling_hz = 5000 if median_pitch_hz <= _MAX_LOW_VOICE_HZ else 5500
    formants = sound.to_formant_burg(PITCH_STEP_SECONDS, maximum_formant=ceiling_hz)
    frames_hz = [
        [
            formants.get_value_at_time(number, time)
            for number in range(1, 6)
            if formants.get_bandwidth_at_time(number, time) < _MAX_FORMANT_BANDWIDTH_HZ
        ]
        for time in voiced_times
    ]
    features = {}
    for index in range(3):
        values_hz = [frame_hz[index] for frame_hz in frames_hz if index < len(frame_hz)]
        if len(values_hz) >= praat_voice.MIN_FRAME_COUNT:
            features[f"f{index + 1}_hz"] = float(np.median(values_hz))
    return features


def _measure_tremor(
    sound: parselmouth.Sound, times: np.ndarray, pitch_hz: np.ndarray, pitch_range: PitchRange
) -> dict[str, float]:
    """Return the tremor columns for the frames of one phonation, bridging its unvoiced ones."""
    is_voiced = pitch_hz > 0
    semitones = np.interp(times, times[is_voiced], 12 * np.log2(pitch_hz[is_voiced]))
    intensity = sound.to_intensity(pitch_range.floor_hz, PITCH_STEP_SECONDS)
    voiced_levels_db = np.interp(times[is_voiced], intensity.xs(), intensity.values[0])
    levels_db = np.interp(times, times[is_voiced], voiced_levels_db)
    pitch_rate, pitch_extent = _measure_modulation(semitones)
    amplitude_rate, amplitude_extent = _measure_modulation(levels_db)
    return {
        "pitch_tremor_hz": pitch_rate,
        "pitch_tremor_semitones": pitch_extent,
        "amplitude_tremor_hz": amplitude_rate,
        "amplitude_tremor_db": amplitude_extent,
    }


def _measure_modulation(contour: np.ndarray) -> tuple[float, float]:
    """Return the frequency of the highest spectral peak of `contour` in the tremor band, and the
    amplitude of a sinusoid that has the band's power.
    """
    # The window also suppresses the vowel's onset and offset.
    frequencies, density = signal.periodogram(
        contour, 1 / PITCH_STEP_SECONDS, "hann", _TREMOR_FFT_LENGTH, detrend="linear"
    )
    is_in_band = (frequencies >= _TREMOR_BAND_HZ[0]) & (frequencies <= _TREMOR_BAND_HZ[1])
    band_density = density[is_in_band]
    peak_indices, _ = signal.find_peaks(band_density)
    rate_hz = np.nan
    if len(peak_indices):
        rate_hz = frequencies[is_in_band][peak_indices[band_density[peak_indices].argmax()]]
    return rate_hz, np.sqrt(2 * band_density.sum() * frequencies[1])
