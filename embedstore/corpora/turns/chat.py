"""TalkBank's CHAT transcripts, as DementiaBank and ADReSS distribute them."""

import re
from collections.abc import Iterator
from pathlib import Path

from embedstore import tables
from embedstore.corpora.turns.turn import SpeakerTurn

# `START_END` in milliseconds between two control characters, which editors display as bullets.
# Old files also name the media there.
_BULLET_PATTERN = re.compile(r'[\x15•·](?:%\w+:"[^"]*"_)?(\d+)_(\d+)-?[\x15•·]')
# Bracketed codes, events such as `&=laughs`, pauses, terminators, word suffixes and delimiters.
_CODE_PATTERN = re.compile(r"\[[^\[\]]*\]|&=\S+|\(\.+\)|(?<!\S)\+\S+|@\S+|&[-+~]?|[<>()]")
_ENTRY_START_PATTERN = re.compile(r"[*%@][^\s:]+( [^:]*)?(:|$)")


def parse_turns(path: Path) -> Iterator[SpeakerTurn]:
    role_by_code = {}
    media_name = ""
    for entry in _read_entries(path):
        header, _, text = entry.partition(":")
        if header == "@Participants":  # Such as `PAR Marie Participant, INV Investigator`.
            participants = map(str.split, text.split(","))
            role_by_code = {words[0]: words[-1] for words in participants if words}
        elif header == "@Media":
            media_name = text.split(",")[0].strip()
        elif header.startswith("*"):
            code = header[1:]
            bullets = _BULLET_PATTERN.findall(text) or [(0, 0)]
            start = int(bullets[0][0]) / 1000
            end = int(bullets[-1][1]) / 1000
            words = " ".join(_CODE_PATTERN.sub("", _BULLET_PATTERN.sub("", text)).split())
            role = role_by_code.get(code, "")
            yield SpeakerTurn(code, start, end, media_name, alias=role, text=words)


def _read_entries(path: Path) -> list[str]:
    """Return the headers, utterances and dependent tiers, with continuation lines joined."""
    lines_by_entry: list[list[str]] = [[""]]
    for _, line in tables.read_lines(path):
        if _ENTRY_START_PATTERN.match(line):
            lines_by_entry.append([])
        lines_by_entry[-1].append(line)
    return [" ".join(lines) for lines in lines_by_entry]
