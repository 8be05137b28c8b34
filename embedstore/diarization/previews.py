"""A few seconds of a speaker, cut from the recording when someone listens, and never stored."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import pairwise
from pathlib import Path

import numpy as np

from embedstore.audio import SAMPLE_RATE, decoding
from embedstore.audio.conversion import encode_wav
from embedstore.audio.intervals import Interval
from embedstore.audio.recordings import Recording
from embedstore.audio.spans import MIX_CHANNEL
from embedstore.audio.waveform import Waveform

_EXCERPT_COUNT = 3
_EXCERPT_SAMPLES = 2 * SAMPLE_RATE
_SILENCE_SAMPLES = SAMPLE_RATE // 5
_PEAK_AMPLITUDE = 0.75


@contextmanager
def open_mixed_waveform(
    path: Path, scratch_directory: Path | None = None, track: int | None = None
) -> Iterator[Waveform]:
    """Yield the mix of the channels at `path`. Raises AudioError if it is unusable."""
    with Recording(str(path)).open() as file:
        waveforms = decoding.decode_audio(file, scratch_directory=scratch_directory, track=track)
    with closing(waveforms[MIX_CHANNEL]) as waveform:
        waveform.clamp_spans([(0, waveform.sample_count)])  # only to validate it
        yield waveform


def select_excerpts(turns: Sequence[Interval]) -> list[Interval]:
    """Return the middle of the longest turn in each third of the sorted `turns`."""
    bounds = {len(turns) * index // _EXCERPT_COUNT for index in range(_EXCERPT_COUNT + 1)}
    excerpts = []
    for first, stop in pairwise(sorted(bounds)):
        turn_start, turn_end = max(turns[first:stop], key=lambda turn: turn[1] - turn[0])
        start = max(turn_start, (turn_start + turn_end - _EXCERPT_SAMPLES) // 2)
        excerpts.append((start, min(start + _EXCERPT_SAMPLES, turn_end)))
    return excerpts


def encode_preview(waveform: Waveform, excerpts: Sequence[Interval]) -> bytes:
    """Return a WAV file of the `excerpts` of `waveform`, with pauses, at a normalised level."""
    parts = [np.zeros(_SILENCE_SAMPLES, np.float32)]
    for start, end in excerpts:
        if start < waveform.sample_count:  # an edited turn can be anywhere
            parts += [waveform.read([(start, min(end, waveform.sample_count))]), parts[0]]
    samples = np.nan_to_num(np.concatenate(parts))
    return encode_wav(samples * _PEAK_AMPLITUDE / max(np.abs(samples).max(), 1e-9))
