"""The listening socket, and the uvicorn server that runs the application."""

import asyncio
import socket
import time
from functools import partial

import uvicorn
from fastapi import FastAPI

from embedstore.errors import UsageError
from embedstore.option_names import format_option
from embedstore.service.connections import ConnectionMonitor, MonitoredProtocol
from embedstore.service.engine import ServiceEngine

_MAX_WEBSOCKET_MESSAGE_BYTES = 16 << 20
_BACKLOG = 2048
# asyncio accepts this many before the limit on connections is applied, and each takes a descriptor.
_ACCEPT_BATCH_SIZE = 16
_SHUTDOWN_POLL_SECONDS = 0.05


def open_listening_socket(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, OverflowError) as error:
        raise UsageError(
            f"Cannot listen on {host}, port {port}: {error}. "
            f"Check {format_option('host')} and {format_option('port')}."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def create_server(app: FastAPI) -> uvicorn.Server:
    """Create a server for `app` that completes the accepted requests when it shuts down."""
    monitor = ConnectionMonitor(app.state.engine)
    # Neither requests nor WebSocket connections are logged, because a URL can contain a label.
    config = uvicorn.Config(
        app,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        lifespan="off",
        http=partial(MonitoredProtocol, monitor),  # type: ignore[arg-type]
        backlog=_ACCEPT_BATCH_SIZE,
        ws_max_size=_MAX_WEBSOCKET_MESSAGE_BYTES,
        ws_per_message_deflate=False,
        ws_ping_timeout=None,
    )
    return _GracefulServer(config, app.state.engine, monitor)


class _GracefulServer(uvicorn.Server):
    """A server whose shutdown waits for requests in flight, but not for slow clients."""

    def __init__(
        self, config: uvicorn.Config, engine: ServiceEngine, monitor: ConnectionMonitor
    ) -> None:
        super().__init__(config)
        self._engine = engine
        self._monitor = monitor

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():  # asyncio has set the backlog to its batch size
            listener.listen(_BACKLOG)

    async def on_tick(self, counter: int) -> bool:
        self._monitor.abort_stalled_connections(self.server_state.connections)
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        abort_task = asyncio.create_task(self._close_slow_connections())
        await super().shutdown(sockets)
        abort_task.cancel()

    async def _close_slow_connections(self) -> None:
        """Abort all connections once no request has been in flight for the grace period."""
        last_busy_time = time.monotonic()
        while time.monotonic() - last_busy_time < self._engine.limits.shutdown_grace_seconds:
            await asyncio.sleep(_SHUTDOWN_POLL_SECONDS)
            if self._engine.in_flight_request_count:
                last_busy_time = time.monotonic()
        for connection in list(self.server_state.connections):
            connection.transport.abort()
