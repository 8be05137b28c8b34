"""Temporary files that stay in memory while they are small."""

from collections.abc import Buffer
from pathlib import Path
from tempfile import SpooledTemporaryFile, gettempdir

from embedstore.errors import add_path_to_disk_errors


class _SpooledFile(SpooledTemporaryFile[bytes]):
    """Names its directory when the disk is full."""

    def __init__(self, directory: Path | None, max_memory_bytes: int) -> None:
        super().__init__(max_memory_bytes, dir=str(directory) if directory else None)
        self._directory = directory

    def write(self, data: Buffer) -> int:
        try:
            return super().write(data)
        except OSError:
            with add_path_to_disk_errors(self._directory or gettempdir()):
                raise


def create_spooled_file(
    scratch_directory: Path | None, max_memory_bytes: int = 16 << 20
) -> SpooledTemporaryFile[bytes]:
    """Return a buffer that becomes an unnamed file in `scratch_directory` past `max_memory_bytes`.

    Without `scratch_directory`, the system's temporary directory is used.
    """
    return _SpooledFile(scratch_directory, max_memory_bytes)
