"""Recordings assembled from clips of real speech."""

import numpy as np
from conversations import load_clip

from helpers.audio import SAMPLE_RATE, make_noise


def join_with_pauses(paths, pause_seconds=2.0, max_clip_seconds=3):
    """Return (waveform, each clip's (start, end) in seconds) for clips separated by pauses.

    Low-level noise is added throughout.
    """
    waveforms = [load_clip(path)[: max_clip_seconds * SAMPLE_RATE] for path in paths]
    pause = np.zeros(int(pause_seconds * SAMPLE_RATE))
    joined = np.concatenate([pause, *(np.concatenate([waveform, pause]) for waveform in waveforms)])
    durations = [len(waveform) / SAMPLE_RATE for waveform in waveforms]
    ends = np.cumsum([duration + pause_seconds for duration in durations])
    intervals = [(end - duration, end) for end, duration in zip(ends, durations, strict=True)]
    noise = make_noise(len(joined) / SAMPLE_RATE + 1, amplitude=0.001)[: len(joined)]
    return np.float32(joined + noise), intervals
