"""Compare the length in a file's header with the file's size.

FFmpeg decodes what remains of a truncated file, and stops early if a recorder never finalized the
header. It reports neither case.
"""

import io
import re
import struct
from collections.abc import Callable
from typing import IO, NamedTuple

from embedstore.errors import AudioError

_HEADER_BYTES = 1024
_LENGTH_TOLERANCE_BYTES = 4096  # writers miscount by their header, a tag or a final buffer
_MAX_CHUNK_COUNT = 1000
_MAX_MP4_BOX_COUNT = 400_000
_MAX_OGG_PAGE_BYTES = 65_307
_ASF_FILE_PROPERTIES_GUID = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_MATROSKA_SEGMENT_ID = b"\x18\x53\x80\x67"


class AudioDataExtent(NamedTuple):
    """The byte range of the audio data, according to the header."""

    start: int
    length: int
    length_field_format: str = ""  # the field's struct format; empty if it cannot be patched
    counted_header_bytes: int = 0  # bytes before `start` that the field includes
    length_field_offset: int | None = None  # None if the field immediately precedes `start`


class PatchedFile(io.RawIOBase):
    """A read-only view of `file` in which `patch` replaces the bytes at `offset`."""

    def __init__(self, file: IO[bytes], offset: int, patch: bytes) -> None:
        self._file = file
        self._offset = offset
        self._patch = patch

    def seekable(self) -> bool:
        return True

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def read(self, size: int = -1) -> bytes:
        patch_start = self._offset - self._file.tell()  # relative to the data read
        patch_end = patch_start + len(self._patch)
        data = self._file.read(size)
        if patch_end <= 0 or patch_start >= len(data):
            return data
        patched = data[: max(patch_start, 0)] + self._patch[max(-patch_start, 0) :]
        return (patched + data[patch_end:])[: len(data)]


def patch_length_header(file: IO[bytes]) -> IO[bytes] | PatchedFile:
    """Return `file`, or a view with a corrected header if the header understates its length.

    Raises AudioError if `file` is empty or truncated.
    """
    file_size = file.seek(0, io.SEEK_END)
    if not file_size:
        raise AudioError("the file is empty")
    extent = _read_extent(file)
    if extent is None or _is_placeholder_length(extent.length):
        return file
    actual_length = file_size - extent.start
    if extent.length - actual_length > min(_LENGTH_TOLERANCE_BYTES, max(extent.length // 10, 1)):
        raise AudioError(
            f"truncated: it contains {actual_length:,} of {extent.length:,} bytes of audio"
        )
    file.seek(0)
    is_decoded_to_end = extent.length == 0 and file.read(4) == b"RIFF"  # FFmpeg ignores that zero
    if (
        not extent.length_field_format
        or is_decoded_to_end
        or not _has_audio_after(file, extent.start + extent.length, file_size)
    ):
        return file
    field_bytes = struct.calcsize(extent.length_field_format)
    field_offset = extent.length_field_offset or extent.start - field_bytes
    field_value = min(actual_length + extent.counted_header_bytes, 256**field_bytes - 1)
    return PatchedFile(file, field_offset, struct.pack(extent.length_field_format, field_value))


def parse_id3_length(tag: bytes) -> int:
    """Return the size in bytes, with its header, of the ID3v2 tag that begins `tag`."""
    return 10 + sum((byte & 0x7F) << 7 * index for index, byte in enumerate(tag[9:5:-1]))


def _read_extent(file: IO[bytes]) -> AudioDataExtent | None:
    file.seek(0)
    header = file.read(_HEADER_BYTES)
    for signature, read_extent in _EXTENT_READERS_BY_SIGNATURE.items():
        if re.match(signature, header, re.DOTALL):
            try:
                return read_extent(file, header)
            except (struct.error, LookupError):
                return None  # FFmpeg reports the malformed header
    return None


def _is_placeholder_length(length: int) -> bool:
    """Programs that write to a pipe use values near these powers of two for "unknown"."""
    return any(abs(length - 2**exponent) <= 0x10000 for exponent in (31, 32, 63, 64))


def _has_audio_after(file: IO[bytes], offset: int, file_size: int) -> bool:
    """Return whether the bytes from `offset` are audio, not other chunks, a tag or padding."""
    remaining_bytes = file_size - offset
    if remaining_bytes <= _LENGTH_TOLERANCE_BYTES:
        return False
    file.seek(offset)
    data = file.read(_LENGTH_TOLERANCE_BYTES)
    if re.match(rb"\0?(ID3|APETAGEX)", data) or _is_chunk_header(data, remaining_bytes):
        return False
    file.seek((offset + file_size) // 2)
    return any(data) or any(file.read(_LENGTH_TOLERANCE_BYTES))


def _is_chunk_header(data: bytes, max_length: int) -> bool:
    """Return whether `data` begins with padding, a chunk id and a length up to `max_length`."""
    for padding_bytes in range(8):
        id_match = re.match(rb"\0{%d}[\w ]{4}" % padding_bytes, data)
        if not id_match:
            continue
        for length_format in ("<I", ">I", ">Q", "<12xQ"):  # RIFF, AIFF, CAF, Wave64
            if struct.unpack_from(length_format, data, id_match.end())[0] <= max_length:
                return True
    return False


def _find_chunk(
    file: IO[bytes], offset: int, chunk_id: bytes, header_format: str, alignment: int
) -> AudioDataExtent | None:
    """Scan from `offset` for `chunk_id`. `header_format` unpacks a chunk's id and length."""
    header_bytes = struct.calcsize(header_format)
    counted_header_bytes = header_bytes if alignment == 8 else 0  # only Wave64 counts the header
    length_field_format = header_format[0] + header_format[-1]
    for _ in range(_MAX_CHUNK_COUNT):
        file.seek(offset)
        current_id, length = struct.unpack(header_format, file.read(header_bytes))
        data_length = length - counted_header_bytes
        if current_id[:4] == chunk_id:
            return AudioDataExtent(
                offset + header_bytes,
                max(data_length, 0),
                length_field_format,
                counted_header_bytes,
            )
        if length > 2**40:
            break
        offset += header_bytes + data_length + -length % alignment
    return None


def _read_wav_extent(file: IO[bytes], header: bytes) -> AudioDataExtent | None:
    return _find_chunk(file, 12, b"data", "<4sI", alignment=2)


def _read_rf64_extent(file: IO[bytes], header: bytes) -> AudioDataExtent | None:
    """The data chunk's length is in the ds64 chunk."""
    data_chunk = _read_wav_extent(file, header)
    if data_chunk is None:
        return None
    (length,) = struct.unpack_from("<Q", header, 28)
    return AudioDataExtent(data_chunk.start, length, "<Q", length_field_offset=28)


def _read_wave64_extent(file: IO[bytes], header: bytes) -> AudioDataExtent | None:
    return _find_chunk(file, 40, b"data", "<16sQ", alignment=8)


def _read_aiff_extent(file: IO[bytes], header: bytes) -> AudioDataExtent | None:
    return _find_chunk(file, 12, b"SSND", ">4sI", alignment=2)


def _read_caf_extent(file: IO[bytes], header: bytes) -> AudioDataExtent | None:
    return _find_chunk(file, 8, b"data", ">4sQ", alignment=1)


def _read_au_extent(file: IO[bytes], header: bytes) -> AudioDataExtent:
    return AudioDataExtent(*struct.unpack_from(">II", header, 4))


def _read_avi_extent(file: IO[bytes], header: bytes) -> AudioDataExtent:
    return AudioDataExtent(8, *struct.unpack_from("<I", header, 4))


def _read_mp4_extent(file: IO[bytes], header: bytes) -> AudioDataExtent | None:
    """Return the last `mdat` box. A fragmented file states its length nowhere else."""
    offset = 0
    extent = None
    for _ in range(_MAX_MP4_BOX_COUNT):
        file.seek(offset)
        length, box_type, large_length = struct.unpack(">I4sQ", file.read(16).ljust(16, b"\0"))
        if length == 1:
            length = large_length
        if length < 8:
            break
        if box_type == b"mdat":
            extent = AudioDataExtent(offset, length)
        offset += length
    return extent


def _read_mxf_extent(file: IO[bytes], header: bytes) -> AudioDataExtent:
    """The header partition contains the offset of the footer partition, or 0."""
    extra_length_bytes = header[16] & 0x7F if header[16] > 0x7F else 0  # BER long form
    (footer_offset,) = struct.unpack_from(">Q", header, 17 + extra_length_bytes + 24)
    return AudioDataExtent(0, footer_offset)


def _read_flv_extent(file: IO[bytes], header: bytes) -> AudioDataExtent | None:
    size_match = re.search(rb"filesize\0(.{8})", header, re.DOTALL)
    if not size_match:
        return None
    (file_size,) = struct.unpack(">d", size_match[1])
    return AudioDataExtent(0, int(file_size)) if 0 < file_size < 2**60 else None


def _read_sphere_extent(file: IO[bytes], header: bytes) -> AudioDataExtent | None:
    size_match = re.match(rb"NIST_1A\s+(\d{1,9})", header)
    if not size_match or b"shorten" in header:  # the compressed size is not stated
        return None
    fields = {name: int(value) for name, value in re.findall(rb"(\w+) -i (\d{1,18})", header)}
    sample_count = fields[b"sample_count"] * fields.get(b"channel_count", 1)
    return AudioDataExtent(int(size_match[1]), sample_count * fields[b"sample_n_bytes"])


def _read_matroska_extent(file: IO[bytes], header: bytes) -> AudioDataExtent | None:
    """The segment's length is a variable-width integer, which is all ones if it is unknown."""
    id_offset = header.find(_MATROSKA_SEGMENT_ID)
    if id_offset < 0:
        return None
    field_offset = id_offset + len(_MATROSKA_SEGMENT_ID)
    field_bytes = 9 - header[field_offset].bit_length()
    field_end = field_offset + field_bytes
    value_mask = 2 ** (7 * field_bytes) - 1
    length = int.from_bytes(header[field_offset:field_end]) & value_mask
    return None if length == value_mask else AudioDataExtent(field_end, length)


def _read_asf_extent(file: IO[bytes], header: bytes) -> AudioDataExtent | None:
    offset = header.find(_ASF_FILE_PROPERTIES_GUID)
    if offset < 0:
        return None
    return AudioDataExtent(0, *struct.unpack_from("<Q", header, offset + 40))


def _read_mp3_extent(file: IO[bytes], header: bytes) -> AudioDataExtent | None:
    """An encoder may write the byte count in a silent first frame, the Xing or Info frame."""
    start = parse_id3_length(header) if header.startswith(b"ID3") else 0
    file.seek(start)
    xing_pattern = rb"\xff.{12,37}?(Xing|Info)\0\0\0[\3\7\13\17]....(....)"
    xing_match = re.match(xing_pattern, file.read(64), re.DOTALL)
    return AudioDataExtent(start, int.from_bytes(xing_match[2])) if xing_match else None


def _validate_last_ogg_page(file: IO[bytes], header: bytes) -> None:
    """Ogg states no total length, so raise AudioError if its last page is incomplete."""
    file.seek(max(0, file.seek(0, io.SEEK_END) - _MAX_OGG_PAGE_BYTES))
    page = file.read().rpartition(b"OggS\0")[2]
    # Byte 21 is the length of the segment table, which lists the lengths of the segments.
    if len(page) < 22 or len(page) < 22 + page[21] + sum(page[22 : 22 + page[21]]):
        raise AudioError("truncated: its last page is incomplete")


_EXTENT_READERS_BY_SIGNATURE: dict[bytes, Callable[[IO[bytes], bytes], AudioDataExtent | None]] = {
    rb"RIFF....WAVE": _read_wav_extent,
    rb"(RF|BW)64....WAVEds64": _read_rf64_extent,
    rb"riff\x2e\x91": _read_wave64_extent,
    rb"FORM....AIF[FC]": _read_aiff_extent,
    rb"caff": _read_caf_extent,
    rb"\.snd": _read_au_extent,
    rb"RIFF....AVI ": _read_avi_extent,
    rb"NIST_1A": _read_sphere_extent,
    rb"\x1a\x45\xdf\xa3": _read_matroska_extent,
    rb"\x30\x26\xb2\x75": _read_asf_extent,
    rb"ID3|\xff": _read_mp3_extent,
    rb"OggS": _validate_last_ogg_page,
    rb"....ftyp": _read_mp4_extent,
    rb"\x06\x0e\x2b\x34": _read_mxf_extent,
    rb"FLV": _read_flv_extent,
}
