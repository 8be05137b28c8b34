"""Leases, which keep `forget` and the commands that write a store from running at once.

A running command holds a speaker's data in memory, and would write it back after `forget`. Each
side creates its lease before it looks for the other's, so at least one of them sees the other.
"""

import functools
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from inspect import signature
from pathlib import Path

from embedstore import processes
from embedstore.errors import StoreError
from embedstore.message_log import logger
from embedstore.paths import STORE_MARKER_FILENAME, resolve_local_path
from embedstore.store import storage

_LEASE_PREFIX = ".lease-"
_FORGET_COMMAND = "forget"
_POLL_SECONDS = 0.5


@contextmanager
def hold_writer_lease(store: Path, command: str) -> Iterator[None]:
    """Wait for any `forget` to finish, and exclude it. Read speakers' data only in the context."""
    has_waited = False
    while True:
        with _hold_lease(store, command) as other_leases:
            if all(_parse_command(path) != _FORGET_COMMAND for path in other_leases):
                yield
                return
        if not has_waited:
            logger.info("Waiting for forget to finish.")
            has_waited = True
        time.sleep(_POLL_SECONDS)


def with_writer_lease[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a public `function` so that it holds a writer's lease on its argument `store`."""

    @functools.wraps(function)
    def wrapper(*arguments: P.args, **options: P.kwargs) -> R:
        store = signature(function).bind(*arguments, **options).arguments["store"]
        with hold_writer_lease(resolve_local_path(store), function.__name__):
            return function(*arguments, **options)

    return wrapper


@contextmanager
def hold_forget_lease(store: Path) -> Iterator[None]:
    """Make new writers wait. Raises StoreError if a command is writing `store`."""
    with _hold_lease(store, _FORGET_COMMAND) as other_leases:
        if other_leases:
            commands = ", ".join(sorted(set(map(_describe_lease, other_leases))))
            raise StoreError(
                "Nothing was deleted, because a running command could write the speaker's data "
                f"back: {commands}. Stop it or let it finish, and then repeat forget."
            )
        yield


@contextmanager
def _hold_lease(store: Path, command: str) -> Iterator[list[Path]]:
    """Hold a lease, if `store` exists and is writable, and yield the other active leases."""
    if not (store / STORE_MARKER_FILENAME).exists():
        yield []
        return
    name = f"{_LEASE_PREFIX}{command}-{processes.get_process_tag()}-{storage.generate_token()}"
    with ExitStack() as stack:
        try:
            now = stack.enter_context(storage.hold_heartbeat_file(store / name))
        except OSError:  # a sweep can read a read-only store, and `compact` can free a full disk
            now = time.time()
        paths = storage.list_live_heartbeat_files(store, _LEASE_PREFIX, now)
        yield [path for path in paths if path.name != name]


def _parse_command(path: Path) -> str:
    return path.name.removeprefix(_LEASE_PREFIX).partition("-")[0]


def _describe_lease(path: Path) -> str:
    if process_id := processes.parse_local_process_id(path.name):
        return f"{_parse_command(path)} (process {process_id})"
    return (
        f"{_parse_command(path)} (on another machine; if it was killed, wait "
        f"{storage.HEARTBEAT_TIMEOUT_SECONDS} s)"
    )
