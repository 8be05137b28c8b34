"""Audacity's labels, also from WhisperX: a tab-separated start, end and text on each line."""

import re
from collections.abc import Iterator
from pathlib import Path

from embedstore import tables
from embedstore.corpora.turns.turn import SpeakerTurn

_TIME = r"-?\d+(?:[.,]\d+)?"
_LABEL_PATTERN = re.compile(rf"({_TIME})\t({_TIME})(?:\t(.*))?")
_FIRST_LINE_PATTERN = re.compile(rf"[^!-~]*{_TIME}\t{_TIME}\s".encode())  # Skips a BOM.


def is_supported_file(path: Path) -> bool:
    return bool(_FIRST_LINE_PATTERN.match(tables.read_file_prefix(path, 256) + b"\n"))


def parse_turns(path: Path) -> Iterator[SpeakerTurn]:
    for line_number, line in tables.read_lines(path):
        if line.startswith("\\"):
            continue  # The frequency range of the previous label.
        match = _LABEL_PATTERN.fullmatch(line)
        if not match:
            raise ValueError(f"line {line_number} is not a tab-separated start, end and text")
        start, end = (float(time.replace(",", ".")) for time in match.group(1, 2))
        text = match[3] or ""
        yield SpeakerTurn("", start, end, annotation=text, text=text)
