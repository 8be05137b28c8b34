"""Open a recording, which is a file, a member of a zip or tar archive, or a Parquet row."""

import io
import os
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple

from embedstore.audio.spooling import create_spooled_file
from embedstore.errors import AudioError

if TYPE_CHECKING:
    import pandas as pd

ARCHIVE_ERRORS = (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, RuntimeError)
_MAX_MEMBER_BYTES = 16 << 30


class Recording(NamedTuple):
    """The location of a recording."""

    path: str
    member: str = ""  # the name within the archive at `path`; empty for a plain file

    def __str__(self) -> str:
        return f"{self.path}/{self.member}" if self.member else self.path

    def get_stat(self) -> os.stat_result:
        """Return `os.stat(path)`. Raises AudioError unless `path` is a regular file."""
        try:
            stat_result = os.stat(self.path)
        except (OSError, ValueError) as error:
            raise AudioError(_describe_os_error(error)) from error
        if not stat.S_ISREG(stat_result.st_mode):
            raise AudioError("not a file")
        return stat_result

    @contextmanager
    def open(self, scratch_directory: Path | None = None) -> Iterator[IO[bytes]]:
        """Yield a seekable binary file. Raises AudioError if it cannot be opened.

        An archive member is extracted first, because each seek would restart its decompression.
        """
        stat_result = self.get_stat()  # opening a named pipe would block
        if self.member and self.path.lower().endswith(".parquet"):
            from embedstore.audio import parquet_audio

            signature = (stat_result.st_ino, stat_result.st_size, stat_result.st_ctime_ns)
            yield io.BytesIO(parquet_audio.read_member(self.path, self.member, signature))
            return
        with ExitStack() as stack:
            try:
                file = stack.enter_context(open(self.path, "rb"))
            except OSError as error:
                raise AudioError(_describe_os_error(error)) from error
            if not self.member:
                yield file
                return
            member_file = stack.enter_context(create_spooled_file(scratch_directory))
            try:
                self._extract_member(file, member_file)
            except (*ARCHIVE_ERRORS, KeyError) as error:
                raise AudioError(f"the archive is corrupt or truncated ({error})") from error
            member_file.seek(0)
            yield member_file

    def _extract_member(self, archive_file: IO[bytes], destination: IO[bytes]) -> None:
        if self.path.lower().endswith(".zip"):
            with zipfile.ZipFile(archive_file) as archive, archive.open(self.member) as source:
                _copy_member(source, archive.getinfo(self.member).file_size, destination)
            return
        with tarfile.open(fileobj=archive_file, mode="r|*") as tar_archive:
            for entry in tar_archive:
                if entry.name == self.member:
                    _copy_member(tar_archive.extractfile(entry), entry.size, destination)
                    return
        raise KeyError(self.member)


def list_unique_recordings(segments: "pd.DataFrame") -> list[Recording]:
    """Return the distinct recordings in the `path` and `member` columns of `segments`, in order."""
    locations = segments[["path", "member"]].drop_duplicates()
    return list(map(Recording, locations["path"].tolist(), locations["member"].tolist()))


def probe_rate_and_channels(recording: Recording, track: int | None) -> tuple[int, int]:
    """Return the sample rate and channel count of `track`, or zeros if `recording` is unreadable.

    The error is reported later, when the recording's fingerprint is computed.
    """
    from embedstore.audio.decoding import read_rate_and_channels

    try:
        with recording.open() as file:
            return read_rate_and_channels(file, track)
    except AudioError:
        return 0, 0


def _copy_member(source: IO[bytes] | None, byte_count: int, destination: IO[bytes]) -> None:
    if source is None or byte_count > _MAX_MEMBER_BYTES:
        raise AudioError("not a file of at most 16 GiB; unpack the archive")
    shutil.copyfileobj(source, destination, 1 << 20)


def _describe_os_error(error: Exception) -> str:
    if isinstance(error, FileNotFoundError):
        return "no such file"
    return str(getattr(error, "strerror", None) or error).lower()
