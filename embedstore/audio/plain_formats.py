"""Read intact WAV and FLAC files without a demuxer, which costs more than a short clip's samples.

A file qualifies only if the general decoder would give the same samples, and would correct and
report nothing. Any other file is left to that decoder.
"""

import io
import wave
from collections.abc import Iterator
from typing import IO, NamedTuple

import av
import numpy as np

from embedstore.audio.conversion import SAMPLE_RATE_RANGE
from embedstore.audio.waveform import SourceFormat
from embedstore.errors import AudioError

PCM_CODEC = "pcm_s16le"
_PCM_SAMPLE_BYTES = 2
_PCM_BLOCK_LENGTH = 1 << 17
_MAX_CHANNEL_COUNT = 2
_STREAM_INFO_RANGE = slice(8, 42)  # follows the signature and the header of the first block
_FLAC_SYNC_CODE = b"\xff\xf8"  # begins each frame of a stream with a fixed block size
_MAX_FLAC_METADATA_BLOCKS = 16
_MAX_FLAC_SAMPLES = 1 << 22  # over all channels; the whole file is decoded at once
_MAX_FLAC_BYTES = 16 << 20
_MAX_FLAC_SPARE_FRAMES = 64


class PlainAudio(NamedTuple):
    """What the header of a plain file declares."""

    source_format: SourceFormat
    length: int  # in samples of one channel, at the file's rate
    data_offset: int
    stream_info: bytes = b""  # FLAC's STREAMINFO block

    @property
    def seconds(self) -> float:
        return self.length / self.source_format.sample_rate


def parse_plain_header(file: IO[bytes], track: int | None) -> PlainAudio | None:
    """Return the header of `file`, or None if `track` of it needs the general decoder."""
    try:
        file.seek(0)
        header = file.read(_STREAM_INFO_RANGE.stop)
        audio = _parse_flac(file, header) if header.startswith(b"fLaC") else _parse_wav(file)
    except (wave.Error, EOFError, RuntimeError, OSError):
        return None
    if audio is None or track not in (None, 1) or not audio.length:
        return None
    _, sample_rate, channel_count = audio.source_format
    min_rate, max_rate = SAMPLE_RATE_RANGE
    is_usual = min_rate <= sample_rate <= max_rate and channel_count <= _MAX_CHANNEL_COUNT
    return audio if is_usual else None


def iter_pcm_blocks(file: IO[bytes], audio: PlainAudio) -> Iterator[np.ndarray]:
    """Yield the samples of a WAV file as int16 blocks of shape (samples, channels)."""
    channel_count = audio.source_format.channel_count
    file.seek(audio.data_offset)
    for start in range(0, audio.length, _PCM_BLOCK_LENGTH):
        block_length = min(audio.length - start, _PCM_BLOCK_LENGTH)
        byte_count = block_length * channel_count * _PCM_SAMPLE_BYTES
        try:
            data = file.read(byte_count)
        except OSError as error:
            raise AudioError(f"cannot be read ({error.strerror})") from error
        if len(data) < byte_count:
            raise AudioError("it changed while it was being read; run the command again")
        yield np.frombuffer(data, "<i2").reshape(block_length, channel_count)


def decode_flac_frames(file: IO[bytes], audio: PlainAudio) -> list[av.AudioFrame] | None:
    """Decode a short FLAC file as one packet. Return None unless it is complete and intact."""
    if audio.length * audio.source_format.channel_count > _MAX_FLAC_SAMPLES:
        return None
    codec = av.CodecContext.create("flac", "r")
    codec.thread_count = 1
    codec.extradata = audio.stream_info
    codec.options = {"err_detect": "crccheck+explode"}
    try:
        file.seek(audio.data_offset)
        data = file.read(_MAX_FLAC_BYTES)
        # This bounds the memory if the header understates the length. Audio can contain the code.
        block_size = int.from_bytes(audio.stream_info[:2])
        sync_count = np.count_nonzero(_find_sync_codes(data))
        if sync_count > audio.length / block_size + _MAX_FLAC_SPARE_FRAMES:
            return None
        frames = codec.decode(av.Packet(data))
    except (av.FFmpegError, OSError):
        return None
    is_complete = sum(frame.samples for frame in frames) == audio.length
    sample_rates = {frame.sample_rate for frame in frames}
    return frames if is_complete and sample_rates == {audio.source_format.sample_rate} else None


def _find_sync_codes(data: bytes) -> np.ndarray:
    """Return a mask of the offsets at which a frame of either blocking strategy may begin."""
    values = np.frombuffer(data, np.uint8)
    return (values[:-1] == _FLAC_SYNC_CODE[0]) & (values[1:] & 0xFE == _FLAC_SYNC_CODE[1])


def _parse_wav(file: IO[bytes]) -> PlainAudio | None:
    """Accept 16-bit PCM whose data is as long as the header says, and ends the file."""
    file.seek(0)
    with wave.open(file, "rb") as reader:
        channel_count, sample_bytes, sample_rate, length, *_ = reader.getparams()
        data_offset = file.tell()
    data_bytes = file.seek(0, io.SEEK_END) - data_offset
    if sample_bytes != _PCM_SAMPLE_BYTES or data_bytes != length * channel_count * sample_bytes:
        return None
    return PlainAudio(SourceFormat(PCM_CODEC, sample_rate, channel_count), length, data_offset)


def _parse_flac(file: IO[bytes], header: bytes) -> PlainAudio | None:
    """Accept a stream with a fixed block size whose first frame is number 0."""
    stream_info = header[_STREAM_INFO_RANGE]
    min_block_size, max_block_size = stream_info[:2], stream_info[2:4]
    if min_block_size != max_block_size or not any(min_block_size):
        return None
    offset = len(b"fLaC")
    for _ in range(_MAX_FLAC_METADATA_BLOCKS):
        file.seek(offset)
        block_header = int.from_bytes(file.read(4))  # a flag for the last block, type and length
        offset += 4 + (block_header & 0xFFFFFF)
        if block_header >> 31:
            break
    file.seek(offset)
    frame_header = file.read(5)
    if frame_header[:2] != _FLAC_SYNC_CODE or frame_header[4:] != b"\0":
        return None
    # 20 bits of sample rate, 3 of channels less one, 5 of sample size, and 36 of length.
    fields = int.from_bytes(stream_info[10:18])
    source_format = SourceFormat("flac", fields >> 44, (fields >> 41 & 7) + 1)
    return PlainAudio(source_format, fields & (1 << 36) - 1, offset, stream_info)
