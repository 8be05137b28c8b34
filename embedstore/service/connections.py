"""Limit the number of connections, and close those on which the client makes no progress.

uvicorn has no timeout for a request's headers or for writing, and it accepts connections until the
process has no descriptor left.
"""

import asyncio
import resource
import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from uvicorn.protocols.http.h11_impl import H11Protocol

from embedstore.service.engine import ServiceEngine

type _Connection = Any  # one of uvicorn's HTTP or WebSocket protocols, which share no base class


@dataclass
class _Progress:
    time: float  # of the last progress, from time.monotonic
    buffered_bytes: int = 0  # written, but not yet accepted by the client


class ConnectionMonitor:
    """Applies the connection limits of `engine`. Only the event loop calls it."""

    def __init__(self, engine: ServiceEngine) -> None:
        self._engine = engine
        self._progress: WeakKeyDictionary[_Connection, _Progress] = WeakKeyDictionary()

    def record_progress(self, connection: _Connection) -> None:
        self._progress[connection] = _Progress(time.monotonic())

    def abort_stalled_connections(self, connections: Collection[_Connection]) -> None:
        """Abort those that have exceeded a timeout. Call this several times a second."""
        now = time.monotonic()
        for connection in list(connections):
            progress = self._progress.setdefault(connection, _Progress(now))
            buffered_bytes = connection.transport.get_write_buffer_size()
            timeout = self._get_timeout(connection)
            if timeout is None or buffered_bytes < progress.buffered_bytes:
                progress.time = now
            elif now - progress.time > timeout:
                connection.transport.abort()
            progress.buffered_bytes = buffered_bytes

    def enforce_connection_limit(self, connections: Collection[_Connection]) -> None:
        """Above the limit, abort the one stalled longest: the newest, if all others are busy."""
        max_count = self._engine.limits.max_connections
        max_open_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if max_open_files != resource.RLIM_INFINITY:
            max_count = min(max_count, max_open_files // 2)
        if len(connections) <= max_count:
            return
        stall_times = {
            connection: progress.time
            for connection, progress in self._progress.items()
            if connection in connections
            and not connection.transport.is_closing()
            and self._get_timeout(connection) is not None
        }
        if stall_times:
            min(stall_times, key=stall_times.__getitem__).transport.abort()

    def _get_timeout(self, connection: _Connection) -> float | None:
        """Return None while the application has the connection, and applies its own timeouts."""
        if connection.transport.get_write_buffer_size():
            return self._engine.limits.response_timeout_seconds
        if isinstance(connection, H11Protocol) and (
            connection.cycle is None or connection.cycle.response_complete
        ):
            return self._engine.limits.header_timeout_seconds
        return None


class MonitoredProtocol(H11Protocol):
    """uvicorn's HTTP protocol, which reports new connections and responses to `monitor`."""

    def __init__(self, monitor: ConnectionMonitor, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._monitor = monitor

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._monitor.record_progress(self)
        self._monitor.enforce_connection_limit(self.connections)

    def on_response_complete(self) -> None:
        self._monitor.record_progress(self)
        super().on_response_complete()
