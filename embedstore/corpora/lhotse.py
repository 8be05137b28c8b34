"""Lhotse manifests in JSON Lines: recordings with their supervisions, or cuts."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from embedstore import tables
from embedstore.audio.intervals import Interval, merge_intervals
from embedstore.audio.spans import MIX_CHANNEL, format_spans, to_samples
from embedstore.corpora.audio_paths import PathResolver, make_recipe_path_resolver
from embedstore.corpora.listing import (
    MAX_TIME_SECONDS,
    CorpusReader,
    ListingRow,
    ReadOptions,
    SkippedInput,
    SourceListing,
    build_segments,
    make_label_cells,
)
from embedstore.errors import SourceError
from embedstore.message_log import MessageLog
from embedstore.tables.json_records import JsonRecord, parse_json_records
from embedstore.tables.rows import format_cell

_MANIFEST_KIND_PATTERN = re.compile(r"(recordings|supervisions)(?=[^/]*\.jsonl(\.gz)?$)")
_CUT_PATTERN = re.compile(rb'"type":\s*"(Mono|Multi|Mixed|Padding|)Cut"|"supervisions":\s*\[')
_DETECTION_BYTES = 1 << 16


class _ManifestPair(NamedTuple):
    recordings_path: Path
    supervisions_path: Path


def is_supported_source(source: Path) -> bool:
    return bool(_find_manifest_pairs(source) or _find_cut_files(source))


def read_source(source: Path, options: ReadOptions, notes: MessageLog) -> SourceListing:
    if pairs := _find_manifest_pairs(source):
        return _read_supervisions(pairs)
    if cut_paths := _find_cut_files(source):
        return SourceListing(build_segments(row for path in cut_paths for row in _read_cuts(path)))
    raise SourceError(
        f"{source} has no cuts, and no *recordings*.jsonl next to a *supervisions*.jsonl."
    )


def _find_manifest_pairs(source: Path) -> list[_ManifestPair]:
    pairs = set()
    for path in source.glob("[!.]*.jsonl*") if source.is_dir() else [source]:
        if _MANIFEST_KIND_PATTERN.search(path.name):
            pair = _ManifestPair(
                path.with_name(_MANIFEST_KIND_PATTERN.sub("recordings", path.name)),
                path.with_name(_MANIFEST_KIND_PATTERN.sub("supervisions", path.name)),
            )
            if all(map(Path.is_file, pair)):
                pairs.add(pair)
    return sorted(pairs)


def _find_cut_files(source: Path) -> list[Path]:
    paths = sorted(source.glob("[!.]*.json*")) if source.is_dir() else [source]
    return [
        path
        for path in paths
        if tables.get_format_suffix(path) in (".jsonl", ".json")
        and (path == source or "cut" in path.name.lower())
        and _CUT_PATTERN.search(tables.read_file_prefix(path, _DETECTION_BYTES))
    ]


def _read_supervisions(pairs: list[_ManifestPair]) -> SourceListing:
    rows = []
    skipped = []
    for recordings_path, supervisions_path in pairs:
        recordings = {record.get("id"): record for _, record in _read_records(recordings_path)}
        resolve_path = make_recipe_path_resolver(recordings_path.parent)
        for row_number, supervision in _read_records(supervisions_path):
            with _translate_record_errors(supervisions_path, row_number):
                row = _build_row(supervision, recordings[supervision["recording_id"]], resolve_path)
                start, end = _parse_interval(supervision)
            if 0 <= start < end:
                rows.append(row | {"spans": format_spans([(start, end)])})
            else:
                reason = f"{supervision['id']} starts before 0 s, or is empty"
                skipped.append(SkippedInput(row["path"], reason))
    return SourceListing(build_segments(rows), skipped)


def _read_cuts(path: Path) -> list[ListingRow]:
    """Return a row for each supervision, merging its parts from adjacent cuts."""
    resolve_path = make_recipe_path_resolver(path.parent)
    # Cuts can reuse a supervision's id, so the key has more than that.
    row_by_key: dict[tuple[Any, ...], ListingRow] = {}
    intervals_by_key: dict[tuple[Any, ...], list[Interval]] = defaultdict(list)
    for row_number, cut in _read_records(path):
        with _translate_record_errors(path, row_number):
            for supervision, interval in _iter_cut_supervisions(cut):
                key = (
                    cut["recording"]["id"],
                    supervision["id"],
                    str(supervision["channel"]),
                    supervision.get("speaker"),
                )
                row_by_key[key] = _build_row(supervision, cut["recording"], resolve_path)
                intervals_by_key[key].append(interval)
    return [
        row | {"spans": format_spans([interval])}
        for key, row in row_by_key.items()
        for interval in merge_intervals(intervals_by_key[key])
    ]


def _iter_cut_supervisions(cut: JsonRecord) -> Iterator[tuple[JsonRecord, Interval]]:
    """Yield each supervision with the cut's defaults, and its recording interval within the cut."""
    if "recording" not in cut:
        raise SourceError(
            "it is mixed, padded or only features; export the cuts from before that step"
        )
    cut_start, cut_end = _parse_interval(cut)
    whole_cut = {"id": cut["id"], "start": 0, "duration": cut["duration"]}
    for supervision in cut.get("supervisions") or [whole_cut]:
        relative_start, relative_end = _parse_interval(supervision)
        start = max(cut_start + relative_start, cut_start, 0)
        end = min(cut_start + relative_end, cut_end)
        if start < end:
            custom = (cut.get("custom") or {}) | (supervision.get("custom") or {})
            yield {"channel": cut.get("channel", 0), **supervision, "custom": custom}, (start, end)


def _parse_interval(record: JsonRecord) -> Interval:
    start = float(record["start"])
    duration = float(record["duration"])
    if not abs(start) + abs(duration) < MAX_TIME_SECONDS:
        raise ValueError("start or duration")
    return to_samples(start), to_samples(start + duration)


def _build_row(
    supervision: JsonRecord, recording: JsonRecord, resolve_path: PathResolver
) -> ListingRow:
    """Return every cell of a supervision's row except `spans`."""
    if any(transform["name"] != "Resample" for transform in recording.get("transforms") or ()):
        raise SourceError("its recording is transformed (speed, volume), which is not applied here")
    channels = supervision.get("channel", 0)
    channels = channels if isinstance(channels, list) else [channels]
    audio_source = _find_audio_source(recording, channels)
    is_whole_file = len(channels) == len(audio_source["channels"])
    name_suffix = f"-{channels[0]}" if len(recording["sources"]) > 1 else ""

    labels = {name: supervision.get(name) for name in ("gender", "language", "text")}
    labels["supervision"] = supervision["id"]
    labels = labels | (supervision.get("custom") or {})
    label_texts = {
        tables.normalize_column_name(name): format_cell(value) for name, value in labels.items()
    }
    return {
        "name": recording["id"] + name_suffix,
        "path": resolve_path(audio_source["source"]),
        "channel": MIX_CHANNEL if is_whole_file else audio_source["channels"].index(channels[0]),
        "speaker": format_cell(supervision.get("speaker")),
        **make_label_cells(**label_texts),
    }


def _find_audio_source(recording: JsonRecord, channels: list[int]) -> JsonRecord:
    """Return the file that has `channels`, which must be one or all of that file's channels."""
    audio_source = next(
        (source for source in recording["sources"] if channels[0] in source["channels"]), None
    )
    if audio_source is None or (
        len(channels) > 1 and sorted(channels) != sorted(audio_source["channels"])
    ):
        raise SourceError(f"channels {channels} are neither one channel nor all of one file")
    if audio_source["type"] != "file":
        raise SourceError(f"its audio is of type {audio_source['type']!r}; only files are read")
    return audio_source


def _read_records(path: Path) -> Iterator[tuple[int, JsonRecord]]:
    content = tables.read_bytes(path)
    try:
        yield from parse_json_records(content)
    except SourceError as error:
        raise SourceError(f"{path}: {error}.") from error


@contextmanager
def _translate_record_errors(path: Path, row_number: int) -> Iterator[None]:
    """Turn any error from a malformed record into a SourceError that names its row."""
    try:
        yield
    except SourceError as error:
        raise SourceError(f"{path}, row {row_number}: {error}.") from error
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise SourceError(f"{path}, row {row_number}: missing or invalid: {error}.") from error


READER = CorpusReader(is_supported_source, read_source)
