"""Choose whose turns to keep in each recording: by the `speaker` option, or by a table."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path

import pandas as pd

from embedstore import tables
from embedstore.corpora import audio_paths, manifest
from embedstore.corpora.listing import ROLE_COLUMN, ListingRow, get_label_column
from embedstore.corpora.turns import SpeakerTurn
from embedstore.errors import SourceError
from embedstore.message_log import MessageLog, format_count, format_values
from embedstore.tables import ResolvedSource, TextTable
from embedstore.text import normalize_text

ALL_SPEAKERS = "all"
UNNAMED_SPEAKER = "unnamed"  # Selects the turns that name no speaker.

_NON_PARTICIPANT_COLUMN_PATTERN = re.compile(
    r"interviewer|clinician|therapist|doctor|examiner|investigator|rater|other|exclude|^inv\b"
)
_COLUMN_ALIASES = manifest.COLUMN_ALIASES | {
    "path": (*manifest.COLUMN_ALIASES["path"], "recording", "audio", "uri")
}


def parse_speaker_selectors(speaker: str | None) -> list[str]:
    """Return the whole of `speaker`, since a name may contain a comma, and then its parts."""
    text = normalize_text(speaker or ALL_SPEAKERS).strip().lower()
    return list(dict.fromkeys([text, *map(str.strip, text.split(","))]))


def is_selector_match(selector: str, recording_stem: str, name: str) -> bool:
    """Return whether `selector`, a name or a glob with an optional `RECORDING:`, selects `name`."""
    if not name:
        return False
    plain_name = name.lower()
    qualified_name = normalize_text(f"{recording_stem}:{name}").lower()
    if selector in (plain_name, qualified_name):
        return True
    return fnmatchcase(qualified_name if ":" in selector else plain_name, selector)


def is_speaker_table(speaker: str) -> bool:
    """Return whether the `speaker` option is the path of a table, and not a selector."""
    return tables.get_format_suffix(Path(speaker)) in tables.TABLE_SUFFIXES


def read_speaker_table(
    source: ResolvedSource, turns_by_path: Mapping[Path, list[SpeakerTurn]], notes: MessageLog
) -> dict[Path, ListingRow]:
    """Return each recording's cells. ROLE_COLUMN has the participant's name in its turns."""
    table = tables.read_table(source, ["path"], notes, aliases=_COLUMN_ALIASES)
    table = table.drop_invalid_rows(table["path"] == "", "path", "is empty")
    if table.cells.empty:
        raise SourceError(f"{table.source_path} has no rows. Give each recording one.")
    for row_number, reason in table.row_errors.items():
        notes.warn(f"{table.file_name}: skipped row {row_number}: {reason}.")

    paths = _match_recordings(table, list(turns_by_path), notes)
    role_column = _detect_role_column(table, paths, turns_by_path)
    if role_column != "role":
        notes.info(
            f"{table.file_name}: the column {role_column!r} is read as the participant's role."
        )
    values_by_column = {}
    for name in table.cells.columns.drop("path"):
        if name == role_column:
            column = ROLE_COLUMN
        else:
            column = name if name == "speaker" else get_label_column(name)
        values_by_column[column] = table.get_label_values(name)
    return {
        path: {column: values[row_number] for column, values in values_by_column.items()}
        for row_number, path in paths.items()
    }


def _match_recordings(
    table: TextTable, recording_paths: list[Path], notes: MessageLog
) -> pd.Series:
    """Return the recording's Path by row number, for the rows that match one."""
    candidates = pd.Series([path.as_posix() for path in recording_paths], dtype="str")
    paths = audio_paths.match_recording_paths(table, "path", candidates).map(Path)
    matched_mask = paths.isin(recording_paths)
    unmatched_paths = table["path"][~matched_mask]
    if len(unmatched_paths):
        notes.warn(
            f"{table.file_name}: {format_count(len(unmatched_paths), 'row')} without turns: "
            f"{format_values(unmatched_paths)}."
        )
    identical_row_mask = table.cells.assign(path=paths).duplicated()
    table.raise_for_invalid_rows(
        matched_mask & paths.duplicated() & ~identical_row_mask,
        "path",
        "has an earlier row too. Give each recording one row, which names its participant",
    )
    return paths[matched_mask]


def _detect_role_column(
    table: TextTable, paths: pd.Series, turns_by_path: Mapping[Path, list[SpeakerTurn]]
) -> str:
    """Return the column whose values most often name a speaker of their row's recording."""
    names_by_path = {path: _collect_names(turns) for path, turns in turns_by_path.items()}
    match_counts = {}
    for column in table.cells.columns.drop("path"):
        if not _NON_PARTICIPANT_COLUMN_PATTERN.search(column):
            pairs = zip(table[column][paths.index], paths, strict=True)
            match_counts[column] = sum(name.lower() in names_by_path[path] for name, path in pairs)
    max_count = max(match_counts.values(), default=0)
    best_columns = [column for column, count in match_counts.items() if count == max_count > 0]
    if "role" in best_columns:
        return "role"
    if len(best_columns) == 1:
        return best_columns[0]
    all_names = sorted(set().union(*names_by_path.values()))
    raise SourceError(
        f"{table.source_path} needs a column `path`, and a column `role` with the participant's "
        f"name in that recording's turns, such as {format_values(all_names, 3)}."
    )


def _collect_names(turns: list[SpeakerTurn]) -> set[str]:
    """Return every lower-case text that could be a speaker's name."""
    names = {name for turn in turns for name in (turn.speaker, turn.alias, turn.annotation)}
    return {name.lower() for name in names if name}
