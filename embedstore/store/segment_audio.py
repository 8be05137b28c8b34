"""Load segments' audio from the store's copy, or from source files that have not changed."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import pandas as pd

from embedstore.audio import spans
from embedstore.audio.fingerprints import Fingerprint, compute_fingerprint
from embedstore.audio.recordings import Recording, list_unique_recordings
from embedstore.audio.segment_loading import (
    DecodedSegments,
    SegmentLocation,
    WaveformOpener,
    decode_segments,
    open_source_audio,
)
from embedstore.audio.waveform import Waveform
from embedstore.errors import AudioError, SourceError
from embedstore.message_log import format_count
from embedstore.option_names import format_option
from embedstore.store.catalog import Catalog, SourceRecords
from embedstore.store.feature_sets import FeatureSetSpec
from embedstore.store.features import Features
from embedstore.store.fingerprint_cache import FingerprintCache, make_cache_key
from embedstore.store.layout import is_read_only
from embedstore.text import is_in


class ReadableStore(Protocol):
    """The members of `Store` that this module needs. `Store.audio` imports this module."""

    path: Path
    specs: list[FeatureSetSpec]

    @property
    def segments(self) -> pd.DataFrame: ...

    @property
    def sources(self) -> SourceRecords: ...

    def get_features_by_spec(self, spec: FeatureSetSpec) -> Features: ...


class _StoredAudio(NamedTuple):
    key_index: int
    features: Features  # the feature set that has the audio
    position: int  # in the store's segments


def iter_segment_audio(
    store: ReadableStore, keys: pd.Series, key_indices: np.ndarray
) -> DecodedSegments:
    """Yield the audio of the distinct `keys[key_indices]`, checking all files before decoding."""
    stored_audio, unstored_indices = _find_stored_audio(store, keys, key_indices)
    scratch_directory = _get_scratch_directory(store)
    if len(unstored_indices):
        rows = _require_source_rows(store, keys.iloc[unstored_indices])
        yield from _decode_rows(unstored_indices, rows, scratch_directory)
    for audio in stored_audio:
        with _open_stored_audio(audio, scratch_directory) as waveform:
            yield SegmentLocation(audio.key_index, keys.iloc[audio.key_index]), waveform


def iter_source_audio(store: ReadableStore, keys: pd.Series) -> DecodedSegments:
    """Decode `keys` from their source files, skipping files that are missing or have changed."""
    rows = _check_source_files(store, keys.drop_duplicates())
    rows = rows[rows["stat_signature"] != ""]
    return _decode_rows(np.arange(len(rows)), rows, store.path)


def locate_source_audio(store: ReadableStore, keys: pd.Series) -> dict[str, WaveformOpener]:
    """Return an opener of the whole channel for each of `keys` whose source file is unchanged."""
    rows = _check_source_files(store, keys)
    rows = rows[rows["stat_signature"] != ""]
    scratch_directory = _get_scratch_directory(store)
    return {
        location.key: partial(open_source_audio, location, scratch_directory)
        for location in _iter_locations(np.arange(len(rows)), rows)
    }


def locate_stored_audio(store: ReadableStore, keys: pd.Series) -> dict[str, WaveformOpener]:
    """Return an opener for each of `keys` whose audio is kept in a feature set."""
    stored_audio, _ = _find_stored_audio(store, keys, np.arange(len(keys)))
    scratch_directory = _get_scratch_directory(store)
    return {
        keys.iloc[audio.key_index]: partial(_open_stored_audio, audio, scratch_directory)
        for audio in stored_audio
    }


def read_segment_samples(store: ReadableStore, keys: pd.Series) -> np.ndarray:
    """Return the samples of the first of `keys`."""
    with closing(iter_segment_audio(store, keys, np.zeros(1, int))) as decoded_segments:
        location, waveform = next(decoded_segments)
        if isinstance(waveform, AudioError):
            raise make_unusable_audio_error(store, location.key, waveform)
        return waveform.read(waveform.clamp_spans(spans.parse_spans(location.spans)))


def validate_audio_available(store: ReadableStore, keys: pd.Series) -> None:
    """Raise SourceError unless the audio of all `keys` can be loaded."""
    unstored_keys = _select_unstored_keys(store, keys.drop_duplicates())
    if len(unstored_keys):
        _require_source_rows(store, unstored_keys)


def select_available_keys(store: ReadableStore, keys: pd.Series) -> pd.Series:
    """Return the distinct `keys` whose audio can be loaded."""
    keys = keys.drop_duplicates()
    unstored_keys = _select_unstored_keys(store, keys)
    rows = _check_source_files(store, unstored_keys)
    keys_with_files = rows["key"][rows["stat_signature"] != ""]
    return keys[~is_in(keys, unstored_keys) | is_in(keys, keys_with_files)]


def make_unusable_audio_error(store: ReadableStore, key: str, reason: object) -> SourceError:
    segment_id = store.segments["id"][store.segments["key"] == key].iloc[0]
    return SourceError(f"Cannot use the audio of the segment {segment_id!r}: {reason}.")


def _get_scratch_directory(store: ReadableStore) -> Path | None:
    return None if is_read_only(store.path) else store.path


def _find_stored_audio(
    store: ReadableStore, keys: pd.Series, key_indices: np.ndarray
) -> tuple[list[_StoredAudio], np.ndarray]:
    """Split `key_indices` into those whose audio is in a feature set, and the others."""
    distinct_keys = store.segments["key"].drop_duplicates()
    positions = distinct_keys.index.to_numpy()[pd.Index(distinct_keys).get_indexer(keys)]
    stored_audio = []
    for spec in store.specs:
        features = store.get_features_by_spec(spec)
        stored_mask = features.covered("audio")[positions[key_indices]]
        stored_audio += [
            _StoredAudio(index, features, positions[index]) for index in key_indices[stored_mask]
        ]
        key_indices = key_indices[~stored_mask]
    return stored_audio, key_indices


def _select_unstored_keys(store: ReadableStore, keys: pd.Series) -> pd.Series:
    _, unstored_indices = _find_stored_audio(store, keys, np.arange(len(keys)))
    return keys.iloc[unstored_indices]


@contextmanager
def _open_stored_audio(audio: _StoredAudio, scratch_directory: Path | None) -> Iterator[Waveform]:
    with closing(Waveform(scratch_directory)) as waveform:
        for chunk_index in range(audio.features.count_chunks(audio.position, "audio")):
            waveform.append_samples(audio.features.read_array(audio.position, "audio", chunk_index))
        yield waveform


def _decode_rows(
    key_indices: np.ndarray, rows: pd.DataFrame, scratch_directory: Path | None
) -> DecodedSegments:
    return decode_segments(_iter_locations(key_indices, rows), scratch_directory)


def _iter_locations(key_indices: np.ndarray, rows: pd.DataFrame) -> Iterator[SegmentLocation]:
    return (
        SegmentLocation(
            key_index,
            row.key,
            row.spans,
            row.channel,
            Recording(row.path, row.member),
            row.digest,
            row.stat_signature,
        )
        for key_index, row in zip(key_indices, rows.itertuples(), strict=True)
    )


def _check_source_files(store: ReadableStore, keys: pd.Series) -> pd.DataFrame:
    """Return the catalog rows of `keys`, with two more columns.

    A row has a `stat_signature` if its file matches the recorded digest, and otherwise an `error`.
    """
    rows = Catalog(store.path).get_rows()
    rows = rows[is_in(rows["key"], keys)]
    fingerprints_by_track = _fingerprint_source_files(store, rows)
    stat_signatures = []
    errors = []
    for path, member, digest in rows[["path", "member", "digest"]].itertuples(index=False):
        track = spans.get_track_from_digest(digest)
        fingerprint = fingerprints_by_track[track][Recording(path, member)]
        stat_signature = error = ""
        if isinstance(fingerprint, AudioError):
            error = str(fingerprint)
        elif fingerprint.digest != digest:
            error = "its content has changed, or its timing"
        else:
            stat_signature = fingerprint.stat_signature
        stat_signatures.append(stat_signature)
        errors.append(error)
    return rows.assign(stat_signature=stat_signatures, error=errors)


def _fingerprint_source_files(
    store: ReadableStore, rows: pd.DataFrame
) -> dict[int, dict[Recording, Fingerprint | AudioError]]:
    """Return the current fingerprint of each recording in `rows`, by audio track."""
    fingerprints_by_track: dict[int, dict[Recording, Fingerprint | AudioError]] = defaultdict(dict)
    tracks = rows["digest"].map(spans.get_track_from_digest)
    for (source_id, track), source_rows in rows.groupby(["source", tracks]):
        record = store.sources[source_id]
        selected_track = track if record["options"].get("track") else None
        cache = FingerprintCache(store.path, make_cache_key(record["location"], selected_track))
        fingerprints_by_track[track] |= cache.get_or_compute(
            list_unique_recordings(source_rows),
            partial(
                compute_fingerprint, scratch_directory=_get_scratch_directory(store), track=track
            ),
        )
    return fingerprints_by_track


def _require_source_rows(store: ReadableStore, keys: pd.Series) -> pd.DataFrame:
    """Return, for each key, a catalog row whose file is unchanged. Raises SourceError."""
    rows = _check_source_files(store, keys)
    valid_rows = rows[rows["stat_signature"] != ""].drop_duplicates("key")
    valid_rows = valid_rows.set_index("key", drop=False)
    unavailable_rows = rows[~is_in(rows["key"], valid_rows.index)]
    if unavailable_rows.empty:
        return valid_rows.loc[keys]

    example = unavailable_rows.iloc[0]
    record = store.sources[example["source"]]
    name = record["name"]
    if not record["location"]:
        exclusion = format_option("where", f"source != {name}")
        raise SourceError(
            f"The source {name!r} consists of uploads or a stream, and its audio was not kept. "
            f"Exclude it with {exclusion}, or add it again and keep its audio."
        )
    segment_count = format_count(unavailable_rows["key"].nunique(), "segment")
    raise SourceError(
        f"The audio of {segment_count} is not as the store recorded it, such as "
        f"{Recording(example['path'], example['member'])}: {example['error']}. "
        f"To relink moved audio, repeat the extract command of the source {name!r} with its new "
        f"path and {format_option('name', name)}, which encodes nothing again."
    )
