"""The first stage of extraction: read a source and its labels, and list its segments."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from embedstore import corpora
from embedstore.audio.fingerprints import Fingerprint
from embedstore.audio.recordings import list_unique_recordings
from embedstore.corpora import label_spelling, label_tables, transcript_columns
from embedstore.corpora.listing import SkippedInput, SourceListing
from embedstore.extraction import cutting, segment_table, sources, span_bounds
from embedstore.extraction.cutting import CutResult, CutSettings
from embedstore.extraction.options import ExtractOptions
from embedstore.extraction.segment_table import SegmentTable, Shard
from embedstore.message_log import MessageLog, format_count
from embedstore.results import SkippedEntry
from embedstore.store import tombstones
from embedstore.store.catalog import Catalog
from embedstore.store.fingerprint_cache import FingerprintCache, HashingObserver, make_cache_key
from embedstore.store.missing_codes import MissingCodeDeclaration
from embedstore.tables import ResolvedSource, get_source_location, resolve_source
from embedstore.text import is_in


@dataclass(frozen=True)
class LabeledSource:
    """A source's listing, joined with the table that `labels` names. No audio has been read."""

    location: Path
    corpus: str
    listing: SourceListing
    rows: pd.DataFrame  # the listing's rows, with the channels that the label table assigns
    label_cells: pd.DataFrame  # the label table's cells, with the index of `rows`
    label_location: Path  # of the label table, or else of the source
    missing_codes: MissingCodeDeclaration
    skipped: list[SkippedInput]
    reads_text: bool

    def get_label_cells(self, row_indices: pd.Index | np.ndarray) -> pd.DataFrame:
        return self.label_cells.loc[row_indices].reset_index(drop=True)


@dataclass(frozen=True)
class SourceSegments:
    """The segments that a store should have for one source."""

    source: LabeledSource
    catalog: Catalog  # the snapshot in which `identity` was resolved
    identity: sources.SourceIdentity
    segments: SegmentTable
    label_cells: pd.DataFrame  # the label table's cells for each segment
    # The segments to encode. A shard also lists the other segments of its recordings.
    shard_mask: np.ndarray
    source_row_count: int | None  # over all shards; None without `shard`
    skipped: list[SkippedInput]
    no_speech_paths: frozenset[str]


def read_labeled_source(
    source: ResolvedSource, options: ExtractOptions, notes: MessageLog, *, reads_text: bool = False
) -> LabeledSource:
    """List `source`, join its label table, and validate the labels and the time unit.

    With `reads_text` or a text model in `options`, a column of transcripts is not a label.
    """
    location = get_source_location(source)
    corpus, listing = corpora.list_source(source, options.corpus, options.read_options, notes)
    rows = listing.segments
    skipped = list(listing.skipped)
    label_cells = pd.DataFrame(index=rows.index)
    label_location = location
    if options.labels is not None:
        label_source = resolve_source(options.labels)
        label_location = get_source_location(label_source)
        label_table = label_tables.read_label_table(
            label_source, options.on, options.times, options.dates, notes
        )
        skipped += label_table.skipped_rows
        if options.channel is None:
            rows = label_tables.assign_channels(label_table, rows)
        label_cells = label_tables.join_labels(
            label_table, rows, notes, same_speakers=options.same_speakers
        )
    reads_text |= bool(options.text_model_names)
    if reads_text:
        rows, label_cells = transcript_columns.move_transcripts(rows, label_cells, notes)
        listing = replace(listing, segments=rows.assign(channel=listing.segments["channel"]))
    if options.text_model_names and len(rows):
        transcript_columns.validate_has_words(rows, f"{location} has no transcript")
    missing_codes = MissingCodeDeclaration.from_argument(options.missing)
    missing_codes.validate_columns([*rows, *label_cells])
    if not options.exact_labels:
        label_spelling.validate_spelling(listing.segments, str(location), corpus == "manifest")
    if listing.assumes_seconds:
        span_bounds.validate_time_unit(rows, options.track, str(location))
    return LabeledSource(
        location,
        corpus,
        listing,
        rows,
        label_cells,
        label_location,
        missing_codes,
        skipped,
        reads_text,
    )


def list_segments(
    source: LabeledSource,
    store: Path,
    options: ExtractOptions,
    notes: MessageLog,
    *,
    measures_timing: bool,
    stable_signatures: Mapping[str, str] | None = None,
    while_hashing: HashingObserver | None = None,
) -> SourceSegments:
    """Cut `source` into its final segments, without those of forgotten speakers.

    It writes only the caches of `store`. `stable_signatures` is as in `extract_source`, and
    `while_hashing` as in `FingerprintCache`.
    """
    shard = options.parsed_shard
    settings = build_cut_settings(source, options, measures_timing=measures_timing)
    source_shard_mask = None
    cache_key = str(source.location)
    if shard:
        source, source_shard_mask = _select_shard(source, shard, settings)
        cache_key += str(tuple(shard))
    cache = FingerprintCache(store, make_cache_key(cache_key, options.track), while_hashing)
    cut = _cut_stable_rows(source.rows, settings, store, cache, cache_key, stable_signatures, notes)
    listed = resolve_segments(source, cut, store, options, notes, cache)
    cache.save_entries()
    if source_shard_mask is None:
        return listed
    shard_mask = source_shard_mask[listed.segments.rows["position"]]
    return replace(listed, shard_mask=shard_mask, source_row_count=len(source_shard_mask))


def resolve_segments(
    source: LabeledSource,
    cut: CutResult,
    store: Path,
    options: ExtractOptions,
    notes: MessageLog,
    cache: FingerprintCache | None = None,
) -> SourceSegments:
    """Identify `source` in `store`, and drop forgotten speakers from `cut` and from `cache`."""
    segment_table.warn_repeated_segments(cut.segments, notes)
    catalog = Catalog(store)
    identity = sources.identify_source(
        catalog, cut.segments.rows, source.location, source.corpus, options, notes
    )
    prefix = identity.speaker_prefix
    segments = replace(cut.segments, rows=_add_speaker_prefix(cut.segments.rows, prefix))
    label_cells = _add_speaker_prefix(source.get_label_cells(segments.listing_indices), prefix)

    labeled_rows = overlay_label_cells(segments.rows, label_cells)
    is_forgotten = np.asarray(tombstones.find_forgotten_rows(store, labeled_rows))
    if is_forgotten.any():
        forgotten_count = format_count(int(is_forgotten.sum()), "segment")
        notes.info(f"Leaving out {forgotten_count} of forgotten speakers.")
        if cache:
            cache.evict_recordings(list_unique_recordings(segments.rows[is_forgotten]))
        segments = segments.select_rows(~is_forgotten)
        label_cells = label_cells[~is_forgotten].reset_index(drop=True)
    return SourceSegments(
        source=source,
        catalog=catalog,
        identity=identity,
        segments=segments,
        label_cells=label_cells,
        shard_mask=np.ones(len(segments.rows), bool),
        source_row_count=None,
        skipped=[*source.skipped, *cut.no_speech, *cut.unreadable],
        no_speech_paths=cut.no_speech_paths,
    )


def build_cut_settings(
    source: LabeledSource, options: ExtractOptions, *, measures_timing: bool = False
) -> CutSettings:
    join_count = options.join or corpora.get_default_join_count(source.corpus) or 1
    return CutSettings(
        track=options.track,
        keep_only_speech=options.speech,
        joins_turns=join_count > 1,
        measures_timing=measures_timing,
        reads_text=source.reads_text,
        other_speaker_turns=source.listing.other_speaker_turns,
        is_shard=options.shard is not None,
    )


def overlay_label_cells(rows: pd.DataFrame, label_cells: pd.DataFrame) -> pd.DataFrame:
    """Return `rows` with each non-empty cell of the label table in place of the source's."""
    filled_cells = label_cells.mask(label_cells == "")
    return rows.assign(
        **{column: filled_cells[column].fillna(rows.get(column, "")) for column in label_cells}
    )


def serialize_skipped(skipped: Iterable[SkippedInput]) -> list[SkippedEntry]:
    return [{"path": item.path, "reason": item.reason} for item in skipped]


def _select_shard(
    source: LabeledSource, shard: Shard, settings: CutSettings
) -> tuple[LabeledSource, np.ndarray]:
    """Return the rows of the shard's recordings, and the shard's mask over all shards' rows.

    The rows are indexed by their position in that mask. Every shard reads all the headers, to
    agree on the division, but hashes only its own recordings.
    """
    lengths = cutting.probe_recording_lengths(source.rows, settings.track)
    # VAD needs the uncut rows, so the shard that runs it on a recording cuts the windows later.
    defers_windows = settings.keep_only_speech or settings.measures_timing
    windowed = segment_table.apply_windows(
        source.rows.assign(window=0) if defers_windows else source.rows, lengths
    )
    rows = windowed.rows
    if defers_windows:
        rows = rows.assign(window=source.rows["window"])
    shard_mask = segment_table.compute_shard_mask(windowed.expected_sample_counts, shard)
    label_cells = source.get_label_cells(rows.index)
    rows = rows.reset_index(drop=True)
    shard_source = replace(
        source,
        rows=rows[is_in(rows["name"], rows["name"][shard_mask])],
        label_cells=label_cells,
        skipped=source.skipped + windowed.skipped,
    )
    return shard_source, shard_mask


def _cut_stable_rows(
    rows: pd.DataFrame,
    settings: CutSettings,
    store: Path,
    cache: FingerprintCache,
    cache_key: str,
    stable_signatures: Mapping[str, str] | None,
    notes: MessageLog,
) -> CutResult:
    if stable_signatures is not None:
        rows = rows[rows["path"].isin(stable_signatures.keys())]
    fingerprints = cutting.fingerprint_recordings(
        rows, settings.track, notes, cache=cache, scratch_directory=store
    )
    if stable_signatures is not None:
        changed_paths = [
            recording.path
            for recording, fingerprint in fingerprints.items()
            if isinstance(fingerprint, Fingerprint)
            and fingerprint.stat_signature != stable_signatures[recording.path]
        ]
        rows = rows[~rows["path"].isin(changed_paths)]
    return cutting.cut_segments(
        rows, fingerprints, settings, notes, store=store, cache_key=cache_key
    )


def _add_speaker_prefix(rows: pd.DataFrame, prefix: str) -> pd.DataFrame:
    if not prefix or "speaker" not in rows:
        return rows
    speakers = rows["speaker"]
    return rows.assign(speaker=speakers.mask(speakers != "", prefix + speakers))
