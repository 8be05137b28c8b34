"""Put decoded frames at their playback times, despite late, lost or corrupt packets."""

import itertools
from collections.abc import Iterator

import av
import numpy as np
from av.audio.stream import AudioStream
from av.container import InputContainer

from embedstore.audio.headers import parse_id3_length
from embedstore.errors import AudioError

# Timestamps jitter, and encoders add padding. As in FFmpeg, only a larger error is corrected.
TIMESTAMP_TOLERANCE_SECONDS = 0.1
_TIMESTAMP_ROUNDING_SECONDS = 0.0015
_TIMESTAMPED_FORMATS = {
    *("mov", "matroska", "ogg", "mpegts", "mpeg"),
    *("asf", "avi", "flv", "mxf", "flac"),
}
_ELEMENTARY_FORMATS = {"mp3", "aac", "ac3", "eac3"}  # consecutive frames without timestamps
# In these, timestamps can jump forward where streams were concatenated.
_DISCONTINUOUS_FORMATS = {"mpegts", "mpeg"}
_MAX_GAP_SECONDS = 600.0  # a longer forward jump is a discontinuity, not lost audio
_MAX_OVERLAP_SECONDS = 1  # a longer backward jump is a discontinuity, in any format
_AVI_CHUNK_HEADER_BYTES = 8
_AAC_OVERHEAD_BYTES = 500  # more than this outside its packets means that the demuxer skipped data
_PACKET_HISTORY_LENGTH = 200
_MIN_FLAC_BLOCK_SIZE = 16


def get_container_format(container: InputContainer) -> str:
    return container.format.name.split(",")[0]


def needs_packet_scan(container: InputContainer) -> bool:
    """Return whether listing the packets can reveal a timing error more cheaply than decoding."""
    container_format = get_container_format(container)
    if container_format == "flac":  # demuxing it costs as much as decoding it
        return False
    return container_format in _TIMESTAMPED_FORMATS or container_format in _ELEMENTARY_FORMATS


def measure_continuous_duration(container: InputContainer, stream: AudioStream) -> float | None:
    """Return the seconds in `stream` without decoding, or None unless it is contiguous from 0."""
    if get_container_format(container) in _ELEMENTARY_FORMATS:
        return _measure_elementary_stream(container, stream)
    return _measure_timestamped_stream(container, stream)


def _measure_elementary_stream(container: InputContainer, stream: AudioStream) -> float | None:
    codec_name = stream.codec_context.name
    packet_fields = [
        (packet.duration or 0, packet.size, *bytes(memoryview(packet)[:3]).ljust(3, b"\0"))
        for packet in container.demux(stream)
        if packet.size
    ]
    durations, sizes, first_bytes, _, third_bytes = np.array(packet_fields, int).reshape(-1, 5).T
    sync_byte = 0x0B if "ac3" in codec_name else 0xFF
    if (first_bytes != sync_byte).any():
        return None
    if codec_name == "aac":
        # Its demuxer silently skips invalid data, and times all packets at the first sample rate.
        skipped_bytes = (container.size or 0) - sizes.sum()
        sample_rate_codes = set(third_bytes & 0x3C)
        if skipped_bytes >= _AAC_OVERHEAD_BYTES or len(sample_rate_codes) > 1:
            return None
    return float(durations.sum() * float(stream.time_base or 0))


def _measure_timestamped_stream(container: InputContainer, stream: AudioStream) -> float | None:
    packet_ticks = [
        (packet.pts, packet.duration) for packet in _iter_packets(container, stream) if packet.size
    ]
    tick_seconds = float(stream.time_base or 0)
    starts, durations = np.array(packet_ticks, float).reshape(-1, 2).T * tick_seconds
    if not len(starts) or np.isnan(starts + durations).any():
        return None
    if get_container_format(container) == "mov":  # it extends a packet over the following gap
        codec = stream.codec_context
        nominal_duration = (
            codec.frame_size / codec.sample_rate if codec.frame_size else np.median(durations)
        )
        durations = np.full(len(durations), nominal_duration)
    starts -= _get_origin_seconds(container)
    drifts = starts - (np.cumsum(durations) - durations) - min(starts[0], 0)
    if np.abs(drifts).max() < 0.7 * TIMESTAMP_TOLERANCE_SECONDS:
        return float(starts[-1] + durations[-1])
    return None


class TimestampCorrector:
    """Decodes one track once, and records the corrections that its timeline required."""

    def __init__(self, container: InputContainer, stream: AudioStream) -> None:
        self.position_seconds = 0.0  # the end of the last frame or gap
        self.gaps: list[tuple[float, float]] = []  # (start, end) of lost audio, in seconds
        self.unreliable_from_seconds: float | None = None  # audio of unknown length was lost here
        self.is_corrected = False  # whether the timeline differs from the concatenated frames
        self._container = container
        self._stream = stream
        self._format = get_container_format(container)
        self._origin_seconds = _get_origin_seconds(container)
        self._uncertain_seconds = 0.0  # the total of the gaps whose lengths are only estimates

    def iter_frames(self) -> Iterator[av.AudioFrame | float]:
        """Yield each frame to play, preceded by the seconds of silence if there is a gap."""
        is_timestamped = self._format in _TIMESTAMPED_FORMATS
        for frame, gap_seconds in self._decode_frames():
            frame_seconds = frame.samples / frame.sample_rate
            if is_timestamped and (timestamp := frame.time) is not None:
                delay_seconds = self._sync_to_timestamp(timestamp)
                if delay_seconds < -TIMESTAMP_TOLERANCE_SECONDS:  # it overlaps earlier audio
                    self.is_corrected = True
                    continue
                gap_seconds = _round_gap(delay_seconds, frame_seconds)
            if gap_seconds > 0:
                self.gaps.append((self.position_seconds, self.position_seconds + gap_seconds))
                self.position_seconds += gap_seconds
                self.is_corrected = True
                yield gap_seconds
            self.position_seconds += frame_seconds
            yield frame

    def _sync_to_timestamp(self, timestamp: float) -> float:
        """Return the seconds from the position to `timestamp`. A discontinuity moves the origin."""
        delay_seconds = timestamp - self._origin_seconds - self.position_seconds
        can_jump_forward = self._format in _DISCONTINUOUS_FORMATS and self.position_seconds > 0
        is_forward_jump = can_jump_forward and delay_seconds > _MAX_GAP_SECONDS
        if is_forward_jump or delay_seconds < -_MAX_OVERLAP_SECONDS:
            self._origin_seconds += delay_seconds
            return 0.0
        return delay_seconds

    def _decode_frames(self) -> Iterator[tuple[av.AudioFrame, float]]:
        """Yield each frame, with the estimated seconds of the corrupt packets just before it."""
        is_elementary = self._format in _ELEMENTARY_FORMATS
        valid_packet_sizes: list[int] = []  # since the last tag
        valid_count = 0
        corrupt_count = 0
        corrupt_bytes = 0  # since the last frame
        demuxed_bytes = 0
        tag_end_offset = 0
        first_error_seconds = None
        for packet in _iter_packets(self._container, self._stream):
            demuxed_bytes += packet.size
            if is_elementary and packet.size and (packet.pos or 0) < tag_end_offset:
                continue
            try:
                frames = self._stream.decode(packet)
            except av.FFmpegError:
                if is_elementary and (tag_bytes := _measure_leading_tags(bytes(packet))):
                    # Files were concatenated here.
                    tag_end_offset = (packet.pos or 0) + tag_bytes
                    valid_packet_sizes = []
                else:
                    corrupt_count += 1
                    corrupt_bytes += packet.size
                    if first_error_seconds is None:
                        first_error_seconds = self.position_seconds
                continue
            valid_count += 1
            for frame in frames:
                gap_seconds = 0.0
                if corrupt_bytes and is_elementary:
                    recent_sizes = valid_packet_sizes[-_PACKET_HISTORY_LENGTH:] or [packet.size]
                    gap_seconds = self._record_lost_bytes(corrupt_bytes, recent_sizes, frame)
                corrupt_bytes = 0
                yield frame, gap_seconds
            if is_elementary:
                valid_packet_sizes.append(packet.size)

        if self._format == "aac" and first_error_seconds is not None:
            skipped_bytes = (self._container.size or 0) - demuxed_bytes
            if skipped_bytes > _AAC_OVERHEAD_BYTES:
                self.unreliable_from_seconds = first_error_seconds
                self.is_corrected = True
        if corrupt_count > max(valid_count / 4, 2):
            raise AudioError(
                f"corrupt: {corrupt_count:,} of its {valid_count + corrupt_count:,} packets "
                "cannot be decoded"
            )

    def _record_lost_bytes(
        self, byte_count: int, packet_sizes: list[int], frame: av.AudioFrame
    ) -> float:
        """Return the seconds that `byte_count` represents, and track the uncertainty of that.

        The result is exact at a constant bit rate, and only an estimate at a variable one.
        """
        lost_seconds = round(byte_count / np.mean(packet_sizes)) * frame.samples / frame.sample_rate
        low_size, high_size = np.percentile(packet_sizes, [2, 98])
        if high_size - low_size > 2:
            self._uncertain_seconds += lost_seconds
        is_unreliable = self._uncertain_seconds > 2 * TIMESTAMP_TOLERANCE_SECONDS
        if is_unreliable and self.unreliable_from_seconds is None:
            self.unreliable_from_seconds = self.position_seconds
        return lost_seconds


def _round_gap(delay_seconds: float, frame_seconds: float) -> float:
    """Return the gap that a delay implies. Whole frames are lost, but timestamps are rounded."""
    if delay_seconds <= TIMESTAMP_TOLERANCE_SECONDS:
        return 0.0
    rounded_seconds = round(delay_seconds / frame_seconds) * frame_seconds
    is_rounding_error = abs(delay_seconds - rounded_seconds) < _TIMESTAMP_ROUNDING_SECONDS
    return rounded_seconds if is_rounding_error else delay_seconds


def _iter_packets(container: InputContainer, stream: AudioStream) -> Iterator[av.Packet]:
    """Demux `stream`, and correct the timestamps that FFmpeg is known to get wrong."""
    packets = container.demux(stream)
    container_format = get_container_format(container)
    if container_format == "avi":
        return _correct_avi_timestamps(packets, stream)
    if container_format == "flac":
        stream_info = stream.codec_context.extradata or b""
        if stream_info[:2] != stream_info[2:4]:  # the minimum and maximum block sizes
            return _correct_legacy_flac_timestamps(packets)
    return packets


def _correct_legacy_flac_timestamps(packets: Iterator[av.Packet]) -> Iterator[av.Packet]:
    """Time the packets of a stream with variable block sizes by their coded sample numbers.

    Before 2007 such a stream had no flag for it, so FFmpeg reads the numbers as frame numbers. Some
    streams with a fixed block size also declare two sizes, but their numbers increase by one.
    """
    first_packets = list(itertools.islice(packets, 2))
    numbers = [_parse_flac_frame_number(packet) for packet in first_packets if packet.size]
    has_sample_numbers = len(numbers) == 2 and numbers[1] - numbers[0] >= _MIN_FLAC_BLOCK_SIZE
    for packet in itertools.chain(first_packets, packets):
        if has_sample_numbers and packet.size:
            packet.pts = packet.dts = _parse_flac_frame_number(packet)
        yield packet


def _parse_flac_frame_number(packet: av.Packet) -> int:
    """Return the number at byte 4 of the frame's header, which is coded like UTF-8."""
    first_byte, *continuation_bytes = bytes(memoryview(packet)[4:11]) or b"\0"
    leading_one_count = 8 - (first_byte ^ 0xFF).bit_length()
    number = first_byte & 0x7F >> leading_one_count
    for byte in continuation_bytes[: max(leading_one_count - 1, 0)]:
        number = number << 6 | byte & 0x3F
    return number


def _correct_avi_timestamps(
    packets: Iterator[av.Packet], stream: AudioStream
) -> Iterator[av.Packet]:
    """AVI times packets by counting them, so only its index reveals lost ones."""
    timestamps_by_offset = {
        entry.pos + _AVI_CHUNK_HEADER_BYTES: entry.timestamp for entry in stream.index_entries
    }
    for packet_index, packet in enumerate(packets):
        timestamp = timestamps_by_offset.get(packet.pos or 0)
        if timestamp is not None and timestamp != packet.pts:
            if packet_index < 2:
                timestamps_by_offset = {}  # the index uses another time base
            else:
                packet.pts = packet.dts = timestamp
        yield packet


def _get_origin_seconds(container: InputContainer) -> float:
    """Return the timestamp that a player shows as zero: the start of the earliest stream."""
    return (container.start_time or 0) / av.time_base


def _measure_leading_tags(data: bytes) -> int:
    """Return the bytes to skip for the tags that begin `data`, whose images can resemble frames."""
    if not data.startswith((b"TAG", b"APETAGEX", b"ID3")):
        return 0
    offset = data.find(b"ID3")
    return offset + parse_id3_length(data[offset : offset + 10]) if offset >= 0 else 1
