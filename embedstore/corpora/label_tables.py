"""Read a table of labels, and join it to segments."""

from dataclasses import dataclass, replace

import pandas as pd

from embedstore.audio import SAMPLE_RATE
from embedstore.audio.spans import MIX_CHANNEL
from embedstore.corpora import (
    audio_paths,
    join_checks,
    join_keys,
    key_matching,
    keyed_tables,
    label_spelling,
    manifest,
    redcap,
    time_columns,
)
from embedstore.corpora.join_keys import JoinKey, KeyValues, concatenate_columns
from embedstore.corpora.listing import SkippedInput, get_label_column
from embedstore.errors import SourceError
from embedstore.message_log import MessageLog, SilentMessageLog
from embedstore.option_names import format_option
from embedstore.tables import ResolvedSource, TextTable
from embedstore.text import is_in

_KEY_SEPARATOR = "\0"  # `read_table` rejects cells that contain it.


@dataclass(frozen=True)
class LabelTable:
    table: TextTable
    join_keys: list[JoinKey]
    has_explicit_keys: bool  # Whether the `on` option named them.
    start_seconds: pd.Series | None  # Set if each row describes one segment of a recording.
    date_order: str | None
    has_only_numbers: bool = False  # True for a table of features, in which nothing is a date.

    @property
    def key_description(self) -> str:
        names = [key.segment_field for key in self.join_keys]
        return " and ".join(names if self.start_seconds is None else [*names, "start"])

    @property
    def skipped_rows(self) -> list[SkippedInput]:
        return [
            SkippedInput(self.table.source_path, f"row {row_number}: {reason}")
            for row_number, reason in sorted(self.table.row_errors.items())
        ]


def read_label_table(
    source: ResolvedSource, on: str | None, times: str | None, dates: str | None, notes: MessageLog
) -> LabelTable:
    """Read `source` with the options `on`, `times` and `dates`. Raises SourceError, UsageError."""
    if on is None:
        table = keyed_tables.read_with_default_keys(source, notes)
        keys = [keyed_tables.find_default_key(table, notes)]
    else:
        table, keys = keyed_tables.read_with_explicit_keys(source, on, notes)
    return build_label_table(table, keys, on is not None, times, dates, notes)


def build_label_table(
    table: TextTable,
    keys: list[JoinKey],
    has_explicit_keys: bool,
    times: str | None,
    dates: str | None,
    notes: MessageLog,
) -> LabelTable:
    """Drop the index column of `table` and its rows without keys, and parse its start times."""
    if table.cells.empty:
        raise SourceError(f"{table.source_path} has a header, but no rows.")
    key_columns = [key.table_column for key in keys]
    table = keyed_tables.drop_index_columns(table, key_columns, notes)
    if _is_redcap_export(table, keys):
        table = redcap.decode_checkboxes(table, key_columns[0], notes)
        key_columns = key_columns[:1]  # The join decides about the rows that have no visit.
    elif len(keys) > 1 and keys[0].segment_field == "speaker":
        table = keyed_tables.broadcast_speaker_rows(table, key_columns)
    for column in key_columns:
        table = table.drop_invalid_rows(table[column] == "", column, "is empty")
    if "channel" in table and not manifest.get_valid_channel_mask(table).any():
        if (table["channel"] != "").any():
            notes.info(
                f"{table.file_name}: channel names no audio channel, so it becomes label_channel."
            )
        table = replace(table, cells=table.cells.rename(columns={"channel": "label_channel"}))
    start_seconds = None
    if keys[0].segment_field == "path":
        table, start_seconds = _extract_start_times(table, keys[0].table_column, times)
    return LabelTable(table, keys, has_explicit_keys, start_seconds, dates)


def assign_channels(labels: LabelTable, segments: pd.DataFrame) -> pd.DataFrame:
    """Return `segments` with each mixed-channel row repeated for every channel of its labels."""
    if "channel" not in labels.table:
        return segments
    labels = _resolve_keys(labels, segments, SilentMessageLog())
    table_keys, segment_keys = _build_key_values(labels, labels.join_keys, segments)
    channels = pd.DataFrame(
        {"join_key": table_keys, "table_channel": manifest.parse_channels(labels.table)}
    )
    channels = channels[channels["table_channel"] != MIX_CHANNEL].drop_duplicates()
    segments = segments.assign(join_key=segment_keys.where(segments["channel"] == MIX_CHANNEL))
    segments = segments.merge(channels, "left", on="join_key")
    new_channels = segments["table_channel"].fillna(segments["channel"]).astype("int64")
    return segments.drop(columns=["join_key", "table_channel"]).assign(channel=new_channels)


def join_labels(
    labels: LabelTable, segments: pd.DataFrame, notes: MessageLog, *, same_speakers: bool = False
) -> pd.DataFrame:
    """Return the table's cells for each of `segments`: null where no row matches, "" where blank.

    A table that is not joined by speaker can also supply speakers. A row that names a channel
    applies only to that channel. With `same_speakers`, a row about one person may match several
    speakers. Raises SourceError and UsageError.
    """
    labels = _resolve_keys(labels, segments, notes)
    keys = labels.join_keys
    key_columns = [key.table_column for key in keys]
    if labels.table.cells.columns.drop(key_columns).empty:
        raise SourceError(
            f"{labels.table.source_path} has no column of labels besides {labels.key_description}."
        )
    if not _is_redcap_export(labels.table, keys):
        return _join_rows(labels, segments, notes, same_speakers)

    matched_mask = is_in(*_build_key_values(labels, keys, segments))
    export = redcap.split_export(
        labels.table, key_columns, matched_mask, labels.has_explicit_keys, notes
    )
    cells = _join_rows(replace(labels, table=export.visit_table), segments, notes, same_speakers)
    speaker_cells = _select_label_cells(replace(labels, table=export.speaker_table), notes)
    speaker_cells = speaker_cells.mask(speaker_cells == "")
    cells_by_speaker = speaker_cells.groupby(export.speaker_table[key_columns[0]]).first()
    return cells.join(cells_by_speaker.reindex(segments["speaker"]).set_axis(segments.index))


def _join_rows(
    labels: LabelTable, segments: pd.DataFrame, notes: MessageLog, same_speakers: bool
) -> pd.DataFrame:
    table = labels.table
    keys = labels.join_keys
    cells = _select_label_cells(labels, notes)
    key_values = _build_key_values(labels, keys, segments)
    if "channel" in table:
        key_values = _append_channels(table, key_values, segments["channel"])
    display_keys = concatenate_columns([table[key.table_column] for key in keys], " ")
    if labels.start_seconds is not None:
        display_keys += " at " + labels.start_seconds.round(3).astype("str") + " s"
    cells_by_key = join_checks.merge_duplicate_rows(
        table, cells, key_values.table_values, display_keys, labels.key_description, notes
    )
    if not same_speakers:
        join_checks.validate_one_speaker_per_row(table, segments, keys, key_values)
    join_checks.report_unmatched_keys(
        table, segments, keys, key_values, display_keys, labels.key_description, notes
    )
    return cells_by_key.reindex(key_values.segment_values).set_axis(segments.index)


def _is_redcap_export(table: TextTable, keys: list[JoinKey]) -> bool:
    return keys[0].segment_field == "speaker" and redcap.is_export(table.cells.columns)


def _extract_start_times(
    table: TextTable, path_column: str, times: str | None
) -> tuple[TextTable, pd.Series | None]:
    """Return `table` without its start and end columns, and the starts in seconds, if any."""
    columns = time_columns.detect_time_columns(table, times, SilentMessageLog())
    if columns.is_start_ambiguous:
        time_columns.reject_ambiguous_columns(table, columns.present_columns)
    if not columns.start:
        return table, None
    recording_paths = audio_paths.resolve_paths(table[path_column], table.base_directory)
    table, start_seconds, _ = time_columns.read_segment_times(
        table, time_columns.SegmentTimeColumns(columns.start), times, recording_paths
    )
    cells = table.cells.drop(columns=columns.boundary_column_names)
    return replace(table, cells=cells), start_seconds


def _resolve_keys(labels: LabelTable, segments: pd.DataFrame, notes: MessageLog) -> LabelTable:
    """Return `labels` with all of its keys, and with the segments' spelling of ids and groups."""
    table = labels.table
    keys = labels.join_keys
    if keys[0].segment_field == "speaker":
        table = key_matching.match_speaker_ids(
            table, keys[0].table_column, segments["speaker"], notes
        )
    if labels.has_explicit_keys:
        join_keys.validate_join_keys(keys, table, segments)
    else:
        keys = join_keys.infer_join_keys(keys[0], table, segments, labels.date_order, notes)
    labels = replace(labels, table=table, join_keys=keys)
    for key in keys:
        other_keys = [other_key for other_key in keys if other_key != key]
        if not (other_keys and join_keys.is_speaker_attribute(key, segments)):
            continue
        if not is_in(*_build_key_part(labels, key, segments)).any():
            other_values = _build_key_values(labels, other_keys, segments)
            table = key_matching.match_group_codes(
                labels.table, key.table_column, segments[key.segment_column], other_values, notes
            )
            labels = replace(labels, table=table)
    return labels


def _select_label_cells(labels: LabelTable, notes: MessageLog) -> pd.DataFrame:
    """Return the columns that are neither keys nor the channel, under the segments' names."""
    table = labels.table
    keys = labels.join_keys
    key_columns = {key.table_column for key in keys}
    names = [name for name in table.cells if name != "channel" and name not in key_columns]
    supplies_speakers = keys[0].segment_field != "speaker"
    name_by_column = {
        name if name == "speaker" and supplies_speakers else get_label_column(name): name
        for name in names
    }
    for key in keys:
        if key.segment_column in name_by_column:
            raise SourceError(
                f"{table.source_path} is matched to {key.segment_field} by {key.table_column}, and "
                f"its column {key.segment_field} would overwrite that. Rename or delete it."
            )
    columns = {column: table.get_label_values(name) for column, name in name_by_column.items()}
    cells = pd.DataFrame(columns, table.cells.index)
    if labels.has_only_numbers:
        return cells
    return label_spelling.normalize_date_labels(cells, labels.date_order, notes)


def _build_key_values(labels: LabelTable, keys: list[JoinKey], segments: pd.DataFrame) -> KeyValues:
    """Return one string per table row and per segment, equal where they match."""
    parts = [_build_key_part(labels, key, segments) for key in keys]
    if labels.start_seconds is not None:
        table_starts = (labels.start_seconds * SAMPLE_RATE).round().astype("int64").astype("str")
        segment_starts = segments["spans"].str.replace(r":.*", "", regex=True)
        parts.append(KeyValues(table_starts, segment_starts))
    return KeyValues(
        concatenate_columns([part.table_values for part in parts], _KEY_SEPARATOR),
        concatenate_columns([part.segment_values for part in parts], _KEY_SEPARATOR),
    )


def _build_key_part(labels: LabelTable, key: JoinKey, segments: pd.DataFrame) -> KeyValues:
    table = labels.table
    segment_values = segments[key.segment_column]
    if key.segment_field == "speaker":
        return KeyValues(table[key.table_column], segment_values)
    if key.segment_field == "path":
        members = segments["member"]
        paths = segment_values.mask(members != "", segment_values + "/" + members)
        return KeyValues(audio_paths.match_recording_paths(table, key.table_column, paths), paths)
    values = KeyValues(table.get_label_values(key.table_column), segment_values)
    return join_keys.normalize_key_values(key, values, labels.date_order)


def _append_channels(
    table: TextTable, key_values: KeyValues, segment_channels: pd.Series
) -> KeyValues:
    """Append the channel to the keys of the rows that name one, and of the segments they match."""
    table_keys, segment_keys = key_values
    table_channels = manifest.parse_channels(table)
    has_channel_mask = table_channels != MIX_CHANNEL
    table_channel_keys = table_keys + "@" + table_channels.astype("str")
    segment_channel_keys = segment_keys + "@" + segment_channels.astype("str")
    # One match per key suffices: a table may list both channels when only one was extracted.
    matched_keys = table_keys[is_in(table_channel_keys, segment_channel_keys)]
    table.raise_for_invalid_rows(
        has_channel_mask & is_in(table_keys, segment_keys) & ~is_in(table_keys, matched_keys),
        "channel",
        "is not the channel that the segments have, and a label cannot change their audio. Pass "
        f"this table to `extract` as {format_option('labels')}, with no other choice of channel",
    )
    matched_segment_mask = is_in(segment_channel_keys, table_channel_keys[has_channel_mask])
    return KeyValues(
        table_channel_keys.where(has_channel_mask, table_keys),
        segment_channel_keys.where(matched_segment_mask, segment_keys),
    )
