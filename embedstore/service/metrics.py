"""Prometheus metrics. No metric label contains an id, a path or a value from the store."""

from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from embedstore.audio import SAMPLE_RATE


class ServiceMetrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        options: dict[str, Any] = {"namespace": "embedstore", "registry": self.registry}
        self._request_seconds = Histogram(
            "request_seconds", "Time to respond.", ["route", "status"], **options
        )
        self._queue_seconds = Histogram(
            "queue_seconds", "Time that a chunk waits for its batch.", **options
        )
        self._batch_seconds = Histogram("batch_seconds", "Time to encode a batch.", **options)
        self._encoded_audio_seconds = Counter("encoded_audio_seconds", "Audio encoded.", **options)
        self.reused_segments = Counter(
            "reused_segments", "Uploaded segments that were already in the store.", **options
        )
        self.accepted_audio_seconds = Gauge(
            "accepted_audio_seconds", "Audio that counts against the queue limit.", **options
        )

    def record_request(self, route: str, status: int, seconds: float) -> None:
        self._request_seconds.labels(route, status).observe(seconds)

    def record_batch(
        self, queue_seconds: list[float], sample_count: int, encode_seconds: float
    ) -> None:
        """Record one batch. `queue_seconds` has the waiting time of each of its chunks."""
        for seconds in queue_seconds:
            self._queue_seconds.observe(seconds)
        self._batch_seconds.observe(encode_seconds)
        self._encoded_audio_seconds.inc(sample_count / SAMPLE_RATE)
