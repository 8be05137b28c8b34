"""Split audio into segments that contain only speech and end at pauses."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import numpy as np

from embedstore import workers
from embedstore.audio import SAMPLE_RATE
from embedstore.audio.intervals import Interval, intersect_intervals, merge_intervals, sum_lengths
from embedstore.audio.recordings import Recording
from embedstore.audio.spans import MIX_CHANNEL, Spans, make_missing_channel_error
from embedstore.audio.vad.detection import SpeechActivity, detect_speech
from embedstore.audio.waveform import Waveform
from embedstore.errors import AudioError

NO_SPEECH_MESSAGE = "no speech was found in it"
SPEECH_FRACTION_KEY = "speech_share"  # in a source record
SEGMENT_BREAK_SAMPLES = SAMPLE_RATE // 2  # a longer silence ends a segment
MIN_SPEECH_SEGMENT_SAMPLES = SAMPLE_RATE // 4
_PADDING_SAMPLES = SAMPLE_RATE // 16  # around speech, to include its weak onset and decay
_ANALYSIS_BUDGET_SAMPLES = 60 * SAMPLE_RATE
_MAX_EXCERPT_SAMPLES = 10 * SAMPLE_RATE


@dataclass
class SpeechFractionEstimator:
    """Estimates a source's speech fraction from about a minute of evenly spread excerpts."""

    analyzed_samples: int = 0
    speech_samples: int = 0
    _received_samples: int = 0
    _selected_samples: int = 0
    _excerpts: list[np.ndarray] = field(default_factory=list)  # selected but not yet analyzed

    @property
    def speech_fraction(self) -> float | None:
        """The estimate from the excerpts that `analyze_excerpts` has seen."""
        if not self.analyzed_samples:
            return None
        return round(self.speech_samples / self.analyzed_samples, 2)

    def add_waveforms(self, waveforms: Iterable[np.ndarray], total_seconds: float) -> None:
        """Sample `waveforms`. `total_seconds` is the duration of the audio over all calls."""
        for samples in waveforms:
            self._received_samples += len(samples)
            progress = min(self._received_samples / max(total_seconds * SAMPLE_RATE, 1), 1)
            if self._selected_samples >= _ANALYSIS_BUDGET_SAMPLES * progress:
                continue
            start = max(len(samples) - _MAX_EXCERPT_SAMPLES, 0) // 2
            self._excerpts.append(samples[start : start + _MAX_EXCERPT_SAMPLES].copy())
            self._selected_samples += len(self._excerpts[-1])

    def analyze_excerpts(self, worker_count: int = 0) -> None:
        """Find the speech in the sampled excerpts, in `worker_count` processes or in threads."""
        excerpts, self._excerpts = self._excerpts, []
        self.speech_samples += sum(workers.map_items(_count_speech_samples, excerpts, worker_count))
        self.analyzed_samples += sum(map(len, excerpts))


def _count_speech_samples(samples: np.ndarray) -> int:
    intervals = detect_speech(Waveform.from_samples(samples)).intervals
    return sum_lengths(merge_speech_regions(intervals, len(samples)))


def try_detect_speech(
    track: int | None, scratch_directory: Path | None, location: tuple[str, str, int]
) -> SpeechActivity | AudioError:
    """Find the speech at `location`: a path, archive member and channel. An error is returned."""
    path, member, channel = location
    try:
        with Recording(path, member).open(scratch_directory) as file:
            return detect_speech_in_file(file, channel, track, scratch_directory)
    except AudioError as error:
        return AudioError(str(error))  # a copy, which keeps no stack frames alive


def detect_speech_in_file(
    file: IO[bytes], channel: int, track: int | None, scratch_directory: Path | None
) -> SpeechActivity:
    """Find the speech on `channel` of `file`. Raises AudioError if it cannot be decoded.

    Unless `channel` is the mix, the other channels are treated as other speakers' microphones.
    """
    from embedstore.audio import decoding

    _, channel_count = decoding.read_rate_and_channels(file, track)
    channels = [MIX_CHANNEL] if channel == MIX_CHANNEL else range(channel_count)
    waveforms = decoding.decode_audio(file, channels, scratch_directory, track=track)
    try:
        if channel not in waveforms:
            raise make_missing_channel_error(channel)
        waveform = waveforms[channel]
        if waveform.error_message:
            raise AudioError(waveform.error_message)
        other_channels = [other for other in waveforms.values() if other is not waveform]
        return detect_speech(waveform, other_channels)
    finally:
        for waveform in waveforms.values():
            waveform.close()


def merge_speech_regions(
    speech: Sequence[Interval], sample_count: int, max_pause: int = SEGMENT_BREAK_SAMPLES
) -> list[Interval]:
    """Merge `speech` across `max_pause` samples, and pad it within `sample_count` samples."""
    return [
        (max(start - _PADDING_SAMPLES, 0), min(end + _PADDING_SAMPLES, sample_count))
        for start, end in merge_intervals(speech, max_pause)
    ]


def split_by_speech_regions(
    spans: Spans, regions: Sequence[Interval], is_joined: bool
) -> list[Spans]:
    """Return a segment for each part of `spans` within `regions`, or if `is_joined` one for all."""
    last_region_end = regions[-1][1] if regions else 0
    parts = [
        (part_start, part_end)
        for start, end in spans
        for part_start, part_end in intersect_intervals((start, end or last_region_end), regions)
        if part_end - part_start >= MIN_SPEECH_SEGMENT_SAMPLES
    ]
    if is_joined and parts:
        return [parts]
    return [[part] for part in parts]
