"""Estimate reverberation from how fast the level of speech can fall.

A room prolongs every sound, so it limits the fastest decays and barely slows the onsets. Background
noise flattens both alike. `benchmarks/validity.py` tests the measures on simulated rooms.
"""

import math

import numpy as np

from embedstore.audio import SAMPLE_RATE

REVERBERATION_COLUMNS = ["decay seconds", "asymmetry"]

_STEP_LENGTH = 160  # 10 ms. A level covers two steps, and so at least one pitch period.
_LAG_STEPS = 3
_LAG_SECONDS = _LAG_STEPS * _STEP_LENGTH / SAMPLE_RATE
_MIN_STEP_COUNT = 50
_ACTIVE_POWER_RATIO = 1e-3  # of the loud levels; above it, a step counts as speech
_STEPS_PER_EXTREME = 16  # the fastest changes are this fraction of the steps of speech
_MIN_ONSET_DB = 6  # below it, as in a sustained vowel, the level reflects only the voice
# Smaller values are limited by the articulation and not by the room, so they are not distinguished.
_MIN_DECAY_SECONDS = 0.15
_MIN_ASYMMETRY = 0.5


def measure_reverberation(blocks: np.ndarray) -> tuple[float, float]:
    """Return REVERBERATION_COLUMNS of the (blocks, samples) contiguous `blocks` of one recording.

    They are the time in which the fastest decays would fall by 60 dB, which grows with the room's
    RT60 but underestimates it, and log2 of the ratio of the fastest onsets to those decays. Both
    are NaN if the audio is too short or too steady.
    """
    step_count = (blocks.shape[1] - 1) // _STEP_LENGTH
    if step_count < _MIN_STEP_COUNT:
        return math.nan, math.nan
    length = step_count * _STEP_LENGTH
    # Pre-emphasis removes hum, and favours the consonants, whose offsets are the most abrupt.
    steps = (blocks[:, 1 : length + 1] - blocks[:, :length]).reshape(len(blocks), step_count, -1)
    step_powers = np.vecdot(steps, steps)
    step_powers[step_powers == 0] = np.nan  # digital silence comes from editing
    powers = step_powers[:, 1:] + step_powers[:, :-1]
    levels = np.log10(powers)
    falls = (levels[:, :-_LAG_STEPS] - levels[:, _LAG_STEPS:]).ravel()
    falls = np.sort(falls[np.isfinite(falls)])
    if len(falls) < _MIN_STEP_COUNT // 2:
        return math.nan, math.nan

    # Counting only speech keeps the measures independent of the length of the pauses.
    powers = np.sort(powers[np.isfinite(powers)])
    loud_power = powers[len(powers) * 49 // 50]
    active_count = len(powers) - int(powers.searchsorted(loud_power * _ACTIVE_POWER_RATIO))
    extreme_count = max(active_count // _STEPS_PER_EXTREME, 1)
    onset_db = -10 * float(falls[:extreme_count].sum()) / extreme_count
    decay_db = 10 * float(falls[-extreme_count:].sum()) / extreme_count
    if onset_db < _MIN_ONSET_DB or decay_db <= 0:
        return math.nan, math.nan
    return (
        max(60 * _LAG_SECONDS / decay_db, _MIN_DECAY_SECONDS),
        max(math.log2(onset_db / decay_db), _MIN_ASYMMETRY),
    )
