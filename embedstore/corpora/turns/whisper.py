"""The JSON that Whisper and WhisperX write."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from embedstore import tables
from embedstore.corpora.turns.turn import SpeakerTurn
from embedstore.tables.json_records import JsonRecord
from embedstore.tables.rows import format_cell

_SEGMENTS_PATTERN = re.compile(
    rb'"segments"\s*:\s*\[\s*(\]|\{[^{}]{0,20000}?"(start|end|words)"\s*:)'
)
_DETECTION_BYTES = 4 << 20  # The whole transcript precedes the segments.


def is_supported_file(path: Path) -> bool:
    return bool(_SEGMENTS_PATTERN.search(tables.read_file_prefix(path, _DETECTION_BYTES)))


def parse_turns(path: Path) -> Iterator[SpeakerTurn]:
    for segment in json.loads(tables.read_text(path))["segments"]:
        yield from _parse_segment(segment)


def _parse_segment(segment: JsonRecord) -> list[SpeakerTurn]:
    """Return the segment, or its runs of words if some are not its main speaker's."""
    main_speaker = format_cell(segment.get("speaker"))
    turns: list[SpeakerTurn] = []
    leading_text = ""
    for word in segment.get("words") or ():
        speaker = format_cell(word.get("speaker", main_speaker))
        text = " " + format_cell(word.get("word")).strip()
        if not _has_times(word):  # WhisperX cannot align numerals.
            if turns:
                turns[-1] = turns[-1]._replace(text=turns[-1].text + text)
            else:
                leading_text += text
        elif turns and turns[-1].speaker == speaker:
            turns[-1] = turns[-1]._replace(end=float(word["end"]), text=turns[-1].text + text)
        else:
            text = text if turns else leading_text + text
            turns.append(SpeakerTurn(speaker, float(word["start"]), float(word["end"]), text=text))
    if any(turn.speaker != main_speaker for turn in turns) or (turns and not _has_times(segment)):
        return turns
    start, end = (segment["start"], segment["end"]) if _has_times(segment) else (0, 0)
    text = format_cell(segment.get("text"))
    return [SpeakerTurn(main_speaker, float(start), float(end), text=text)]


def _has_times(record: JsonRecord) -> bool:
    return all(format_cell(record.get(key)) for key in ("start", "end"))
