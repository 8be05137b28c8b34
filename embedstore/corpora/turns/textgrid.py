"""Praat's TextGrid, in the long or the short text format."""

import re
from collections.abc import Iterator
from pathlib import Path

from embedstore import tables
from embedstore.corpora.turns.turn import SpeakerTurn
from embedstore.errors import SourceError

# As in Praat, only quoted strings and free-standing numbers are tokens. The rest is comment.
_TOKEN_PATTERN = re.compile(
    r'"(?P<string>(?:[^"]++|"")*+)"|![^\r\n]*'
    r"|(?<![^\s=])(?P<number>[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)(?!\S)"
)
_BINARY_SIGNATURE = b"ooBinaryFile"

type _Tokens = Iterator[str | float]


def parse_turns(path: Path) -> Iterator[SpeakerTurn]:
    if tables.read_file_prefix(path, len(_BINARY_SIGNATURE)) == _BINARY_SIGNATURE:
        raise SourceError(
            f"{path} is in Praat's binary format. In Praat, choose Save as text file."
        )
    tokens = _iter_tokens(tables.read_text(path))
    if not _read_string(tokens).startswith("ooTextFile") or _read_string(tokens) != "TextGrid":
        raise ValueError("its header names another file type")
    _skip_time_range(tokens)
    tier_count = int(_read_number(tokens))
    for _ in range(tier_count):
        yield from _parse_tier(tokens)


def _parse_tier(tokens: _Tokens) -> Iterator[SpeakerTurn]:
    tier_class = _read_string(tokens)
    tier_name = _read_string(tokens)
    _skip_time_range(tokens)
    entry_count = int(_read_number(tokens))
    for _ in range(entry_count):
        start = _read_number(tokens)
        end = _read_number(tokens) if tier_class == "IntervalTier" else start
        text = _read_string(tokens)
        if text.strip():
            yield SpeakerTurn(tier_name, start, end, annotation=text, text=text)


def _iter_tokens(text: str) -> _Tokens:
    for match in _TOKEN_PATTERN.finditer(text):
        if match.lastgroup == "number":
            yield float(match["number"])
        elif match.lastgroup == "string":
            yield match["string"].replace('""', '"')


def _skip_time_range(tokens: _Tokens) -> None:
    _read_number(tokens)
    _read_number(tokens)


def _read_number(tokens: _Tokens) -> float:
    token = next(tokens, None)
    if not isinstance(token, float):
        raise ValueError("it ends early" if token is None else f"{token!r} is not a number")
    return token


def _read_string(tokens: _Tokens) -> str:
    token = next(tokens, None)
    if not isinstance(token, str):
        raise ValueError("it ends early" if token is None else f"{token:g} is not a string")
    return token
