"""A file's content digest and length, and the stat signature that invalidates them."""

import hashlib
import time
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from embedstore.audio.recordings import Recording
from embedstore.errors import AudioError

if TYPE_CHECKING:
    from embedstore.audio.decoding import AudioInfo

# Two writes within one tick of the filesystem's clock leave equal timestamps. FAT's tick is 2 s.
_TIMESTAMP_RESOLUTION_NS = 2_000_000_000
_READ_BLOCK_BYTES = 1 << 20


class Fingerprint(NamedTuple):
    """The identity of a file's content."""

    stat_signature: str  # from `get_stat_signature`, before the file was read
    digest: str  # SHA-256 in hexadecimal, followed by the suffix from `make_digest_suffix`
    sample_count: int  # the length at 16 kHz; 0 if the file is not audio
    gap_warning: str = ""  # a warning about missing audio


def get_stat_signature(recording: Recording) -> str:
    """Return a string that changes whenever the file does. Unlike mtime, ctime cannot be reset."""
    stat = recording.get_stat()
    return f"{stat.st_size}:{stat.st_ino}:{stat.st_mtime_ns}:{stat.st_ctime_ns}"


def is_signature_stable(stat_signature: str, time_ns: int) -> bool:
    """Return whether any write after `time_ns` is certain to change `stat_signature`."""
    ctime_ns = int(stat_signature.rpartition(":")[2])
    return time_ns - ctime_ns > _TIMESTAMP_RESOLUTION_NS


def compute_fingerprint(
    recording: Recording,
    scratch_directory: Path | None,
    *,
    track: int | None = None,
    is_audio: bool = True,
) -> Fingerprint:
    """Hash `recording` and, if `is_audio`, measure `track`. Raises AudioError on failure."""
    stat_signature = get_stat_signature(recording)
    with recording.open(scratch_directory) as file:
        hasher = hashlib.sha256()
        try:
            while block := file.read(_READ_BLOCK_BYTES):
                hasher.update(block)
        except OSError as error:
            raise AudioError(f"cannot be read ({error.strerror})") from error
        if not is_audio:
            return Fingerprint(stat_signature, hasher.hexdigest(), 0)
        from embedstore.audio import decoding

        audio_info = decoding.probe_audio(file, track)
    digest = hasher.hexdigest() + audio_info.digest_suffix
    return Fingerprint(stat_signature, digest, audio_info.sample_count, audio_info.gap_warning)


def try_fingerprint(
    compute: Callable[[Recording], Fingerprint], recording: Recording
) -> tuple[Fingerprint | AudioError, int]:
    """Return the result or the error of `compute`, and the time in nanoseconds when it started."""
    start_time_ns = time.time_ns()
    try:
        return compute(recording), start_time_ns
    except AudioError as error:
        return AudioError(str(error)), start_time_ns  # a copy, which keeps no stack frames alive


def compute_weights_fingerprint(file: Recording) -> Fingerprint:
    """Hash a checkpoint's `file`, cached in the process because a new store's cache is empty."""
    stat_signature = get_stat_signature(file)
    if is_signature_stable(stat_signature, time.time_ns()):
        return _compute_cached_fingerprint(file, stat_signature)
    return compute_fingerprint(file, None, is_audio=False)


@lru_cache(64)
def _compute_cached_fingerprint(file: Recording, stat_signature: str) -> Fingerprint:
    """`stat_signature` is only part of the cache key."""
    return compute_fingerprint(file, None, is_audio=False)


def probe_recording(recording: Recording, track: int | None) -> "AudioInfo | AudioError":
    """Measure `track` of `recording` without hashing it. An error is returned, not raised."""
    from embedstore.audio import decoding

    try:
        with recording.open() as file:
            return decoding.probe_audio(file, track)
    except AudioError as error:
        return AudioError(str(error))  # without the traceback, which would keep its frames alive
