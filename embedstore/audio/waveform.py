"""Decoded samples of one channel, or of the mix of all channels."""

import io
import weakref
from collections.abc import Sequence
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from embedstore.audio import SAMPLE_RATE
from embedstore.audio.intervals import Interval, sum_lengths
from embedstore.audio.spans import END_TOLERANCE_SAMPLES, Spans
from embedstore.audio.spooling import create_spooled_file
from embedstore.errors import AudioError
from embedstore.option_names import format_option

if TYPE_CHECKING:
    import av

_MAX_IN_MEMORY_SAMPLES = 4 << 20
_ENERGY_STRIDE = 7  # the mixer measures energy on a subsample


class SourceFormat(NamedTuple):
    """The encoding of the track that a waveform was decoded from."""

    codec_name: str
    sample_rate: int
    channel_count: int


class Waveform:
    """One channel as 16 kHz float32. A long one is spooled to a file in `scratch_directory`."""

    def __init__(self, scratch_directory: Path | None) -> None:
        self._scratch_directory = scratch_directory
        self._blocks: list[np.ndarray] = []  # the samples, until they move to `_file`
        self._file: SpooledTemporaryFile[bytes] | None = None
        self.sample_count = 0
        self.gaps: list[Interval] = []  # silence that replaces lost audio
        self.unreliable_from_sample: int | None = None  # audio of unknown length was lost here
        self.error_message: str | None = None  # why the whole waveform is unusable
        self.source_format: SourceFormat | None = None

    @classmethod
    def from_samples(cls, samples: np.ndarray) -> "Waveform":
        """Copy `samples`, which must be float32 at 16 kHz."""
        waveform = cls(None)
        waveform.append_samples(samples.copy())
        return waveform

    def append_samples(self, samples: np.ndarray) -> None:
        """Append float32 `samples`. They may be kept without a copy, so they must not change."""
        self._blocks.append(np.ascontiguousarray(samples))
        self.sample_count += len(samples)
        if self.sample_count <= _MAX_IN_MEMORY_SAMPLES:
            return
        if self._file is None:
            self._file = create_spooled_file(self._scratch_directory, max_memory_bytes=1)
            weakref.finalize(self, self._file.close)  # most callers share it, so none can close it
        self._file.seek(0, io.SEEK_END)
        for block in self._blocks:
            self._file.write(block.data)
        self._blocks.clear()

    def clamp_spans(self, spans: Spans) -> list[Interval]:
        """Return `spans` with each open or slightly late end set to the end of the waveform.

        Raises AudioError if the audio at `spans` is out of range, mostly lost or mistimed.
        """
        if self.error_message:
            raise AudioError(self.error_message)
        for start, end in spans:
            self._validate_span(start, end)
        intervals = [
            (start, min(end or self.sample_count, self.sample_count)) for start, end in spans
        ]
        lost_sample_count = sum(
            max(min(end, gap_end) - max(start, gap_start), 0)
            for start, end in intervals
            for gap_start, gap_end in self.gaps
        )
        if 2 * lost_sample_count > sum_lengths(intervals):
            raise AudioError("most of it is lost or corrupt")
        return intervals

    def read(self, spans: Sequence[Interval]) -> np.ndarray:
        """Return the concatenated samples of `spans`, which must be within the waveform."""
        samples = np.empty(sum_lengths(spans), np.float32)
        offset = 0
        for start, end in spans:
            destination = samples[offset : offset + end - start]
            if self._file is None:
                destination[:] = self._join_blocks()[start:end]
            else:
                self._file.seek(start * samples.itemsize)
                self._file.readinto(destination.data)
            offset += end - start
        return samples

    def get_view(self, spans: Sequence[Interval]) -> np.ndarray:
        """As `read`, but read-only, and without a copy where possible. It is for brief use."""
        if self._file is None and len(spans) == 1:
            samples = self._join_blocks()[slice(*spans[0])]
        else:
            samples = self.read(spans)
        samples.flags.writeable = False
        return samples

    def close(self) -> None:
        self._blocks.clear()
        if self._file is not None:
            self._file.close()

    def _join_blocks(self) -> np.ndarray:
        if len(self._blocks) != 1:
            self._blocks = [np.concatenate([np.empty(0, np.float32), *self._blocks])]
        return self._blocks[0]

    def _validate_span(self, start: int, end: int | None) -> None:
        last_bound = end or start
        if self.unreliable_from_sample is not None and last_bound > self.unreliable_from_sample:
            raise AudioError(
                f"it is corrupt at {self.unreliable_from_sample / SAMPLE_RATE:.2f} s for an "
                "unknown duration, so later times cannot be located"
            )
        is_start_late = start != 0 and start >= self.sample_count
        is_end_late = (end or 0) > self.sample_count + END_TOLERANCE_SAMPLES
        if is_start_late or is_end_late:
            raise AudioError(
                f"the span reaches {last_bound / SAMPLE_RATE:.2f} s, past the end of the "
                f"recording ({self.sample_count / SAMPLE_RATE:.2f} s)"
            )


class ChannelMixer:
    """Averages channels, and detects phase cancellation such as a miswired microphone causes."""

    def __init__(self) -> None:
        self._mix_energy = 0.0
        self._expected_energy = 0.0  # of the mix, if the channels were uncorrelated

    def mix_block(self, block: np.ndarray) -> np.ndarray:
        """Return the mean over the channels of `block`, which is (channels, samples)."""
        channel_count = len(block)
        if channel_count == 1:
            return block[0]
        mix = sum(block[1:], block[0]) / np.float32(channel_count)
        subsample = block[:, ::_ENERGY_STRIDE].astype(float)
        self._mix_energy += np.square(mix[::_ENERGY_STRIDE], dtype=float).sum()
        self._expected_energy += np.square(subsample).sum() / channel_count**2
        return mix

    @property
    def error_message(self) -> str | None:
        """Why the mix so far is unusable, or None."""
        if self._mix_energy < 0.1 * self._expected_energy:
            return (
                "its channels cancel when they are mixed; choose one with "
                f"{format_option('channel', 'left')}"
            )
        return None


def convert_frame_to_array(frame: "av.AudioFrame") -> np.ndarray:
    """Return the samples of an interleaved `frame` as (channels, samples)."""
    return frame.to_ndarray().reshape(frame.samples, -1).T
