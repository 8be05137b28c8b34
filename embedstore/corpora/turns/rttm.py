"""NIST's RTTM, as diarization tools write it."""

import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from embedstore import tables
from embedstore.corpora.turns.turn import SpeakerTurn

_NUMBER = r"[-+]?(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:e[-+]?\d+)?"
# File and speaker names may contain spaces, so the fields are located by the two times.
_RECORD_PATTERN = re.compile(
    rf"SPEAKER (?P<file>.+?) (?P<channel>\S+) (?P<start>{_NUMBER}) (?P<duration>{_NUMBER}) "
    rf"(?!{_NUMBER} )\S+ \S+ (?P<tail>.+)",
    re.IGNORECASE,
)
_TRAILING_FIELD_PATTERN = re.compile(rf"<?NA>?|{_NUMBER}", re.IGNORECASE)
_TRAILING_FIELD_COUNT = 2  # The confidence and the lookahead time, both optional.
_GENERIC_NAME_PATTERN = re.compile(r"speaker|spkr?|talker|sprecher", re.IGNORECASE)
_SPEAKER_NUMBER_RANGE = range(2, 13)  # Too large for a probability, too small for a percentage.
_MAX_LINE_LENGTH = 2000  # Bounds the pattern's backtracking.


def parse_turns(path: Path) -> Iterator[SpeakerTurn]:
    matches = []
    for line_number, line in tables.read_lines(path):
        fields = line.split()
        if fields[0].upper() != "SPEAKER":
            continue  # A comment, or a record of a word or a noise.
        match = len(line) <= _MAX_LINE_LENGTH and _RECORD_PATTERN.fullmatch(" ".join(fields))
        if not match:
            raise ValueError(
                f"line {line_number} is not `SPEAKER file channel start duration <NA> <NA> name`"
            )
        matches.append(match)
    tails = [match["tail"].split() for match in matches]
    has_numbered_names = _has_numbered_names(tails)
    for match, tail in zip(matches, tails, strict=True):
        start = float(match["start"].replace(",", "."))
        duration = float(match["duration"].replace(",", "."))
        speaker = _parse_speaker(tail, has_numbered_names)
        yield SpeakerTurn(speaker, start, start + duration, match["file"], match["channel"].upper())


def _has_numbered_names(tails: list[list[str]]) -> bool:
    """Return whether a whole number after a name is part of it, as in `Patient 2 <NA>`.

    Otherwise it is a confidence, as in `PAR 1 <NA>` or `PAR 95 <NA>`.
    """
    numbers = []
    for words in tails:
        for name, word in pairwise(words):
            if word.isdecimal() and not _TRAILING_FIELD_PATTERN.fullmatch(name):
                if _GENERIC_NAME_PATTERN.fullmatch(name):
                    return True
                numbers.append(int(word))
    return max(numbers, default=0) in _SPEAKER_NUMBER_RANGE


def _parse_speaker(words: list[str], has_numbered_names: bool) -> str:
    """Return the name at the start of `words`, without the confidence and lookahead fields."""
    word_count = len(words)
    while word_count > 1 and _TRAILING_FIELD_PATTERN.fullmatch(words[word_count - 1]):
        word_count -= 1
    if word_count < len(words) and words[word_count].isdecimal():
        has_extra_field = len(words) - word_count > _TRAILING_FIELD_COUNT
        if has_numbered_names or has_extra_field:
            word_count += 1
    return " ".join(words[:word_count]).replace("<NA>", "")
