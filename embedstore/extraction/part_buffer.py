"""Buffer encoded batches, write them as parts, and then commit their catalog rows."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from embedstore import workers
from embedstore.embedding.encoding import EncodeResult
from embedstore.embedding.model import EmbeddingModel
from embedstore.extraction.writer_thread import run_writer_thread
from embedstore.store.feature_sets import FeatureSetWriter

FLUSH_INTERVAL_SECONDS = 30.0  # bounds the work that is lost if the process is killed
MAX_BUFFERED_BYTES = 96 << 20
_MAX_QUEUED_BATCHES = 4
# A GPU fills the buffer several times a second, which is faster than one part can be synced.
_MAX_PART_WORKERS = 4
_MIN_COMMIT_INTERVAL_SECONDS = 2.0  # for full buffers; a commit has a fixed cost

# Receives the sample count of each key whose vectors have just been written.
CommitCallback = Callable[[dict[str, int]], None]


@dataclass(frozen=True)
class PipelineSink:
    """Where and how a pipeline run writes its parts."""

    store_path: Path
    format: str
    on_commit: CommitCallback | None = None
    should_merge_parts: bool = True


@contextmanager
def reserve_part_workers(loading_worker_count: int) -> Iterator[list[workers.Worker]]:
    """Yield the processes that write parts beside that many that load audio.

    Each has the task of importing its libraries, which it does while the model loads.
    """
    with ExitStack() as stack:
        worker_count = min(loading_worker_count, _MAX_PART_WORKERS)
        part_workers = [stack.enter_context(workers.reserve_worker()) for _ in range(worker_count)]
        for worker in part_workers:
            worker.submit_task(workers.import_modules, [FeatureSetWriter.__module__, "zarr"])
        yield part_workers


class PartBuffer:
    """The WriteBuffer for batches of encoded chunks. It adds their errors to `errors_by_key`.

    Its parts are written by `part_workers`, or without any by the writer thread itself.
    """

    def __init__(
        self,
        writers: Mapping[EmbeddingModel, FeatureSetWriter],
        sink: PipelineSink,
        errors_by_key: dict[str, str],
        part_workers: Sequence[workers.Worker],
    ) -> None:
        self.encoded_count = 0  # of the committed segments
        self.sample_count = 0  # of the encoded chunks
        self._writers = writers
        self._sink = sink
        self._errors_by_key = errors_by_key
        self._part_workers = part_workers
        # The sample counts of complete segments, by key, at each step on their way to the catalog.
        self._buffered_counts: dict[str, int] = {}
        self._pending_writes = deque[tuple[workers.Worker, dict[str, int]]]()
        self._written_counts: dict[str, int] = {}
        self._last_commit_time = time.monotonic()

    @contextmanager
    def run_writer(self) -> Iterator[Callable[[list[EncodeResult]], None]]:
        """Yield a function that queues a batch. All batches are on disk when the context exits."""
        with run_writer_thread(self, _MAX_QUEUED_BATCHES) as write_batch:
            yield write_batch

    def add_item(self, item: list[EncodeResult]) -> None:
        for chunk, encoded_chunks, errors in item:
            if errors:
                self._errors_by_key[chunk.segment_key] = errors[0]
            for model, encoded_chunk in encoded_chunks.items():
                self._writers[model].add_chunk(encoded_chunk)
            if chunk.is_repeated:
                continue
            if chunk.requests:
                self.sample_count += len(chunk.waveform)
            is_last_chunk = chunk.chunk_index == chunk.chunk_count - 1
            if is_last_chunk and chunk.segment_key not in self._errors_by_key:
                self._buffered_counts[chunk.segment_key] = chunk.segment_sample_count
        if sum(writer.buffered_bytes for writer in self._writers.values()) > MAX_BUFFERED_BYTES:
            self._start_write()
        self._finish_writes(len(self._part_workers))
        if time.monotonic() - self._last_commit_time > _MIN_COMMIT_INTERVAL_SECONDS:
            self._commit_rows()

    def is_flush_due(self, seconds_since_flush: float) -> bool:
        return seconds_since_flush > FLUSH_INTERVAL_SECONDS

    def flush(self) -> None:
        self._start_write()
        self._finish_writes(0)
        self._commit_rows()

    def _start_write(self) -> None:
        buffers = [writer.detach_buffer() for writer in self._writers.values()]
        sample_counts, self._buffered_counts = self._buffered_counts, {}
        if not self._part_workers:
            for buffer in buffers:
                buffer.flush()
            self._written_counts |= sample_counts
            return
        self._finish_writes(len(self._part_workers) - 1)
        # Prefer the same few workers, whose shared memory is already allocated.
        busy_workers = [worker for worker, _ in self._pending_writes]
        worker = next(worker for worker in self._part_workers if worker not in busy_workers)
        worker.submit_task(partial(workers.map_task, FeatureSetWriter.flush), buffers)
        self._pending_writes.append((worker, sample_counts))

    def _finish_writes(self, max_pending_count: int) -> None:
        """Collect the writes in order, because the chunks of a segment can span several."""
        writes = self._pending_writes
        while writes and writes[0][0].finish_tasks(should_wait=len(writes) > max_pending_count):
            _, sample_counts = writes.popleft()
            self._written_counts |= sample_counts

    def _commit_rows(self) -> None:
        """Write the rows after their parts, so that no reader sees a row without its vectors."""
        if self._written_counts and self._sink.on_commit:
            self._sink.on_commit(self._written_counts)
        self.encoded_count += len(self._written_counts)
        self._written_counts = {}
        self._last_commit_time = time.monotonic()
        if self._sink.should_merge_parts:
            for writer in self._writers.values():
                writer.merge_small_parts()
