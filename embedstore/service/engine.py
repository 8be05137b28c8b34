"""The state that all requests share: encoders, admission control and the batch queue."""

import asyncio
import math
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import numpy as np
from starlette.exceptions import HTTPException

from embedstore.embedding.batcher import DynamicBatcher
from embedstore.embedding.encoding import AudioChunk, EncodeRequest, EncodeResult
from embedstore.encoders.runtime.device import ComputeDevice
from embedstore.extraction.feature_set_target import FeatureSetTarget
from embedstore.search.voiceprint import select_voiceprint_layers
from embedstore.service.metrics import ServiceMetrics
from embedstore.service.run_repository import RunRepository
from embedstore.service.snapshot import SnapshotProvider
from embedstore.store.feature_sets import FeatureSetSpec
from embedstore.store.reader import Store

type SlotKind = Literal["uploads", "streams", "playbacks"]


@dataclass(frozen=True)
class ServiceLimits:
    max_upload_bytes: int
    max_audio_seconds: float  # of one decoded upload
    max_queued_audio_seconds: float
    max_window_count: int = 2000  # of one upload
    max_response_values: int = 5_000_000
    max_embedding_bytes: int = 512 << 20  # of one upload's vectors and frames
    max_concurrent_uploads: int = 64  # being received or decoded
    max_concurrent_streams: int = 32
    max_concurrent_playbacks: int = 4  # recordings being decoded for /audio
    max_connections: int = 1024  # or half of the process's limit on open files, if that is less
    header_timeout_seconds: float = 10.0  # from connecting, or the last response, to a request
    response_timeout_seconds: float = 60.0  # for a client that reads nothing
    stream_idle_timeout_seconds: float = 30.0  # without audio, once every window is answered
    # An upload may stall for the timeout, or fall that far behind the minimum average rate.
    upload_timeout_seconds: float = 60.0
    min_upload_bytes_per_second: int = 2000
    shutdown_grace_seconds: float = 5.0  # for clients that are still sending or reading

    def get_slot_limit(self, kind: SlotKind) -> int:
        return {
            "uploads": self.max_concurrent_uploads,
            "streams": self.max_concurrent_streams,
            "playbacks": self.max_concurrent_playbacks,
        }[kind]


class ServiceEngine:
    """Admits requests within `limits`, and submits their audio to the caller's `batcher`.

    `spec` is the served feature set, and `voiceprint_spec` the one that searches use by default.
    `models` maps feature-set ids to loaded encoders; uploads are added to those whose `arrays` is
    not empty. The counters need no lock, because only the event loop changes them.
    """

    def __init__(
        self,
        *,
        store: Store,
        spec: FeatureSetSpec,
        voiceprint_spec: FeatureSetSpec,
        models: Mapping[str, FeatureSetTarget],
        device: ComputeDevice,
        batcher: DynamicBatcher,
        run_repository: RunRepository,
        limits: ServiceLimits,
        metrics: ServiceMetrics,
    ) -> None:
        self.spec = spec
        self._voiceprint_spec = voiceprint_spec
        self.models = models
        self.batcher = batcher
        self.run_repository = run_repository
        self.limits = limits
        self.metrics = metrics
        self.snapshot_provider = SnapshotProvider(store, spec.id, voiceprint_spec.id)
        self.in_flight_request_count = 0
        self.used_slot_counts: Counter[SlotKind] = Counter()
        self._device = device
        self._reserved_seconds = 0
        # One request queues at most this much, so that a long one does not block the others.
        self._max_pending_cost = device.max_batch_samples * (device.worker_count + 1)
        metrics.accepted_audio_seconds.set_function(lambda: self._reserved_seconds)

    @property
    def served_model(self) -> FeatureSetTarget:
        return self.models[self.spec.id]

    @contextmanager
    def track_in_flight_request(self) -> Iterator[None]:
        """Count a request from its last byte to its response. A shutdown waits for it."""
        self.in_flight_request_count += 1
        try:
            yield
        finally:
            self.in_flight_request_count -= 1

    @contextmanager
    def acquire_slot(self, kind: SlotKind) -> Iterator[None]:
        """Occupy a concurrency slot of `kind`, or raise status 429 if none is free."""
        if self.used_slot_counts[kind] >= self.limits.get_slot_limit(kind):
            raise _make_busy_error()
        self.used_slot_counts[kind] += 1
        try:
            yield
        finally:
            self.used_slot_counts[kind] -= 1

    def check_queue_capacity(self) -> None:
        """Raise status 429 if the queue is full."""
        if self._reserved_seconds >= self.limits.max_queued_audio_seconds:
            raise _make_busy_error()

    @contextmanager
    def reserve_queue_capacity(self, seconds: float) -> Iterator[None]:
        """Admit `seconds` of audio, or raise status 429. An admitted request is never rejected.

        A request counts as at least one second, and at most a quarter of the queue.
        """
        self.check_queue_capacity()
        max_seconds = math.ceil(self.limits.max_queued_audio_seconds / 4)
        reserved_seconds = min(max(math.ceil(seconds), 1), max_seconds)
        self._reserved_seconds += reserved_seconds
        try:
            yield
        finally:
            self._reserved_seconds -= reserved_seconds

    def build_encode_requests(self, layers: Iterable[int]) -> dict[str, EncodeRequest]:
        """Request the pooled `layers` of the served feature set, keyed by its id."""
        return {self.spec.id: EncodeRequest.from_arrays(self.served_model, ["pooled"], layers)}

    def build_search_requests(self, layer: int | None) -> dict[str, EncodeRequest]:
        """Request what a search by `layer` needs, or for None a search by voiceprint."""
        spec = self._voiceprint_spec if layer is None else self.spec
        layers = select_voiceprint_layers(spec, layer)
        return {spec.id: EncodeRequest.from_arrays(self.models[spec.id], ["pooled"], layers)}

    async def encode_chunks(self, chunks: Iterable[AudioChunk]) -> list[EncodeResult]:
        """Encode `chunks` in order. Cancellation drops those that are in no batch yet."""
        pending: deque[asyncio.Future[EncodeResult]] = deque()
        pending_cost = 0
        results: list[EncodeResult] = []

        async def collect_oldest_result() -> int:
            """Move the oldest pending result to `results`, and return its batch cost."""
            result = await pending[0]
            pending.popleft()
            # The samples are released, so that a long upload is never in memory at once.
            results.append(result._replace(chunk=result.chunk._replace(waveform=np.empty(0))))
            return result.chunk.compute_batch_cost(self._device)

        try:
            for chunk in chunks:
                pending.append(asyncio.wrap_future(self.batcher.submit_chunk(chunk)))
                pending_cost += chunk.compute_batch_cost(self._device)
                while pending_cost > self._max_pending_cost and len(pending) > 2:
                    pending_cost -= await collect_oldest_result()
            while pending:
                await collect_oldest_result()
        finally:
            for future in pending:
                future.cancel()
        return results


def _make_busy_error() -> HTTPException:
    return HTTPException(429, "The server is busy. Try again shortly.", {"Retry-After": "1"})
