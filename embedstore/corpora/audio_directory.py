"""An audio file or a directory of them. A pattern can read speakers and labels from paths."""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from embedstore.corpora.file_search import has_audio_suffix, walk_files
from embedstore.corpora.listing import (
    CorpusReader,
    ListingRow,
    ReadOptions,
    SkippedInput,
    SourceListing,
    build_segments,
    get_label_column,
)
from embedstore.errors import SourceError, UsageError
from embedstore.message_log import MessageLog, format_count, format_values
from embedstore.option_names import format_option
from embedstore.text import normalize_text

COMPOUND_SPEAKER_PATTERN = "{speaker.group}/{speaker.code}_*"  # The example in messages.
SPEAKER_PART_SEPARATOR = "-"

_TOKEN_PATTERN = re.compile(
    r"\{(?P<speaker_part>speaker\.)?(?P<field>[^\W\d]\w*)(?::(?P<width>[1-9]\d{0,3}))?\}|\*\*/|.",
    re.DOTALL | re.IGNORECASE,
)
_REGEX_BY_TOKEN = {"**/": "(?:.*/)?", "*": "[^/]*", "?": "[^/]", "\\": "/"}
_MAX_LISTED_SUFFIXES = 12


class RecordingRows(NamedTuple):
    rows: list[ListingRow]
    skipped: list[SkippedInput]


def is_supported_source(source: Path) -> bool:
    return True


def read_source(source: Path, options: ReadOptions, notes: MessageLog) -> SourceListing:
    if not source.is_dir():  # A file that is named explicitly may have any suffix.
        rows, skipped = build_recording_rows([source], source.parent, options.pattern, notes)
        return SourceListing(build_segments(rows), skipped, is_exhaustive=False)

    paths = list(walk_files(source))
    recording_paths = [path for path in paths if has_audio_suffix(path)]
    if not recording_paths:
        contents = f" It contains {_format_suffixes(paths)}." if paths else ""
        raise SourceError(f"{source} has no audio files (such as .wav, .mp3 or .mp4).{contents}")
    report_ignored_files([path for path in paths if not has_audio_suffix(path)], notes)
    rows, skipped = build_recording_rows(recording_paths, source, options.pattern, notes)
    table_paths = [path for path in paths if path.suffix == ".csv" and path.parent == source]
    if table_paths and not options.pattern:
        notes.info(
            f"{table_paths[0].name} is not read automatically. Pass it as the source, or as "
            f"{format_option('labels')}."
        )
    return SourceListing(build_segments(rows), skipped, is_exhaustive=False)


def report_ignored_files(paths: list[Path], notes: MessageLog) -> None:
    if paths:
        notes.info(f"Ignored files without an audio or video suffix: {_format_suffixes(paths)}.")


def build_recording_rows(
    recording_paths: list[Path], root: Path, pattern: str | None, notes: MessageLog
) -> RecordingRows:
    """Return a row for each path that matches `pattern` relative to `root`, with its fields."""
    regex = compile_path_pattern(normalize_text(pattern or "**/*"))
    speaker_fields = _list_speaker_fields(normalize_text(pattern or ""))
    parts_by_speaker: dict[str, list[str]] = {}
    prefix_length = len(root.as_posix().rstrip("/")) + 1
    rows = []
    skipped = []
    unmatched_names = []
    for path in map(Path.as_posix, recording_paths):
        name = path[prefix_length:]
        printable_path = path.encode(errors="replace").decode()
        if printable_path != path:
            skipped.append(SkippedInput(printable_path, "its name is not valid UTF-8; rename it"))
        elif match := regex.fullmatch(normalize_text(name)):
            row = {"name": name, "path": path}
            for field, value in match.groupdict().items():
                row[field if field == "speaker" else get_label_column(field)] = value
            if parts := [match[field] for field in speaker_fields]:
                speaker = row["speaker"] = SPEAKER_PART_SEPARATOR.join(parts)
                if parts_by_speaker.setdefault(speaker, parts) != parts:
                    raise SourceError(
                        f"The fields {parts} and {parts_by_speaker[speaker]} both give the speaker "
                        f"{speaker!r}. Rename the files of one, or list them in a manifest."
                    )
            rows.append(row)
        else:
            unmatched_names.append(name)
    if unmatched_names:
        examples = format_values(unmatched_names, 3)
        if not rows:
            raise SourceError(f"No audio file fits the pattern {pattern!r}. Paths: {examples}.")
        file_count = format_count(len(unmatched_names), "file")
        notes.warn(f"The pattern leaves out {file_count}: {examples}.")
    return RecordingRows(rows, skipped)


def compile_path_pattern(pattern: str) -> re.Pattern[str]:
    """Compile `pattern`: `{name}` and `{name:WIDTH}` capture, and `*`, `?`, `**/` are wildcards."""
    parts = []
    seen_fields = set()
    for token in _TOKEN_PATTERN.finditer(pattern.removeprefix("./")):
        field = (token["field"] or "").lower()
        if field in seen_fields:
            parts.append(f"(?P={field})")
        elif field:
            seen_fields.add(field)
            quantifier = f"{{{token['width']}}}" if token["width"] else "+?"
            parts.append(f"(?P<{field}>[^/]{quantifier})")
        elif token[0] in "{}":
            raise UsageError(f"Cannot read the pattern {pattern!r}. Example: '{{speaker}}/*.wav'.")
        else:
            parts.append(_REGEX_BY_TOKEN.get(token[0]) or re.escape(token[0]))
    return re.compile("".join(parts), re.IGNORECASE | re.DOTALL)


def _list_speaker_fields(pattern: str) -> list[str]:
    """Return the fields that `pattern` writes as `{speaker.NAME}`: the parts of the speaker."""
    tokens = [token for token in _TOKEN_PATTERN.finditer(pattern) if token["field"]]
    parts = [token["field"].lower() for token in tokens if token["speaker_part"]]
    if parts and any(token["field"].lower() == "speaker" for token in tokens):
        raise UsageError(
            f"The pattern {pattern!r} has both {{speaker}} and parts of it. Name each part, as in "
            f"{COMPOUND_SPEAKER_PATTERN!r}."
        )
    return list(dict.fromkeys(parts))


def _format_suffixes(paths: list[Path]) -> str:
    """Return counts such as `3 .txt, 1 .pdf`."""
    counts = Counter(path.suffix.lower() or "without extension" for path in paths).most_common()
    parts = [f"{count:,} {suffix}" for suffix, count in counts[:_MAX_LISTED_SUFFIXES]]
    if other_count := sum(count for _, count in counts[_MAX_LISTED_SUFFIXES:]):
        parts.append(f"{other_count:,} others")
    return ", ".join(parts)


READER = CorpusReader(is_supported_source, read_source, supported_options=("pattern",))
