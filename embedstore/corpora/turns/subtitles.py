"""SRT and WebVTT subtitles, with the speaker names that Zoom, Teams and WhisperX add."""

import html
import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from embedstore import tables
from embedstore.corpora.turns.turn import SpeakerTurn, parse_speaker_prefixes, remove_speaker_prefix

_TIMESTAMP = r"(?:(\d+):)?(\d+):(\d+)(?:[.,](\d+))?"
_TIMING_PATTERN = re.compile(rf"{_TIMESTAMP}\s*[-–—]+>\s*{_TIMESTAMP}")
_CONSOLE_LINE_PATTERN = re.compile(rf"\[{_TIMING_PATTERN.pattern}\]")
_INVALID_TIMING_PATTERN = re.compile(r"\S*:\S*\s*-->")
# Teams pads none of the fields, so its 0:0:3.60 has 60 milliseconds, and 0:00:03,60 has 600.
_UNPADDED_PATTERN = re.compile(r"\d:(\d:\d+|\d+:\d)\.")
_VOICE_TAG_PATTERN = re.compile(r"<v(?:\.[^\s>]*)?\s+([^<>]+)>")
_MARKUP_PATTERN = re.compile(r"<[^<>]*>|\{\\[^{}]*\}")
_MAX_SPEAKER_COUNT = 50
_DETECTION_BYTES = 4096


class _Cue(NamedTuple):
    start: float
    end: float
    lines: list[str]


def is_console_output(path: Path) -> bool:
    """Return whether `path` has the `[START --> END] words` that Whisper and whisper.cpp print."""
    prefix = tables.read_file_prefix(path, _DETECTION_BYTES).decode(errors="ignore")
    return any(map(_CONSOLE_LINE_PATTERN.match, prefix.splitlines()))


def parse_turns(path: Path) -> Iterator[SpeakerTurn]:
    cues = _merge_highlighted_cues(_read_cues(path))
    first_speakers = parse_speaker_prefixes([_strip_markup(cue.lines[0]) for cue in cues])
    prefix_pattern = _compile_prefix_pattern(first_speakers)
    for cue, first_speaker in zip(cues, first_speakers, strict=True):
        speakers = list(map(html.unescape, _VOICE_TAG_PATTERN.findall(" ".join(cue.lines))))
        text = " ".join(map(_strip_markup, cue.lines))
        if not speakers:
            speakers = [first_speaker, *prefix_pattern.findall(text)]
            text = remove_speaker_prefix(text, first_speaker)
        # Two speakers in one cue overlap entirely, since its times cannot separate them.
        if len(set(speakers)) > 1:
            text = ""  # each would be given the other's words
        for speaker in dict.fromkeys(speakers):
            yield SpeakerTurn(speaker, cue.start, cue.end, text=text)


def _read_cues(path: Path) -> list[_Cue]:
    """Return the cues that have text. A blank line ends a cue. Invalid times become 0."""
    entries: list[tuple[re.Match[str] | None, list[str]]] = []
    continuation_line_number = 0
    for line_number, line in tables.read_lines(path):
        if timing := _CONSOLE_LINE_PATTERN.match(line):
            entries.append((timing, [line[timing.end() :].strip()]))
        elif (timing := _TIMING_PATTERN.match(line)) or _INVALID_TIMING_PATTERN.match(line):
            entries.append((timing, []))
            continuation_line_number = line_number + 1
        elif line_number == continuation_line_number:
            entries[-1][1].append(line)
            continuation_line_number += 1
    is_unpadded = any(timing and _UNPADDED_PATTERN.search(timing[0]) for timing, _ in entries)
    cues = []
    for timing, lines in entries:
        fields = timing.groups() if timing else ("0",) * 8
        start = _parse_timestamp(fields[:4], is_unpadded)
        if any(lines):
            cues.append(_Cue(start, _parse_timestamp(fields[4:], is_unpadded), lines))
    return cues


def _merge_highlighted_cues(cues: list[_Cue]) -> list[_Cue]:
    """Undo `--highlight_words`, which repeats a cue for each word, with that word underlined."""
    if not any("<u>" in line for cue in cues for line in cue.lines):
        return cues

    def get_plain_text(cue: _Cue) -> str:
        return re.sub(r"</?u>|\s", "", "".join(cue.lines))

    merged_cues = cues[:1]
    for previous, cue in pairwise(cues):
        if cue.start == previous.end and get_plain_text(cue) == get_plain_text(previous):
            merged_cues[-1] = merged_cues[-1]._replace(end=cue.end)
        else:
            merged_cues.append(cue)
    return merged_cues


def _strip_markup(line: str) -> str:
    return html.unescape(_MARKUP_PATTERN.sub("", line))


def _compile_prefix_pattern(speakers: list[str]) -> re.Pattern[str]:
    """Return a pattern that finds `Name:` for any of `speakers`, anywhere in a cue."""
    names = sorted(set(speakers) - {""})[:_MAX_SPEAKER_COUNT]
    alternatives = "|".join(map(re.escape, names)) or "(?!)"
    return re.compile(rf"(?<!\w)({alternatives})\]? ?[:：]")


def _parse_timestamp(fields: tuple[str | None, ...], is_unpadded: bool) -> float:
    hours, minutes, seconds, fraction = (field or "0" for field in fields)
    subseconds = (
        int(fraction) / 1000 if is_unpadded and len(fraction) < 3 else float(f".{fraction}")
    )
    return int(hours) * 3600 + int(minutes) * 60 + int(seconds) + subseconds
