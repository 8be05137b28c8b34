"""`label`: add or correct the labels of a store's segments."""

from pathlib import Path

import pandas as pd

from embedstore import corpora, tables
from embedstore.columns import LABEL_PREFIX
from embedstore.corpora import label_spelling, label_tables, transcript_columns
from embedstore.errors import UsageError
from embedstore.extraction import label_edits, speaker_identity
from embedstore.extraction.sources import warn_duplicate_audio
from embedstore.maintenance.results import LabelResult
from embedstore.message_log import MessageLog, format_count
from embedstore.option_names import format_option
from embedstore.paths import PathLike
from embedstore.results import SkippedEntry
from embedstore.store import layout, leases, step_history
from embedstore.store.catalog import SEGMENT_IDENTITY_COLUMNS, Catalog, write_delta
from embedstore.store.feature_sets import read_specs
from embedstore.store.filters import compute_filter_mask
from embedstore.store.missing_codes import (
    MissingCodeDeclaration,
    MissingCodes,
    MissingCodesArgument,
    SuspectedMissingCodes,
    save_missing_codes,
)
from embedstore.store.segments import to_segment_table
from embedstore.tables import TableSource


@leases.with_writer_lease
@step_history.with_table_record("label")
def label(
    store: PathLike,
    table: TableSource,
    *,
    on: str | None = None,
    where: str | None = None,
    dates: str | None = None,
    times: str | None = None,
    clear_blanks: bool = False,
    exact_labels: bool = False,
    same_speakers: bool = False,
    missing: MissingCodesArgument = None,
) -> LabelResult:
    """Add or correct labels from a table. This needs neither the audio nor a model.

    Parameters
    ----------
    store : str or path-like
        The store's directory.
    table : str, path-like or pandas.DataFrame
        A CSV, TSV, Excel, JSON or Parquet table with a column for each label.
    on : str, optional
        The columns to join on, such as `"speaker=record_id,visit"`. By default, the table is joined
        on its path column or its speaker column.
    where : str, optional
        A filter that selects the segments that the table describes, such as `"group == HC"`.
    dates : {"dmy", "mdy", "ymd"}, optional
        The order of the fields in an ambiguous date such as 03/04/2021.
    times : {"seconds", "ms", "minutes", "samples", "labels"}, optional
        The unit of the table's times, or `"labels"` if they are not offsets in the audio.
    clear_blanks : bool
        Let a blank cell delete a label. Otherwise it leaves the label unchanged.
    exact_labels : bool
        Accept classes that differ only in case or whitespace, and store `7` or `7.0` as a change
        from `007`.
    same_speakers : bool
        Confirm that each id is one person, although it gets a second sex or a far-apart age.
    missing : str, float or list of them, optional
        Codes that denote a missing label, as for `open`. The store saves them for later commands.

    Returns
    -------
    LabelResult
        The number of changed segments for each column, and the rows that were skipped.

    Raises
    ------
    SourceError
        If the table cannot be read, cannot be joined unambiguously, or seems to give one id to two
        people.
    StoreError
        If the store does not exist or is corrupt.
    UsageError
        If an option is invalid.
    """
    store_path = layout.resolve_existing_store(store)
    notes = MessageLog()
    catalog = Catalog(store_path)
    rows = catalog.get_rows()
    corpora.validate_read_options(corpora.ReadOptions(times=times, dates=dates))
    source = tables.resolve_source(table)
    table_name = str(
        tables.get_source_location(table) if isinstance(table, pd.DataFrame) else table
    )
    label_table = label_tables.read_label_table(source, on, times, dates, notes)
    selected_rows = rows if where is None else _select_rows(store_path, catalog, rows, where)
    table_cells = label_tables.join_labels(
        label_table, selected_rows, notes, same_speakers=same_speakers
    ).reindex(rows.index)
    if any(spec.is_text for spec in read_specs(store_path)):
        table_cells = transcript_columns.drop_transcripts(table_cells, notes)
    declaration = MissingCodeDeclaration.from_argument(missing)
    old_cells = rows.reindex(columns=table_cells.columns, fill_value="").astype("str")
    missing_codes = MissingCodes(store_path, declaration, rows.assign(**old_cells))

    if not exact_labels:
        table_cells = label_spelling.adopt_stored_spelling(table_cells, old_cells, notes)
    changes = table_cells.mask(table_cells == old_cells)  # null where a cell is unchanged
    if not clear_blanks:
        changes = _ignore_blank_cells(changes, notes)
    new_cells = changes.fillna(old_cells)
    changed_mask = changes.notna().any(axis=1)
    if not exact_labels:
        label_spelling.validate_spelling_against_store(
            new_cells[changed_mask], new_cells[~changed_mask], table_name
        )
    speaker_identity.validate_table_cells(
        rows, new_cells, missing_codes, table_name, notes, same_speakers=same_speakers
    )
    if "speaker" in new_cells:
        warn_duplicate_audio(rows.assign(speaker=new_cells["speaker"]), notes)

    # The codes are saved first, so that no reader takes one for a score.
    declared_cells = rows[declaration.select_declared_columns(rows.columns)]
    save_missing_codes(store_path, declaration, declared_cells.assign(**new_cells), notes)
    if changed_mask.any():
        delta = changes.assign(source=rows["source"], id=rows["id"])
        write_delta(store_path, labelled=delta[changed_mask])
    changed_counts = {}
    replaced_counts = {}
    distinct_changes = changes[~rows.duplicated(SEGMENT_IDENTITY_COLUMNS)]
    for column, values in distinct_changes.items():
        name = column.removeprefix(LABEL_PREFIX)
        changed_counts[name] = int(values.count())
        replaced_counts[name] = label_edits.report_replaced_labels(
            old_cells[column][values.index], values, rows["speaker"][values.index], name, notes
        )
    return {
        "changed": changed_counts,
        "replaced": replaced_counts,
        "skipped": list_skipped_rows(label_table),
        "notes": list(notes),
    }


def list_skipped_rows(label_table: label_tables.LabelTable) -> list[SkippedEntry]:
    return [{"path": row.path, "reason": row.reason} for row in label_table.skipped_rows]


def _select_rows(store: Path, catalog: Catalog, rows: pd.DataFrame, where: str) -> pd.DataFrame:
    missing_codes = MissingCodes(store, MissingCodeDeclaration.from_argument(None), rows)
    segments = to_segment_table(missing_codes.mask_missing_values(rows), catalog.sources)
    mask = compute_filter_mask(segments, where, SuspectedMissingCodes(segments, missing_codes))
    if not mask.any():
        raise UsageError(f"No segment meets {format_option('where', where)}.")
    return rows[mask]


def _ignore_blank_cells(changes: pd.DataFrame, notes: MessageLog) -> pd.DataFrame:
    blank_mask = changes == ""
    if blank_count := int(blank_mask.sum().sum()):
        notes.warn(
            f"Blank cells left {format_count(blank_count, 'label')} unchanged. "
            f"To delete them, pass {format_option('clear_blanks', True)}."
        )
    return changes.mask(blank_mask)
