"""The second stage of extraction: validate a source against the catalog, and plan the changes."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from embedstore import corpora
from embedstore.columns import is_annotation_column
from embedstore.corpora import label_spelling
from embedstore.extraction import (
    catalog_diff,
    source_checks,
    sources,
    speaker_identity,
    timestamp_warnings,
)
from embedstore.extraction.catalog_diff import CatalogDiff, SourceScan, StoredCatalogRows
from embedstore.extraction.options import ExtractOptions
from embedstore.extraction.row_matching import list_annotation_columns
from embedstore.extraction.source_segments import SourceSegments, overlay_label_cells
from embedstore.message_log import MessageLog, SilentMessageLog
from embedstore.store import storage
from embedstore.store.catalog import Catalog, SourceRecord
from embedstore.store.missing_codes import MissingCodes
from embedstore.text import is_in


@dataclass(frozen=True)
class CatalogPlan:
    """What to write so that the catalog agrees with a source."""

    diff: CatalogDiff
    record: SourceRecord
    labeled_rows: pd.DataFrame  # the segments, with the label table's cells
    previous_rows: pd.DataFrame  # the source's rows in the catalog before this pass


def plan_catalog_changes(
    listed: SourceSegments, options: ExtractOptions, notes: MessageLog
) -> CatalogPlan:
    """Compare `listed` with its catalog snapshot. Raises SourceError for an unsafe change."""
    source = listed.source
    catalog = listed.catalog
    source_id = listed.identity.source_id
    rows = listed.segments.rows
    labeled_rows = overlay_label_cells(rows, listed.label_cells)
    related_catalog = catalog.select_related_rows(source_id, labeled_rows)
    current_rows = related_catalog.get_rows()
    previous_rows = current_rows[current_rows["source"] == source_id]
    other_rows = current_rows[current_rows["source"] != source_id]

    if not options.same_speakers:
        source_checks.validate_speaker_ids(
            source_id, source.listing.population, catalog.sources, current_rows, labeled_rows, notes
        )
    _validate_replacement(listed, labeled_rows, previous_rows, options)
    stored = StoredCatalogRows.from_catalog(related_catalog, source_id, current_rows)
    is_shard = options.shard is not None
    scan = SourceScan(
        source.listing, listed.skipped, options.prune, is_shard, listed.no_speech_paths
    )
    diff = catalog_diff.diff_catalog_rows(source_id, rows, listed.label_cells, stored, scan, notes)
    _validate_speaker_identity(listed, diff, current_rows, options, notes)
    if not options.exact_labels:
        columns = list_annotation_columns(labeled_rows)
        stored_values = catalog.get_other_source_values(source_id, columns)
        label_spelling.validate_spelling_against_store(
            labeled_rows, stored_values, str(source.label_location)
        )

    sources.warn_duplicate_audio(pd.concat([other_rows, labeled_rows], join="inner"), notes)
    if not is_shard:
        kept_rows = previous_rows[~is_in(previous_rows["id"], diff.removed_rows["id"])]
        timestamp_warnings.warn_stale_timestamps(source_id, catalog.sources, kept_rows, rows, notes)
    record = sources.build_source_record(
        name=listed.identity.name,
        corpus=source.corpus,
        options=corpora.serialize_read_options(options.read_options),
        previous_record=listed.identity.previous_record,
        location=str(source.location),
        listing=source.listing,
        speaker_prefix=listed.identity.speaker_prefix,
    )
    return CatalogPlan(diff, record, labeled_rows, previous_rows)


def validate_concurrent_sources(
    store: Path, listed: SourceSegments, plan: CatalogPlan, written_paths: Collection[Path]
) -> None:
    """Validate the speaker ids again if the catalog has new deltas other than `written_paths`.

    A source that started at the same time as this one had no rows when the plan was made.
    """
    delta_paths = set(storage.list_published(store / "catalog").present)
    if delta_paths <= {*listed.catalog.delta_paths, *written_paths}:
        return
    catalog = Catalog(store)
    source_id = listed.identity.source_id
    related_rows = catalog.select_related_rows(source_id, plan.labeled_rows).get_rows()
    other_rows = related_rows[related_rows["source"] != source_id]
    source_checks.validate_speaker_ids(
        source_id,
        listed.source.listing.population,
        catalog.sources,
        pd.concat([other_rows, plan.previous_rows]),
        plan.labeled_rows,
        SilentMessageLog(),
    )


def _validate_speaker_identity(
    listed: SourceSegments,
    diff: CatalogDiff,
    stored_rows: pd.DataFrame,
    options: ExtractOptions,
    notes: MessageLog,
) -> None:
    """Raise SourceError if `diff` would give an id of `stored_rows` or of its own two people."""
    all_columns = dict.fromkeys([*stored_rows, *diff.listing_updates, *diff.label_updates])
    if not speaker_identity.list_demographic_columns(all_columns):
        return
    columns = list(filter(is_annotation_column, all_columns))
    ids = diff.listing_updates["id"]
    is_this_source = stored_rows["source"] == listed.identity.source_id
    previous_rows = stored_rows[is_this_source].set_index("id").reindex(ids).set_axis(ids.index)

    def apply_updates(updates: pd.DataFrame, rows: pd.DataFrame) -> pd.DataFrame:
        cells = updates.reindex(columns=columns).astype("str")
        return cells.fillna(rows.reindex(columns=columns).astype("str")).fillna("")

    unedited_rows = apply_updates(diff.listing_updates, previous_rows)
    new_rows = apply_updates(diff.label_updates, unedited_rows)
    # Only this pass's label table replaces values. A recut segment repeats an earlier replacement.
    is_replaced = listed.label_cells.reindex(columns=columns).astype("str").fillna("") != ""
    is_replaced.loc[diff.is_new & is_in(new_rows["speaker"], stored_rows["speaker"])] = False
    old_rows = unedited_rows.where(is_replaced, new_rows)
    is_unlisted = ~is_in(stored_rows["id"], pd.concat([ids, diff.removed_rows["id"]]))
    other_rows = stored_rows[~is_this_source | is_unlisted].reindex(columns=columns)
    rows = pd.concat([other_rows, speaker_identity.append_replaced_values(new_rows, old_rows)])
    speaker_identity.validate_speaker_identity(
        stored_rows,
        rows.reset_index(drop=True),
        MissingCodes(listed.catalog.directory.parent, listed.source.missing_codes, rows),
        str(listed.source.label_location),
        notes,
        same_speakers=options.same_speakers,
    )


def _validate_replacement(
    listed: SourceSegments,
    labeled_rows: pd.DataFrame,
    previous_rows: pd.DataFrame,
    options: ExtractOptions,
) -> None:
    """Raise SourceError if stored segments would be replaced only because an option is omitted."""
    source = listed.source
    if options.channel is None:
        source_checks.validate_channel_selection(previous_rows, listed.segments.rows)
    record = listed.identity.previous_record
    if record is None or options.corpus:
        return
    selects_speaker = isinstance(options.speaker, pd.DataFrame) or options.speaker
    if not (options.turns or selects_speaker or options.watch):
        source_checks.validate_source_interpretation(
            record, previous_rows, source.corpus, source.listing
        )
    source_checks.validate_repeated_options(
        record, previous_rows, labeled_rows, source.corpus, options.read_options
    )
