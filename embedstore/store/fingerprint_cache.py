"""Cache the digests and lengths of files, so that an unchanged file is not read again."""

import hashlib
import os
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable
from concurrent import futures
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from embedstore import workers
from embedstore.audio.fingerprints import (
    Fingerprint,
    get_stat_signature,
    is_signature_stable,
    try_fingerprint,
)
from embedstore.audio.recordings import Recording
from embedstore.errors import AudioError
from embedstore.progress import track_progress
from embedstore.store import storage

type FingerprintFunction = Callable[[Recording], Fingerprint]

# The file's columns: the fields of a Recording, then those of a Fingerprint.
_COLUMNS = ("path", "member", "stamp", "digest", "samples", "remark")
_MIN_FILES_FOR_WORKERS = 32  # threads hash a few large files just as fast
_SIZE_SAMPLE_COUNT = 16
_CPU_SECONDS_PER_FILE = 0.0005
_CPU_SECONDS_PER_BYTE = 2e-9
_TASK_CPU_SECONDS = 0.1


def make_cache_key(location: str, track: int | None) -> str:
    """Return the cache key of the source at `location`. Each audio track has a separate key."""
    return f"{location} track {track}" if track else location


class HashingJob:
    """The hashing of `file_count` files, which another thread may follow."""

    def __init__(self, file_count: int) -> None:
        self.results = deque[tuple[Recording, Fingerprint | AudioError]]()  # for it to remove
        self._file_count = file_count
        self._hashed_count = 0
        self._start_time = time.monotonic()
        self._is_cancelled = False
        self._future: futures.Future[None] = futures.Future()

    def add_result(self, recording: Recording, result: Fingerprint | AudioError) -> None:
        if self._is_cancelled:
            raise futures.CancelledError
        self.results.append((recording, result))
        self._hashed_count += 1

    def estimate_remaining_seconds(self) -> float:
        if self._future.done():
            return 0
        seconds_per_file = (time.monotonic() - self._start_time) / (self._hashed_count or 1)
        return seconds_per_file * (self._file_count - self._hashed_count)

    def wait(self, timeout: float) -> None:
        futures.wait([self._future], max(timeout, 0))

    def run_beside(self, hash_files: Callable[[], None], other_work: "HashingObserver") -> None:
        """Call `hash_files` in a new thread, and `other_work` in this one."""
        with futures.ThreadPoolExecutor(1, "hasher") as pool:
            self._future = pool.submit(hash_files)
            try:
                other_work(self)
                self._future.result()
            finally:
                self._is_cancelled = True


type HashingObserver = Callable[[HashingJob], None]


class FingerprintCache:
    """The fingerprints under one cache key, in a file that may be deleted at any time.

    With `store=None` the cache starts empty, and reads and writes no file. `while_hashing` is
    called if there are so many files to hash that processes do it, and runs while they do.
    """

    def __init__(
        self,
        store: Path | None = None,
        cache_key: str = "",
        while_hashing: HashingObserver | None = None,
    ) -> None:
        self._while_hashing = while_hashing
        filename = f"{hashlib.sha256(cache_key.encode()).hexdigest()[:16]}.parquet"
        self._path = store / "cache" / filename if store else None
        self._saved_entries = _read_entries(self._path) if self._path else {}
        # Only the entries that this instance looks up are saved again, so unused ones expire.
        self._current_entries: dict[Recording, Fingerprint] = {}

    def get_or_compute(
        self, recordings: Iterable[Recording], compute_fingerprint: FingerprintFunction
    ) -> dict[Recording, Fingerprint | AudioError]:
        """Return each recording's fingerprint, or the error that reading it raised."""
        results: dict[Recording, Fingerprint | AudioError] = {}
        cache_misses = []
        for recording in recordings:
            self._current_entries.pop(recording, None)
            cached = self._saved_entries.get(recording)
            if cached and _is_unchanged(recording, cached):
                results[recording] = self._current_entries[recording] = cached
            else:
                cache_misses.append(recording)
        worker_count, files_per_task = _plan_workers(cache_misses)
        job = HashingJob(len(cache_misses))

        def hash_files() -> None:
            compute_entry = partial(try_fingerprint, compute_fingerprint)
            entries = workers.map_items(compute_entry, cache_misses, worker_count, files_per_task)
            with track_progress("Hashing", len(cache_misses), "files") as advance, closing(entries):
                for recording, (result, start_time_ns) in zip(cache_misses, entries, strict=True):
                    results[recording] = result
                    if isinstance(result, Fingerprint) and is_signature_stable(
                        result.stat_signature, start_time_ns
                    ):
                        self._current_entries[recording] = result
                    job.add_result(recording, result)
                    advance(1)

        if worker_count and self._while_hashing:
            job.run_beside(hash_files, self._while_hashing)
        else:
            hash_files()
        absent_files = {
            recording: result
            for recording, result in results.items()
            if isinstance(result, AudioError) and not os.path.isfile(recording.path)
        }
        return absent_files | results  # they are reported first

    def evict_recordings(self, recordings: Iterable[Recording]) -> None:
        for recording in recordings:
            self._current_entries.pop(recording, None)

    def save_entries(self) -> None:
        if self._path is None or self._current_entries == self._saved_entries:
            return
        rows = [(*recording, *entry) for recording, entry in self._current_entries.items()]
        columns = {name: [row[index] for row in rows] for index, name in enumerate(_COLUMNS)}
        storage.write_atomically(
            self._path, partial(pq.write_table, pa.table(columns), write_page_checksum=True)
        )


def _is_unchanged(recording: Recording, fingerprint: Fingerprint) -> bool:
    try:
        return get_stat_signature(recording) == fingerprint.stat_signature
    except AudioError:
        return False


def _plan_workers(recordings: list[Recording]) -> tuple[int, int]:
    """Return the number of processes that hash `recordings`, and the files in each task."""
    if len(recordings) < _MIN_FILES_FOR_WORKERS:
        return 0, 1
    sampled_recordings = recordings[:: len(recordings) // _SIZE_SAMPLE_COUNT]
    # The rows of a Parquet file, or the members of an archive, share its size.
    recording_counts = Counter(recording.path for recording in recordings)
    byte_count = 0
    for recording in sampled_recordings:
        with suppress(AudioError):
            byte_count += recording.get_stat().st_size // recording_counts[recording.path]
    mean_bytes = byte_count / len(sampled_recordings)
    file_seconds = _CPU_SECONDS_PER_FILE + _CPU_SECONDS_PER_BYTE * mean_bytes
    worker_count = workers.count_workers(file_seconds * len(recordings))
    return worker_count, max(int(_TASK_CPU_SECONDS / file_seconds), 1)


def _read_entries(path: Path) -> dict[Recording, Fingerprint]:
    """Return no entries if the file is missing, corrupt or has outdated columns."""
    try:
        table = pq.ParquetFile(path, page_checksum_verification=True).read().select(_COLUMNS)
        rows = zip(*table.to_pydict().values(), strict=True)
        return {Recording(*row[:2]): Fingerprint(*row[2:]) for row in rows}
    except (OSError, ValueError, KeyError, pa.ArrowException):
        return {}
