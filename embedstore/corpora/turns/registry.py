"""The table of turn file formats, and `read_turns`, which runs a parser and validates its turns."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from embedstore.corpora.listing import MAX_TIME_SECONDS
from embedstore.corpora.turns import (
    audacity,
    chat,
    elan,
    rttm,
    subtitles,
    table,
    textgrid,
    whisper,
    whisper_cpp,
)
from embedstore.corpora.turns.turn import SpeakerTurn
from embedstore.errors import SourceError
from embedstore.text import normalize_text

# Parsers index into their input without checks, so a malformed file can raise any of these.
_PARSE_ERRORS = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    SyntaxError,
    OverflowError,
    RecursionError,
)
_MAX_REASON_LENGTH = 200
_NUMBERED_SPEAKER_PATTERN = re.compile(r"(?:[Ss]peaker ?)?([\d?])")


@dataclass(frozen=True)
class TurnFormat:
    description: str  # Completes "cannot be read as ...".
    suffixes: tuple[str, ...]
    parse_turns: Callable[[Path], Iterable[SpeakerTurn]]
    preference_rank: int  # Of several files for one recording, the lowest rank is used.
    is_supported_file: Callable[[Path], bool] | None = None  # If other files share the suffix.


class ParsedTurns(NamedTuple):
    turns: list[SpeakerTurn]
    untimed_count: int  # Turns that were dropped for having no times or no length.
    preference_rank: int  # That of the file's format.


TABLE_FORMAT = TurnFormat(
    "a table of turns", table.SUFFIXES, table.parse_turns, 6, table.is_supported_file
)
# In order of detection.
TURN_FORMATS = (
    TurnFormat("RTTM", (".rttm",), rttm.parse_turns, 0),
    TurnFormat("a TextGrid in Praat's text format", (".textgrid",), textgrid.parse_turns, 0),
    TurnFormat("an ELAN file", (".eaf",), elan.parse_turns, 1),
    TurnFormat("a CHAT transcript", (".cha",), chat.parse_turns, 1),
    TurnFormat("Audacity's labels", (".txt",), audacity.parse_turns, 1, audacity.is_supported_file),
    TurnFormat(
        "whisper.cpp's JSON", (".json",), whisper_cpp.parse_turns, 2, whisper_cpp.is_supported_file
    ),
    TurnFormat("Whisper's JSON", (".json",), whisper.parse_turns, 2, whisper.is_supported_file),
    TurnFormat("WebVTT", (".vtt",), subtitles.parse_turns, 3),
    TurnFormat("SRT subtitles", (".srt",), subtitles.parse_turns, 4),
    TurnFormat("WhisperX's labels", (".aud",), audacity.parse_turns, 5, audacity.is_supported_file),
    TurnFormat(
        "Whisper's output", (".txt",), subtitles.parse_turns, 7, subtitles.is_console_output
    ),
    TABLE_FORMAT,
)
TURN_SUFFIXES = tuple(dict.fromkeys(suffix for item in TURN_FORMATS for suffix in item.suffixes))


def detect_turn_format(path: Path) -> TurnFormat | None:
    suffix = path.suffix.lower()
    for turn_format in TURN_FORMATS:
        is_supported_file = turn_format.is_supported_file
        if suffix in turn_format.suffixes and (not is_supported_file or is_supported_file(path)):
            return turn_format
    return None


def read_turns(path: Path) -> ParsedTurns:
    """Return the turns of `path`, clipped to start at 0 or later. Raises SourceError.

    A file of no detected format is read as a table.
    """
    turn_format = detect_turn_format(path) or TABLE_FORMAT
    turns = []
    untimed_count = 0
    try:
        for turn in turn_format.parse_turns(path):
            if not all(abs(time) < MAX_TIME_SECONDS for time in (turn.start, turn.end)):  # Or NaN.
                raise ValueError(f"a turn runs from {turn.start} to {turn.end} s")
            if turn.end <= max(turn.start, 0):
                untimed_count += 1
            else:
                turns.append(_normalize_turn(turn))
    except _PARSE_ERRORS as error:
        reason = str(error)[:_MAX_REASON_LENGTH]
        raise SourceError(
            f"{path} cannot be read as {turn_format.description}: {reason}."
        ) from error
    return ParsedTurns(turns, untimed_count, turn_format.preference_rank)


def _normalize_turn(turn: SpeakerTurn) -> SpeakerTurn:
    speaker = normalize_text(turn.speaker).strip()
    alias = normalize_text(turn.alias).strip()
    # whisper.cpp writes `1`, `speaker 1` or `Speaker1` by format, and `?` if it cannot tell.
    if match := _NUMBERED_SPEAKER_PATTERN.fullmatch(speaker):
        speaker, alias = ("", alias) if match[1] == "?" else (speaker, alias or match[1])
    return turn._replace(
        speaker=speaker,
        alias=alias,
        annotation=normalize_text(turn.annotation).strip(),
        text=normalize_text(turn.text.replace("[SPEAKER_TURN]", "")).strip(),
        start=max(turn.start, 0),
    )
