"""Name this process in file names, so that another can tell whether a file's writer has died."""

import functools
import hashlib
import os
import re
import socket
from contextlib import suppress
from pathlib import Path

_PROCESS_TAG = re.compile(r"-([0-9a-f]{12})p(\d{1,9})-")


def get_process_tag() -> str:
    """Return `MACHINEpPID`, to put between hyphens in a file name."""
    return f"{_compute_machine_id()}p{os.getpid()}"


def parse_local_process_id(filename: str) -> int | None:
    """Return the process id in `filename`, or None unless it is that of a process here."""
    match = _PROCESS_TAG.search(filename)
    return int(match[2]) if match and match[1] == _compute_machine_id() else None


def has_writer_exited(filename: str) -> bool:
    """Return whether `filename` has the tag of a local process that no longer exists."""
    if process_id := parse_local_process_id(filename):
        try:
            with suppress(PermissionError):  # it is another user's
                os.kill(process_id, 0)  # signal 0 only checks for the process
        except ProcessLookupError:
            return True
    return False


@functools.cache
def _compute_machine_id() -> str:
    """Identify the scope of process ids. Containers and cloned machines can share a host name."""
    names = [socket.gethostname()]
    with suppress(OSError):  # only Linux has these
        names.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        names.append(os.readlink("/proc/self/ns/pid"))
    return hashlib.sha256("|".join(names).encode()).hexdigest()[:12]
