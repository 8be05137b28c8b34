"""Open an audio track with FFmpeg, measure its duration, and decode it."""

import math
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO, NamedTuple

import av
import numpy as np
from av.audio.stream import AudioStream
from av.container import InputContainer

from embedstore.audio import SAMPLE_RATE, headers, plain_formats, timestamps
from embedstore.audio.resampling import BlockResampler, resample_frames
from embedstore.audio.spans import (
    END_TOLERANCE_SAMPLES,
    MIX_CHANNEL,
    make_digest_suffix,
    make_missing_channel_error,
    to_samples,
)
from embedstore.audio.timestamps import TimestampCorrector
from embedstore.audio.waveform import ChannelMixer, SourceFormat, Waveform
from embedstore.errors import AudioError, TooLongError
from embedstore.message_log import format_duration
from embedstore.option_names import format_option

MAX_RECORDING_SECONDS = 48 * 3600
_MAX_PADDING_SECONDS = 0.3  # the most by which encoder padding lengthens a track
_MAX_LISTED_GAPS = 3
_INT16_SCALE = np.float32(2**-15)

_CONTAINER_OPTIONS = {
    # Containers only: a playlist would make FFmpeg open other files and URLs.
    "format_whitelist": "wav,w64,flac,mp3,aac,mov,ogg,matroska,aiff,caf,au,nistsphere,asf,avi,amr,"
    "mpegts,mpeg,mxf,flv,dv,ac3,eac3,wv,dss,mpegvideo,h264",
    "max_probe_packets": "1",
}


class AudioInfo(NamedTuple):
    """What can be known of a track without keeping its samples."""

    sample_count: int  # at 16 kHz; accurate to 0.1 s for lossy formats
    sample_rate: int  # of the file
    channel_count: int
    digest_suffix: str  # follows the file's hash in its digest
    gap_warning: str  # lists missing audio for the user; empty if there is none


class _OpenTrack(NamedTuple):
    container: InputContainer
    stream: AudioStream
    source_format: SourceFormat
    declared_seconds: float | None  # the header's duration, if it is reliable
    is_header_patched: bool


def probe_audio(
    file: IO[bytes], track: int | None = None, max_seconds: float = MAX_RECORDING_SECONDS
) -> AudioInfo:
    """Measure `track` of `file`, decoding it only if its packet timestamps are irregular.

    Raises AudioError if it is unreadable, and TooLongError if it exceeds `max_seconds`.
    """
    if plain := plain_formats.parse_plain_header(file, track):
        _validate_duration(plain.seconds, max_seconds)
        _, sample_rate, channel_count = plain.source_format
        return AudioInfo(to_samples(plain.seconds), sample_rate, channel_count, "", "")
    with _open_track(file, track) as opened:
        _validate_duration(opened.declared_seconds or 0, max_seconds)
        seconds = _measure_duration_without_decoding(opened)
    is_retimed = opened.is_header_patched
    gap_warning = ""
    if seconds is None:
        with _open_track(file, track) as reopened:
            corrector = TimestampCorrector(reopened.container, reopened.stream)
            for _ in corrector.iter_frames():
                _validate_duration(corrector.position_seconds, max_seconds)
        seconds = corrector.position_seconds
        is_retimed = is_retimed or corrector.is_corrected
        gap_warning = _format_gap_warning(corrector.gaps)
    _validate_duration(seconds, max_seconds)
    return AudioInfo(
        sample_count=to_samples(seconds),
        sample_rate=opened.source_format.sample_rate,
        channel_count=opened.source_format.channel_count,
        digest_suffix=make_digest_suffix(track, is_retimed),
        gap_warning=gap_warning,
    )


def read_rate_and_channels(file: IO[bytes], track: int | None = None) -> tuple[int, int]:
    """Return the sample rate and channel count in the header of `track` of `file`."""
    with _open_track(file, track) as opened:
        return opened.source_format.sample_rate, opened.source_format.channel_count


@contextmanager
def open_channel(
    file: IO[bytes], channel: int, track: int | None, max_seconds: float = MAX_RECORDING_SECONDS
) -> Iterator[Waveform]:
    """Yield the decoded `channel` of `file`. Raises AudioError if it is missing or unusable."""
    waveforms = decode_audio(file, [channel], max_seconds=max_seconds, track=track)
    if channel not in waveforms:
        raise make_missing_channel_error(channel)
    with closing(waveforms[channel]) as waveform:
        if waveform.error_message:
            raise AudioError(waveform.error_message)
        yield waveform


def decode_audio(
    file: IO[bytes],
    channels: Collection[int] = (MIX_CHANNEL,),
    scratch_directory: Path | None = None,
    max_seconds: float = MAX_RECORDING_SECONDS,
    track: int | None = None,
) -> dict[int, Waveform]:
    """Decode `track` of `file` once, and return a waveform for each of `channels` that exists.

    Raises AudioError if the file is not audio, or is badly corrupt or truncated, and TooLongError
    if it exceeds `max_seconds`.
    """
    if plain := plain_formats.parse_plain_header(file, track):
        _validate_duration(plain.seconds, max_seconds)
        if blocks := _decode_plain_blocks(file, plain):
            return _collect_channels(blocks, plain.source_format, channels, scratch_directory)[0]

    with _open_track(file, track) as opened:
        _validate_duration(opened.declared_seconds or 0, max_seconds)
        corrector = TimestampCorrector(opened.container, opened.stream)
        waveforms, sample_count = _collect_channels(
            _iter_blocks(corrector), opened.source_format, channels, scratch_directory, max_seconds
        )
    unreliable_from_sample = None
    if corrector.unreliable_from_seconds is not None:
        unreliable_from_sample = to_samples(corrector.unreliable_from_seconds)
    elif opened.declared_seconds:
        _validate_not_truncated(sample_count, opened.declared_seconds)
    for waveform in waveforms.values():
        waveform.gaps += [(to_samples(start), to_samples(end)) for start, end in corrector.gaps]
        waveform.unreliable_from_sample = unreliable_from_sample
    return waveforms


def _collect_channels(
    blocks: Iterable[np.ndarray],
    source_format: SourceFormat,
    channels: Collection[int],
    scratch_directory: Path | None,
    max_seconds: float = math.inf,
) -> tuple[dict[int, Waveform], int]:
    """Return a waveform for each of `channels` that `blocks` have, and their sample count."""
    waveforms = {channel: Waveform(scratch_directory) for channel in set(channels)}
    mixer = ChannelMixer()
    sample_count = 0
    channel_count = 1  # the maximum so far: the layout can change within a track
    for block in blocks:
        sample_count += block.shape[1]
        _validate_duration(sample_count / SAMPLE_RATE, max_seconds)
        channel_count = max(channel_count, len(block))
        for channel, waveform in waveforms.items():
            _append_channel(waveform, block, channel, mixer)
    for channel, waveform in waveforms.items():
        waveform.source_format = source_format
        if channel == MIX_CHANNEL:
            waveform.error_message = mixer.error_message
    existing = {index: waveform for index, waveform in waveforms.items() if index < channel_count}
    return existing, sample_count


def _append_channel(
    waveform: Waveform, block: np.ndarray, channel: int, mixer: ChannelMixer
) -> None:
    """Append `channel` of `block` to `waveform`, or silence if `block` has no such channel."""
    channel_count, length = block.shape
    if channel_count > max(channel, 0):
        samples = mixer.mix_block(block) if channel == MIX_CHANNEL else block[channel]
    else:
        samples = np.zeros(length, np.float32)
        if channel_count:  # the corrector records the gaps that affect all channels
            waveform.gaps.append((waveform.sample_count, waveform.sample_count + length))
    waveform.append_samples(samples)


def _iter_blocks(corrector: TimestampCorrector) -> Iterator[np.ndarray]:
    """Yield 16 kHz float32 blocks of shape (channels, samples). A gap has zero channels."""
    resampler = BlockResampler()
    for frame in corrector.iter_frames():
        if isinstance(frame, float):
            yield from resampler.pad_to_length(to_samples(corrector.position_seconds))
        else:
            yield from resampler.push_frame(frame)
    yield from resampler.flush()


def _decode_plain_blocks(
    file: IO[bytes], audio: plain_formats.PlainAudio
) -> Iterator[np.ndarray] | None:
    """Return the blocks that `_iter_blocks` would, or None if `file` is not plain after all."""
    if audio.source_format.codec_name != plain_formats.PCM_CODEC:
        flac_frames = plain_formats.decode_flac_frames(file, audio)
        return resample_frames(flac_frames) if flac_frames else None
    sample_rate = audio.source_format.sample_rate
    pcm_blocks = plain_formats.iter_pcm_blocks(file, audio)
    if sample_rate == SAMPLE_RATE:
        return (block.T * _INT16_SCALE for block in pcm_blocks)
    return resample_frames(_make_pcm_frame(block, sample_rate) for block in pcm_blocks)


def _make_pcm_frame(block: np.ndarray, sample_rate: int) -> av.AudioFrame:
    layout = "mono" if block.shape[1] == 1 else "stereo"
    frame = av.AudioFrame.from_ndarray(block.reshape(1, -1), "s16", layout)
    frame.sample_rate = sample_rate
    return frame


@contextmanager
def _open_track(file: IO[bytes], track: int | None) -> Iterator[_OpenTrack]:
    """Open `track` of `file`, and translate FFmpeg's errors within the context to AudioError."""
    source = headers.patch_length_header(file)
    is_header_patched = source is not file
    source.seek(0)
    try:
        container = av.open(source, "r", container_options=_CONTAINER_OPTIONS)
    except (av.FFmpegError, OSError) as error:
        raise AudioError("not audio in a known format, or its header is corrupt") from error
    with container:
        stream = _select_stream(container, track)
        codec = stream.codec_context
        codec.thread_count = 1  # recordings are decoded in parallel instead
        declared_seconds = None if is_header_patched else _get_declared_seconds(container, stream)
        try:
            source_format = SourceFormat(codec.name, codec.sample_rate, codec.layout.nb_channels)
            yield _OpenTrack(container, stream, source_format, declared_seconds, is_header_patched)
        except (av.FFmpegError, ValueError) as error:
            detail = getattr(error, "strerror", None) or error
            raise AudioError(f"corrupt or truncated ({detail})") from error


def _select_stream(container: InputContainer, track: int | None) -> AudioStream:
    streams = container.streams.audio
    decodable_streams = [stream for stream in streams if stream.codec_context]
    if not decodable_streams:
        raise AudioError("it contains no audio that can be decoded")
    if track is None and (len(decodable_streams) > 1 or decodable_streams[0] is not streams[0]):
        choices = []
        for number, stream in enumerate(streams, 1):
            choice = format_option("track", number)
            title = stream.metadata.get("title")
            choices.append(f"{choice} ({title})" if title else choice)
        raise AudioError(
            f"it has {len(streams)} audio tracks, which may contain different speakers; choose "
            f"with {' or '.join(choices)}"
        )
    stream_index = (track or 1) - 1
    if stream_index >= len(streams) or not streams[stream_index].codec_context:
        raise AudioError(
            f"it has no audio track {track} that can be decoded (tracks are numbered from 1)"
        )
    return streams[stream_index]


def _get_declared_seconds(container: InputContainer, stream: AudioStream) -> float | None:
    """Return the header's duration, or None if FFmpeg only estimates it from the bit rate."""
    container_format = timestamps.get_container_format(container)
    if container_format == "matroska" and len(container.streams) == 1 and container.duration:
        return (container.duration - max(container.start_time or 0, 0)) / av.time_base
    if container_format in ("wav", "flac", "aiff", "mov") and stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    return None


def _measure_duration_without_decoding(opened: _OpenTrack) -> float | None:
    """Return the duration in seconds, or None if the packets are not contiguous."""
    container = opened.container
    stream = opened.stream
    header_seconds = opened.declared_seconds
    if not timestamps.needs_packet_scan(container):
        if header_seconds is not None:
            return header_seconds
        tick_count = sum(packet.duration or 0 for packet in container.demux(stream))
        return float(tick_count * (stream.time_base or 0))

    packet_seconds = timestamps.measure_continuous_duration(container, stream)
    container_format = timestamps.get_container_format(container)
    is_timed_ogg = container_format == "ogg" and stream.start_time is not None
    is_gapless_mp3 = container_format == "mp3" and bool(stream.start_time)
    if is_timed_ogg or is_gapless_mp3:
        header_seconds = float((stream.duration or 0) * (stream.time_base or 0))
    if not (header_seconds and packet_seconds):
        return packet_seconds
    # The header's duration is more precise, because it excludes the encoder's padding.
    is_consistent = abs(header_seconds - packet_seconds) < _MAX_PADDING_SECONDS
    return header_seconds if is_consistent else packet_seconds


def _format_gap_warning(gaps: list[tuple[float, float]]) -> str:
    if not gaps:
        return ""
    times = ", ".join(f"{start:.2f}-{end:.2f} s" for start, end in gaps[:_MAX_LISTED_GAPS])
    if len(gaps) > _MAX_LISTED_GAPS:
        times += f" and {len(gaps) - _MAX_LISTED_GAPS} more intervals"
    return f"has no audio, or corrupt audio, at {times}"


def _validate_duration(seconds: float, max_seconds: float) -> None:
    if seconds > max_seconds:
        raise TooLongError(f"longer than {format_duration(max_seconds)}; split it")


def _validate_not_truncated(sample_count: int, declared_seconds: float) -> None:
    if sample_count + END_TOLERANCE_SAMPLES < declared_seconds * SAMPLE_RATE:
        raise AudioError(
            f"truncated: it contains {sample_count / SAMPLE_RATE:.2f} s of {declared_seconds:.2f} s"
        )
