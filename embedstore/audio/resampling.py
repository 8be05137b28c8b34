"""Resample decoded frames to blocks of 16 kHz float32, of shape (channels, samples)."""

from collections.abc import Iterable, Iterator

import av
import numpy as np

from embedstore.audio import SAMPLE_RATE
from embedstore.audio.waveform import convert_frame_to_array

_MAX_BLOCK_LENGTH = 4 * SAMPLE_RATE


def resample_frames(frames: Iterable[av.AudioFrame]) -> Iterator[np.ndarray]:
    resampler = BlockResampler()
    for frame in frames:
        yield from resampler.push_frame(frame)
    yield from resampler.flush()


class BlockResampler:
    """Resamples frames whose format may change, in floats so that quiet audio keeps its precision.

    Frames are buffered, because the overhead of a call for each would exceed the resampling time.
    """

    def __init__(self) -> None:
        self._input_format: tuple[int, str, str] | None = None  # None when flushed
        self._resampler = av.AudioResampler()
        self._buffer = av.AudioFifo()
        self._output_length = 0

    def push_frame(self, frame: av.AudioFrame) -> Iterator[np.ndarray]:
        input_format = (frame.sample_rate, frame.format.name, frame.layout.name)
        if input_format != self._input_format:
            yield from self.flush()
            self._input_format = input_format
            # By default it starts a thread for each core, and uses none of them.
            self._resampler = av.AudioResampler("flt", rate=SAMPLE_RATE, threads=1)
            self._buffer = av.AudioFifo()
        frame.pts = None
        self._buffer.write(frame)
        if self._buffer.samples >= min(frame.sample_rate, _MAX_BLOCK_LENGTH):
            yield from self._resample_frame(self._buffer.read())

    def pad_to_length(self, length: int) -> Iterator[np.ndarray]:
        """Flush, then yield blocks without channels until the output has `length` samples."""
        yield from self.flush()
        for offset in range(self._output_length, length, _MAX_BLOCK_LENGTH):
            yield np.empty((0, min(_MAX_BLOCK_LENGTH, length - offset)))
        self._output_length = max(self._output_length, length)

    def flush(self) -> Iterator[np.ndarray]:
        if self._buffer.samples:
            yield from self._resample_frame(self._buffer.read())
        if self._input_format is not None:
            yield from self._resample_frame(None)
            self._input_format = None

    def _resample_frame(self, frame: av.AudioFrame | None) -> Iterator[np.ndarray]:
        for output_frame in self._resampler.resample(frame):
            self._output_length += output_frame.samples
            yield convert_frame_to_array(output_frame)
