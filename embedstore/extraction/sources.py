"""Identify a listing among a store's sources, and build the record that describes it."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from embedstore import corpora
from embedstore.audio.spans import RETIMED_DIGEST_SUFFIX
from embedstore.corpora.listing import SourceListing
from embedstore.extraction.options import ExtractOptions
from embedstore.message_log import MessageLog, format_count, format_values
from embedstore.store.catalog import Catalog, SourceRecord, SourceRecords, make_unique_name
from embedstore.text import is_in

LIVE_CORPUS = "live"  # the `corpus` of uploads and streams


class SourceIdentity(NamedTuple):
    """How the store refers to a source and to its speakers."""

    source_id: str
    name: str
    speaker_prefix: str
    previous_record: SourceRecord | None  # None for a new source


def identify_source(
    catalog: Catalog,
    rows: pd.DataFrame,
    location: Path,
    corpus: str,
    options: ExtractOptions,
    notes: MessageLog,
) -> SourceIdentity:
    """Find the source of the segments `rows` by its `name`, else its location, else its audio."""
    records = {key: record for key, record in catalog.sources.items() if record["location"]}
    source_id = _find_source_by_address(records, options.name, location)
    if source_id is None and options.name is None:
        is_shard = options.shard is not None
        source_id = _find_moved_source(catalog, records, rows, location, corpus, is_shard)
        if source_id is not None:
            record = records[source_id]
            notes.info(f"This is the source {record['name']!r}, last at {record['location']}.")
    if source_id is not None:
        record = records[source_id]
        prefix = options.speaker_prefix
        if prefix is None:
            prefix = record["speaker_prefix"]
        return SourceIdentity(source_id, record["name"], prefix, record)

    # The id is derived rather than random, so that writers that start together agree on it.
    id_hash = hashlib.sha256((options.name or str(location)).encode()).hexdigest()[:12]
    return SourceIdentity(
        make_unique_name(id_hash, set(records), "-"),
        options.name or _make_default_name(records, location, corpus),
        options.speaker_prefix or "",
        None,
    )


def build_source_record(
    *,
    name: str,
    corpus: str,
    options: Mapping[str, Any],
    previous_record: SourceRecord | None,
    location: str = "",
    listing: SourceListing | None = None,
    speaker_prefix: str = "",
) -> SourceRecord:
    """Build the catalog's record of a source. Uploads and streams have no `listing`."""
    is_live = listing is None
    record: SourceRecord = {
        "name": name,
        "location": location,
        "corpus": corpus,
        "options": dict(options),
        "turns": listing is not None and corpora.has_turns(listing),
        "speaker_prefix": speaker_prefix,
        "population": listing.population if listing else None,
        "ordered": listing.ordinal_classes if listing else {},
        "clock": True,
        "finished": is_live,  # CatalogWriter sets it once every listed row is written
    }
    if listing and listing.is_diarized:
        record["diarized"] = True
    if listing and listing.diarization:
        record["diarization"] = listing.diarization
    if previous_record is not None:
        if is_live:  # earlier uploads are not read again, so their timestamps stay unchecked
            record["clock"] = previous_record.get("clock", False)
        if "speech_share" in previous_record:
            record["speech_share"] = previous_record["speech_share"]
    return record


def warn_duplicate_audio(rows: pd.DataFrame, notes: MessageLog) -> None:
    """Warn if `rows` have the same segment key under different speakers."""
    speaker_rows = rows.loc[rows["speaker"] != "", ["key", "speaker", "path"]]
    repeated_rows = speaker_rows[speaker_rows["key"].duplicated(keep=False)]
    distinct_pairs = repeated_rows.drop_duplicates(["key", "speaker"])
    conflicts = distinct_pairs[distinct_pairs["key"].duplicated(keep=False)]
    if len(conflicts):
        example = conflicts[conflicts["key"] == conflicts["key"].iloc[0]]
        notes.warn(
            "Identical audio is listed under different speakers "
            f"{format_count(conflicts['key'].nunique(), 'time')}, such as "
            f"{format_values(example['path'].unique())} under {format_values(example['speaker'])}."
        )


def _find_source_by_address(records: SourceRecords, name: str | None, location: Path) -> str | None:
    for source_id, record in records.items():
        is_match = record["name"] == name if name else record["location"] == str(location)
        if is_match:
            return source_id
    return None


def _find_moved_source(
    catalog: Catalog,
    records: SourceRecords,
    rows: pd.DataFrame,
    location: Path,
    corpus: str,
    is_shard: bool,
) -> str | None:
    """Return the id of the stored source that has been moved or copied to `location`."""
    if not records:
        return None

    def rank_candidate(source_id: str) -> tuple[bool, bool]:
        record = records[source_id]
        return record["corpus"] != corpus, Path(record["location"]).name != location.name

    digests = pd.concat([rows["digest"], _strip_retimed_suffix(rows)]).drop_duplicates()
    query = pd.DataFrame({"digest": digests.array, "speaker": ""})
    overlapping_ids = set(catalog.select_related_rows("", query).get_rows()["source"])
    candidate_ids = [source_id for source_id in records if source_id in overlapping_ids]
    # Several sources can have the same audio, so the most similar one is tried first.
    for source_id in sorted(candidate_ids, key=rank_candidate):
        stored_rows = catalog.select_source(source_id).get_rows(exclude_label_edits=True)
        if is_shard:
            stored_rows = stored_rows[is_in(stored_rows["name"], rows["name"])]
        if _has_moved(records[source_id]["location"], stored_rows, rows):
            return source_id
    return None


def _has_moved(stored_location: str, stored_rows: pd.DataFrame, rows: pd.DataFrame) -> bool:
    if stored_rows.empty:
        return False
    if not os.path.exists(stored_location):
        stored_digests = _strip_retimed_suffix(stored_rows).drop_duplicates()
        return bool(is_in(stored_digests, _strip_retimed_suffix(rows)).mean() > 0.5)
    # The original still exists, so only a full copy with the same speakers replaces it.
    pairs = stored_rows.merge(rows, on=["entry", "key"], suffixes=("", "_new"))
    is_same_speaker = (pairs["speaker"] == pairs["speaker_new"]) | (pairs["speaker_new"] == "")
    is_full_copy = len(pairs) == len(stored_rows) and is_same_speaker.all()
    return bool(is_full_copy and (pairs["path"] != pairs["path_new"]).any())


def _strip_retimed_suffix(rows: pd.DataFrame) -> pd.Series:
    return rows["digest"].str.removesuffix(RETIMED_DIGEST_SUFFIX)


def _make_default_name(records: SourceRecords, location: Path, corpus: str) -> str:
    directory = location if location.is_dir() else location.parent
    name = corpus if corpora.is_published_corpus(corpus) else directory.name or "audio"
    return make_unique_name(name, {record["name"] for record in records.values()}, "-")
