"""Split live PCM into the windows that extraction would produce from the same audio in a file."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

import av
import numpy as np

from embedstore.audio import SAMPLE_RATE
from embedstore.audio.conversion import SAMPLE_RATE_RANGE
from embedstore.audio.intervals import Interval
from embedstore.audio.spans import MIX_CHANNEL, to_samples
from embedstore.audio.vad.detection import detect_speech
from embedstore.audio.waveform import ChannelMixer, Waveform, convert_frame_to_array
from embedstore.errors import AudioError, UsageError
from embedstore.option_names import format_option
from embedstore.segmentation.speech_regions import (
    MIN_SPEECH_SEGMENT_SAMPLES,
    SEGMENT_BREAK_SAMPLES,
    merge_speech_regions,
)
from embedstore.segmentation.windows import has_tail_window

# The FFmpeg sample format and NumPy dtype of each encoding.
PCM_ENCODINGS = {"s16le": ("s16", "<i2"), "s32le": ("s32", "<i4"), "f32le": ("flt", "<f4")}
_WINDOW_SECONDS_RANGE = (0.025, 120)
_HOP_SECONDS_RANGE = (0.02, 3600)
_DIGEST_SAMPLES = SAMPLE_RATE  # the length of the prefix that identifies a stream
_BLOCK_BYTES = 1 << 16  # resampled at once, which bounds the memory for a large message
_VAD_INTERVAL_SAMPLES = SAMPLE_RATE // 2
_VAD_CONTEXT_SAMPLES = 3 * SAMPLE_RATE  # buffered in addition to one window


@dataclass(frozen=True)
class StreamWindow:
    """One window of a stream. Offsets are in 16 kHz samples."""

    start: int
    samples: np.ndarray

    @property
    def end(self) -> int:
        return self.start + len(self.samples)

    @property
    def digest(self) -> str:
        """The hash of the samples: a stream has no file, so each window counts as a recording."""
        return hashlib.sha256(self.samples.data).hexdigest()


class StreamSegmenter:
    """Splits PCM into sliding windows, buffering at most one window and one block.

    `window` and `hop` are in seconds, and `encoding` is a key of PCM_ENCODINGS. Raises UsageError
    for an unsupported value.
    """

    def __init__(
        self,
        window: float,
        hop: float | None,
        sample_rate: int,
        encoding: str,
        channel_count: int,
        channel: int = MIX_CHANNEL,
    ) -> None:
        hop = window if hop is None else hop
        _validate_seconds("window", window, _WINDOW_SECONDS_RANGE)
        _validate_seconds("hop", hop, _HOP_SECONDS_RANGE)
        _validate_pcm_format(sample_rate, encoding, channel_count, channel)
        self._window_length = to_samples(window)
        self._hop_length = to_samples(hop)
        self._sample_rate = sample_rate
        self._sample_format, self._dtype = PCM_ENCODINGS[encoding]
        self._channel_count = channel_count
        self._channel = channel
        self._resampler = av.AudioResampler("flt", rate=SAMPLE_RATE)
        self._mixer = ChannelMixer()
        self._partial_sample_bytes = b""
        self._digest_prefix = np.empty(0, np.float32)
        self._buffer = np.empty(0, np.float32)  # the most recent samples
        self._sample_count = 0  # since the start of the stream
        self._next_window_start = 0

    @property
    def is_digest_final(self) -> bool:
        """Whether more audio can no longer change `digest`."""
        return len(self._digest_prefix) == _DIGEST_SAMPLES

    @property
    def digest(self) -> str:
        """The hash of the first second after any leading zeros, independent of the windowing."""
        return hashlib.sha256(self._digest_prefix.data).hexdigest()[:32]

    @property
    def _buffer_start(self) -> int:
        return self._sample_count - len(self._buffer)

    def push_pcm(self, data: bytes) -> Iterator[StreamWindow]:
        """Consume `data`, which may end within a sample, and yield the completed windows."""
        bytes_per_sample = np.dtype(self._dtype).itemsize * self._channel_count
        layout = "mono" if self._channel_count == 1 else "stereo"
        for offset in range(0, len(data), _BLOCK_BYTES):
            block = self._partial_sample_bytes + data[offset : offset + _BLOCK_BYTES]
            aligned_length = len(block) // bytes_per_sample * bytes_per_sample
            self._partial_sample_bytes = block[aligned_length:]
            if aligned_length:
                samples = np.frombuffer(block[:aligned_length], self._dtype)[None]
                frame = av.AudioFrame.from_ndarray(samples, self._sample_format, layout)
                frame.sample_rate = self._sample_rate
                yield from self._process_frame(frame)

    def flush(self) -> Iterator[StreamWindow]:
        """End the stream, and yield the remaining windows, including a partial one."""
        yield from self._process_frame(None)
        yield from self._emit_final_windows()
        if self._partial_sample_bytes:
            raise AudioError("the stream ends within a sample; check its encoding and channels")

    def _process_frame(self, frame: av.AudioFrame | None) -> Iterator[StreamWindow]:
        for resampled_frame in self._resampler.resample(frame):
            self._append_block(convert_frame_to_array(resampled_frame))
            yield from self._emit_complete_windows()

    def _append_block(self, block: np.ndarray) -> None:
        """Buffer the selected channel of `block`, which is (channels, samples)."""
        is_mix = self._channel == MIX_CHANNEL
        samples = self._mixer.mix_block(block) if is_mix else block[self._channel]
        if not self.is_digest_final:
            prefix = np.trim_zeros(np.concatenate([self._digest_prefix, samples]), "f")
            self._digest_prefix = prefix[:_DIGEST_SAMPLES].copy()
        elif self._mixer.error_message:
            raise UsageError(f"Cannot use this stream: {self._mixer.error_message}.")
        self._buffer = np.concatenate([self._buffer, samples])
        self._sample_count += len(samples)

    def _emit_complete_windows(self) -> Iterator[StreamWindow]:
        while True:
            self._buffer = self._buffer[max(self._next_window_start - self._buffer_start, 0) :]
            if len(self._buffer) < self._window_length:
                return
            yield StreamWindow(self._next_window_start, self._buffer[: self._window_length].copy())
            self._next_window_start += self._hop_length

    def _emit_final_windows(self) -> Iterator[StreamWindow]:
        is_short = 0 < self._sample_count < self._window_length
        if is_short or has_tail_window(self._sample_count, self._window_length, self._hop_length):
            yield StreamWindow(self._next_window_start, self._buffer)


class SpeechStreamSegmenter(StreamSegmenter):
    """Yields only speech: each region once a pause has ended it, and a long region in windows.

    VAD runs at fixed stream offsets, so the result is independent of the sizes of the messages.
    With `max_pause`, in seconds, a region is a turn that lasts until a longer pause. `window` then
    only limits its length, so a long turn's last part is yielded too.
    """

    def __init__(
        self,
        window: float,
        hop: float | None,
        sample_rate: int,
        encoding: str,
        channel_count: int,
        channel: int = MIX_CHANNEL,
        max_pause: float | None = None,
    ) -> None:
        super().__init__(window, hop, sample_rate, encoding, channel_count, channel)
        self._yields_turns = max_pause is not None
        self._max_pause = SEGMENT_BREAK_SAMPLES if max_pause is None else to_samples(max_pause)
        self._other_channel_buffer = np.empty(0, np.float32)  # aligned with `_buffer`, or empty
        self._analyzed_end = 0

    def _append_block(self, block: np.ndarray) -> None:
        super()._append_block(block)
        if self._channel != MIX_CHANNEL and len(block) > 1:
            other_samples = block[1 - self._channel]
            self._other_channel_buffer = np.concatenate([self._other_channel_buffer, other_samples])

    def _emit_complete_windows(self) -> Iterator[StreamWindow]:
        while self._analyzed_end + _VAD_INTERVAL_SAMPLES <= self._sample_count:
            self._analyzed_end += _VAD_INTERVAL_SAMPLES
            yield from self._emit_speech_windows(self._analyzed_end, is_final=False)

    def _emit_final_windows(self) -> Iterator[StreamWindow]:
        if self._sample_count:
            yield from self._emit_speech_windows(self._sample_count, is_final=True)

    def _emit_speech_windows(self, position: int, is_final: bool) -> Iterator[StreamWindow]:
        """Yield the new speech before the stream offset `position`, then trim the buffers."""
        for region_start, end in self._detect_regions(position):
            start = max(region_start, self._next_window_start)
            has_earlier_window = start == self._next_window_start and start > 0
            while end - start >= self._window_length:
                yield self._copy_window(start, start + self._window_length)
                start += self._hop_length
                self._next_window_start = start
                has_earlier_window = True
            can_continue = not is_final and position - end < self._max_pause
            if can_continue:
                break
            min_length = MIN_SPEECH_SEGMENT_SAMPLES
            if has_earlier_window and not self._yields_turns:  # a tail must add half a window
                overlap_length = max(self._window_length - self._hop_length, 0)
                min_length = max(min_length, overlap_length + self._window_length // 2)
            if end - start >= min_length:
                yield self._copy_window(start, end)
            self._next_window_start = max(self._next_window_start, end + 1)

        context_length = _VAD_CONTEXT_SAMPLES + self._max_pause - SEGMENT_BREAK_SAMPLES
        retained_start = position - self._window_length - context_length
        expired_length = max(retained_start - self._buffer_start, 0)
        self._buffer = self._buffer[expired_length:]
        self._other_channel_buffer = self._other_channel_buffer[expired_length:]

    def _detect_regions(self, position: int) -> list[Interval]:
        """Return the speech regions in the buffer before `position`, as stream offsets."""
        offset = self._buffer_start
        waveform, *other_channels = (
            Waveform.from_samples(buffer[: position - offset])
            for buffer in (self._buffer, self._other_channel_buffer)
            if len(buffer)
        )
        speech = detect_speech(waveform, other_channels).intervals
        regions = merge_speech_regions(speech, waveform.sample_count, self._max_pause)
        return [(offset + start, offset + end) for start, end in regions]

    def _copy_window(self, start: int, end: int) -> StreamWindow:
        samples = self._buffer[start - self._buffer_start : end - self._buffer_start]
        return StreamWindow(start, samples.copy())


def _validate_seconds(option_name: str, seconds: float, valid_range: tuple[float, float]) -> None:
    min_seconds, max_seconds = valid_range
    if not min_seconds <= seconds <= max_seconds:
        raise UsageError(
            f"{format_option(option_name)} must be from {min_seconds} to {max_seconds} s for a "
            f"stream, not {seconds:g}."
        )


def _validate_pcm_format(sample_rate: int, encoding: str, channel_count: int, channel: int) -> None:
    min_rate, max_rate = SAMPLE_RATE_RANGE
    if not (
        encoding in PCM_ENCODINGS
        and channel_count in (1, 2)
        and min_rate <= sample_rate <= max_rate
    ):
        raise UsageError(
            f"PCM is {', '.join(PCM_ENCODINGS)}, in 1 or 2 channels, at {min_rate:,} to "
            f"{max_rate:,} Hz; not {encoding!r} in {channel_count} at {sample_rate:,} Hz."
        )
    if channel >= channel_count:
        raise UsageError(f"The stream has no channel {channel} (channels are numbered from 0).")
