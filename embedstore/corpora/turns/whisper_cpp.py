"""The JSON that whisper.cpp writes with `--output-json` or `--output-json-full`."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from embedstore import tables
from embedstore.corpora.turns.turn import SpeakerTurn
from embedstore.tables.rows import format_cell
from embedstore.tables.text_files import decode_text

_TRANSCRIPTION_PATTERN = re.compile(rb'"transcription"\s*:\s*\[\s*\{\s*"(timestamps|offsets)"')
_DETECTION_BYTES = 1 << 16
_FIRST_LINES = (b"{\n", b"{\r\n")
# With `--diarize`, mono audio leaves a trailing comma, and `--tinydiarize` lacks its comma.
_TRAILING_COMMA_PATTERN = re.compile(r",(?=\r?\n\s*\})")
_MISSING_COMMA_PATTERN = re.compile(r'(?<=")(?=\r?\n\s*"speaker_turn_next")')


def is_supported_file(path: Path) -> bool:
    return bool(_TRANSCRIPTION_PATTERN.search(tables.read_file_prefix(path, _DETECTION_BYTES)))


def parse_turns(path: Path) -> Iterator[SpeakerTurn]:
    content = tables.read_bytes(path)
    # whisper.cpp writes UTF-8, but a token can end inside a character.
    text = (
        content.decode(errors="replace")
        if content.startswith(_FIRST_LINES)
        else decode_text(content)
    )
    text = _MISSING_COMMA_PATTERN.sub(",", _TRAILING_COMMA_PATTERN.sub("", text))
    for segment in json.loads(text, strict=False)["transcription"]:
        offsets = segment["offsets"]  # In milliseconds.
        yield SpeakerTurn(
            format_cell(segment.get("speaker")),
            offsets["from"] / 1000,
            offsets["to"] / 1000,
            text=format_cell(segment.get("text")),
        )
