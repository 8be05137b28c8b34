"""The estimate of reverberation, on synthetic signals."""

import numpy as np
import pytest
from scipy.signal import fftconvolve

from embedstore.audio.conditions import CONDITION_COLUMNS
from embedstore.audio.reverberation import measure_reverberation
from helpers.audio import SAMPLE_RATE, make_bursts, make_noise, make_vowel
from helpers.conditions import measure_whole_waveform


def add_room(samples, rt60_seconds):
    times = np.arange(SAMPLE_RATE) / SAMPLE_RATE
    response = make_noise(1, seed=9) * 10 ** (-3 * times / rt60_seconds)
    return np.float32(fftconvolve(samples, response)[: len(samples)])


@pytest.mark.parametrize("rt60_seconds", [0.3, 0.6])
def test_decay_time_follows_the_room(rt60_seconds):
    decay_seconds, asymmetry = measure_reverberation(add_room(make_bursts(8), rt60_seconds)[None])
    assert 0.7 * rt60_seconds < decay_seconds < rt60_seconds
    assert asymmetry > 1


def test_noise_does_not_make_decays_slower_than_onsets():
    _, dry_asymmetry = measure_reverberation(make_bursts(8)[None])
    _, asymmetry = measure_reverberation((make_bursts(8) + make_noise(8, 5, 0.02))[None])
    assert asymmetry == dry_asymmetry


@pytest.mark.parametrize(
    "samples", [make_vowel(3, 120), make_bursts(0.3), np.zeros(SAMPLE_RATE, np.float32)]
)
def test_steady_short_or_silent_audio_has_no_estimate(samples):
    assert np.isnan(measure_reverberation(samples[None])).all()


def test_sampled_blocks_of_a_long_recording_give_the_same_decay_time():
    samples = add_room(make_bursts(8), 0.6)
    index = CONDITION_COLUMNS.index("decay seconds")
    decay_seconds = measure_whole_waveform(np.tile(samples, 25))[index]
    assert decay_seconds == pytest.approx(measure_whole_waveform(samples)[index], rel=0.05)
