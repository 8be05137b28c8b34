"""Read and decode text files of any common encoding, gzipped or not, within the size limits."""

import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path

from embedstore.errors import SourceError
from embedstore.tables import limits

_CANDIDATE_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"),
    *("cp1252", "cp1250", "cp1251", "gb18030", "big5"),
)
_READ_ERRORS = (OSError, EOFError, zlib.error)


def get_format_suffix(path: Path) -> str:
    """Return the lower-case suffix of `path`, ignoring a final `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_bytes(path: Path) -> bytes:
    """Return the decompressed content of `path`. Raises SourceError."""
    try:
        if path.stat().st_size > limits.MAX_TABLE_BYTES:
            raise SourceError(f"{path} is larger than 1 GiB. Split it.")
        if not _is_gzipped(path):
            return path.read_bytes()
        with gzip.open(path) as file:
            content = file.read(limits.MAX_TABLE_BYTES + 1)
    except _READ_ERRORS as error:
        reason = getattr(error, "strerror", None) or error
        raise SourceError(f"Cannot read {path}: {reason}.") from error
    if len(content) > limits.MAX_TABLE_BYTES:
        raise SourceError(f"{path} decompresses to more than 1 GiB. Split it.")
    return content


def read_file_prefix(path: Path, byte_count: int) -> bytes:
    """Return the first `byte_count` bytes for format detection, or b"" on an error.

    NUL bytes are removed, so that UTF-16 text matches ASCII patterns.
    """
    open_file = gzip.open if _is_gzipped(path) else open
    try:
        if not path.is_file():  # Opening a named pipe would block.
            return b""
        with open_file(path, "rb") as file:
            return file.read(byte_count).replace(b"\0", b"")
    except _READ_ERRORS:
        return b""


def read_text(path: Path) -> str:
    """Return the decoded content of `path`. Raises SourceError."""
    content = read_bytes(path)
    try:
        limits.validate_table_shape(content.count(b"\n"), 1)
        text = decode_text(content)
    except SourceError as error:
        raise SourceError(f"{path}: {error}.") from error
    if "\0" in text:
        raise SourceError(f"{path}: it contains a NUL character, so it is not text.")
    return text


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Return (line number, stripped line) for each non-blank line of `path`."""
    lines = io.StringIO(read_text(path), newline=None)
    return ((number, line.strip()) for number, line in enumerate(lines, 1) if line.strip())


def decode_text(content: bytes) -> str:
    """Decode `content` in the encoding that chardet detects. Raises SourceError."""
    import chardet

    detection = chardet.detect(
        # CHAT delimits times with this control character, which chardet takes for binary data.
        content.replace(b"\x15", b" "),
        # A table's only non-ASCII character may be in its last row.
        max_bytes=limits.MAX_TABLE_BYTES,
        include_encodings=_CANDIDATE_ENCODINGS,
    )
    try:
        return content.decode(detection["encoding"] or "utf-8").removeprefix("\ufeff")
    except UnicodeError as error:
        raise SourceError("it is not text in a known encoding; save it as UTF-8") from error


def _is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"
