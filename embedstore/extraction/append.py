"""Add live segments, which have no source file: uploads, and the windows of a stream."""

import fcntl
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from embedstore.audio import spans
from embedstore.columns import LABEL_PREFIX
from embedstore.corpora import label_spelling
from embedstore.corpora.listing import get_label_column
from embedstore.corpora.schema import SegmentColumn
from embedstore.embedding.arrays import EncodedChunk
from embedstore.errors import UsageError, validate_text
from embedstore.extraction.segment_table import SEGMENT_SCHEMA
from embedstore.extraction.sources import LIVE_CORPUS, build_source_record
from embedstore.message_log import SilentMessageLog, format_values
from embedstore.option_names import format_command
from embedstore.paths import STORE_MARKER_FILENAME
from embedstore.store import conditions, leases, overlap, tombstones
from embedstore.store.catalog import write_delta
from embedstore.store.feature_sets import FeatureSetSpec, FeatureSetWriter
from embedstore.store.parts import detect_latest_format
from embedstore.store.reader import Store
from embedstore.store.segments import is_compatible_value
from embedstore.tables import normalize_column_name
from embedstore.text import normalize_text

LIVE_SEGMENT_SCHEMA = SEGMENT_SCHEMA.extend(
    "live segment",
    SegmentColumn("source", "str", "The id of the live source."),
    SegmentColumn("id", "str", "The segment's id within that source."),
    SegmentColumn("start", "int64", "Its first sample in the upload or stream."),
    SegmentColumn("end", "int64", "`start` plus `samples`."),
    SegmentColumn("samples", "int64", "The number of encoded samples."),
    without=("timing", "text", "text_key"),
)

_MAX_LABEL_COUNT = 100
_MAX_LABEL_LENGTH = 1000
_MAX_LISTED_CLASSES = 12
_append_lock = threading.Lock()


@dataclass(frozen=True)
class PendingSegment:
    """An encoded live segment that is not yet in the store."""

    name: str
    digest: str
    spans: str
    channel: int
    start_sample: int
    sample_count: int
    # For each feature set. Empty where the set already has this key.
    encoded_chunks: Sequence[Sequence[EncodedChunk]]
    conditions: np.ndarray
    stream_digest: str | None = None  # of the stream that it is a window of

    @property
    def key(self) -> str:
        return spans.compute_segment_key(self.digest, self.spans, self.channel)


def build_label_cells(
    store: Store, speaker: str | None, labels: Mapping[str, object]
) -> dict[str, str]:
    """Return the normalized speaker and label cells of a live segment, by catalog column.

    Raises UsageError or SourceError for a value that conflicts with a stored type or spelling.
    """
    cells = {
        get_label_column(normalize_column_name(name)): normalize_text(str(value)).strip()
        for name, value in labels.items()
    }
    texts = [*cells, *cells.values(), speaker or ""]
    has_unnamed_label = LABEL_PREFIX in cells
    is_too_large = len(cells) > _MAX_LABEL_COUNT or max(map(len, texts)) > _MAX_LABEL_LENGTH
    if has_unnamed_label or is_too_large:
        raise UsageError(
            f"Give up to {_MAX_LABEL_COUNT} named labels of up to {_MAX_LABEL_LENGTH:,} characters."
        )
    cells["speaker"] = normalize_text(speaker or "").strip()
    stored_values = {}
    for column, text in cells.items():
        name = column.removeprefix(LABEL_PREFIX)
        validate_text(name + text, "A label or speaker")
        if name in store.segments:
            values = store.segments[name].dropna().drop_duplicates()
            _validate_label_type(store, name, text, values)
            stored_values[column] = values.astype("str")
    rows = label_spelling.normalize_date_labels(pd.DataFrame([cells]), None, SilentMessageLog())
    label_spelling.validate_spelling_against_store(rows, stored_values, "The new audio")
    return rows.iloc[0].to_dict()


def append_segments(
    store: Store,
    specs: Sequence[FeatureSetSpec],
    source_name: str,
    segments: Sequence[PendingSegment],
    speaker: str | None,
    labels: Mapping[str, object],
    options: Mapping[str, float],
    format: str | None = None,
) -> list[str]:
    """Write `segments` to the live source `source_name`, and return their ids.

    `options` are the cutting options for the source's record. Appending the same audio under the
    same name again adds no segment.
    """
    format = format or detect_latest_format(store.path)
    writers = [FeatureSetWriter(store.path, spec, format) for spec in specs]
    source_id = overlap.LIVE_SOURCE_PREFIX + source_name
    with _lock_store(store.path):  # so that the checks still hold when the rows are written
        store = store.get_latest_snapshot()
        cells = build_label_cells(store, speaker, labels)
        rows = _build_rows(source_id, source_name, segments, cells)
        _validate_speaker(store, rows, cells["speaker"])
        _write_vectors(writers, segments)
        previous_record = store.sources.get(source_id)
        record = build_source_record(
            name=source_name, corpus=LIVE_CORPUS, options=options, previous_record=previous_record
        )
        write_delta(store.path, listed=rows, sources={source_id: record})
        conditions_by_key = {segment.key: segment.conditions for segment in segments}
        conditions.write_conditions(store.path, conditions_by_key, format)
    for writer in writers:
        writer.merge_small_parts()
    id_prefix = (previous_record or record)["name"]
    return [f"{id_prefix}/{segment.name}" for segment in segments]


def _validate_label_type(store: Store, name: str, text: str, stored_values: pd.Series) -> None:
    if is_compatible_value(stored_values, text) or store.missing_codes.is_missing(name, text):
        return
    value_kind = "numbers"
    if stored_values.dtype == "category":
        value_kind = f"the ordinal classes {format_values(stored_values, _MAX_LISTED_CLASSES)}"
    raise UsageError(
        f"{name} contains {value_kind}, and {text!r} is not written as one. It would turn the "
        "whole label into text. Correct it, or omit the label."
    )


@contextmanager
def _lock_store(store: Path) -> Iterator[None]:
    """Exclude `forget` and other appenders, in this process and in others."""
    with (
        leases.hold_writer_lease(store, "upload"),
        _append_lock,
        (store / STORE_MARKER_FILENAME).open("rb") as marker_file,
    ):
        with suppress(OSError):  # some network file systems do not support flock
            fcntl.flock(marker_file, fcntl.LOCK_EX)
        yield


def _build_rows(
    source_id: str, source_name: str, segments: Sequence[PendingSegment], cells: Mapping[str, str]
) -> pd.DataFrame:
    records = []
    for segment in segments:
        recording_name = segment.name
        if segment.stream_digest:
            recording_name = overlap.STREAM_NAME_PREFIX + segment.stream_digest
        records.append(
            {
                "id": segment.name,
                "entry": segment.name,
                "name": recording_name,
                "path": f"{source_name}:{segment.name.partition('#')[0]}",
                "digest": segment.digest,
                "spans": segment.spans,
                "key": segment.key,
                "samples": segment.sample_count,
                "channel": segment.channel,
                "start": segment.start_sample,
                "end": segment.start_sample + segment.sample_count,
                **cells,
                "source": source_id,
                "member": "",
                "copy": 0,
                "position": 0,
            }
        )
    rows = pd.DataFrame(records)
    LIVE_SEGMENT_SCHEMA.validate_table(rows)
    return rows


def _validate_speaker(store: Store, rows: pd.DataFrame, speaker: str) -> None:
    if tombstones.find_forgotten_rows(store.path, rows).any():
        raise UsageError(
            "This speaker, or the speaker of this recording, was forgotten. "
            f"See {format_command('forget', undo=True)}."
        )
    stored_speakers = store.segments["speaker"][store.segments["path"].isin(rows["path"])]
    if (stored_speakers.fillna("") != speaker).any():
        raise UsageError(
            "The store has this audio under another speaker. "
            f"Correct that with {format_command('label')}."
        )


def _write_vectors(writers: Sequence[FeatureSetWriter], segments: Sequence[PendingSegment]) -> None:
    for set_index, writer in enumerate(writers):
        for segment in segments:
            for encoded_chunk in segment.encoded_chunks[set_index]:
                writer.add_chunk(encoded_chunk)
        writer.flush()
