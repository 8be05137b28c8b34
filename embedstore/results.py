"""The result types that several packages share."""

from typing import TypedDict


class SkippedEntry(TypedDict):
    """A recording, segment or table row that could not be used."""

    path: str
    """The recording's path, `-` for standard input, or the table and its row."""
    reason: str
    """Why it was skipped, with the times of any affected segments."""
