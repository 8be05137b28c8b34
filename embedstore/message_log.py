"""Messages that accompany a result, and formatting of the values that they quote."""

import logging
from collections.abc import Iterable, Sequence
from itertools import islice

logger = logging.getLogger("embedstore")

RESEARCH_DISCLAIMER = "These are a research model's outputs, not diagnoses."


class MessageLog(list[str]):
    """Logs each message, and collects it for the `notes` of the result."""

    def info(self, message: str) -> None:
        logger.info(message)
        self.append(message)

    def warn(self, message: str) -> None:
        logger.warning(message)
        self.append(message)


class SilentMessageLog(MessageLog):
    """Collects messages without logging them, for a preliminary or repeated pass."""

    def info(self, message: str) -> None:
        self.append(message)

    def warn(self, message: str) -> None:
        self.append(message)


class DistinctMessageLog(MessageLog):
    """Passes each message to `parent` only once, for a step that is repeated on similar inputs."""

    def __init__(self, parent: MessageLog) -> None:
        super().__init__()
        self._parent = parent

    def info(self, message: str) -> None:
        if message not in self._parent:
            self._parent.info(message)

    def warn(self, message: str) -> None:
        if message not in self._parent:
            self._parent.warn(message)


def format_values(values: Iterable[object], max_count: int = 5) -> str:
    """Quote the first `max_count` of `values` and count the rest: `'a', 'b' and 3 more`."""
    iterator = iter(values)
    quoted_values = ", ".join(repr(str(value)) for value in islice(iterator, max_count))
    omitted_count = sum(1 for _ in iterator)
    return f"{quoted_values} and {omitted_count} more" if omitted_count else quoted_values


def join_with_and(items: Sequence[str]) -> str:
    """Join as `a, b and c`."""
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def format_count(count: int, noun: str) -> str:
    """Format `count` with the singular or plural of `noun`: `1 file`, `1,200 files`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_duration(seconds: float) -> str:
    """Format `seconds` in seconds, minutes or hours: `12.0 s`, `3.5 min`, `2.1 h`."""
    if seconds < 120:
        return f"{seconds:.1f} s"
    if seconds < 7200:
        return f"{seconds / 60:.1f} min"
    return f"{seconds / 3600:.1f} h"


def format_bytes(byte_count: float) -> str:
    """Format `byte_count` with three significant digits and a decimal unit: `1.25 GB`."""
    size = byte_count
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"
