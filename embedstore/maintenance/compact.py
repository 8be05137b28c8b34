"""`compact`: merge a store's files, convert their format, and drop unreferenced vectors."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import pandas as pd

from embedstore.errors import StoreError
from embedstore.maintenance.results import CompactResult, StoreSize
from embedstore.message_log import MessageLog
from embedstore.option_names import format_command
from embedstore.paths import PathLike
from embedstore.progress import track_progress
from embedstore.store import layout, leases, storage
from embedstore.store.catalog import VECTOR_KEY_COLUMNS, Catalog, validate_no_lost_deltas
from embedstore.store.part_writer import PartSelection, merge_parts
from embedstore.store.parts import (
    FeaturePart,
    detect_latest_format,
    get_part_format,
    make_part_stem,
    validate_format,
)

_MAX_MERGED_ROWS = 8192
_MAX_MERGED_BYTES = 1 << 30

type MergeBatch = list[PartSelection]  # the inputs of one new part


@leases.with_writer_lease
def compact(store: PathLike, *, format: str | None = None) -> CompactResult:
    """Merge a store's small parts and catalog files, and drop the vectors that no segment uses.

    It is safe to run while other processes read or write the store.

    Parameters
    ----------
    store : str or path-like
        The store's directory.
    format : {"zarr", "hdf5"}, optional
        Convert all parts to this file format. By default, to that of the newest part.

    Returns
    -------
    CompactResult
        The number of parts and bytes before and after.

    Raises
    ------
    StoreError
        If a part is corrupt or missing, in which case compaction stops there, or if the store has
        vectors but no catalog.
    UsageError
        If `format` is unknown.
    """
    validate_format(format)
    store_path = layout.resolve_existing_store(store)
    layout.validate_deletable(store_path / "features")
    notes = MessageLog()
    size_before = _measure_size(store_path)
    if size_before["parts"] and not storage.list_names(store_path / "catalog"):
        _validate_catalog_not_lost(store_path)
        notes.warn("The store has no segments yet, so nothing was changed.")
        size_after = size_before
    else:
        is_catalog_complete = compact_store(store_path, format)
        if not is_catalog_complete:
            notes.warn(
                "Part of the catalog is missing, so nothing was dropped. "
                f"Run {format_command('verify')}."
            )
        size_after = _measure_size(store_path)
    return {
        "before": size_before,
        "after": size_after,
        "format": detect_latest_format(store_path),
        "notes": list(notes),
    }


def compact_store(store: Path, format: str | None = None, *, purge: bool = False) -> bool:
    """Compact `store`, and return whether its catalog is complete.

    Only a complete catalog proves that a vector is unreferenced, so otherwise none is dropped.
    With `purge`, all unreferenced data is deleted, and other parts are left as they are.
    """
    while True:
        catalog = Catalog(store)
        lost_deltas = catalog.find_lost_deltas()
        if purge:
            validate_no_lost_deltas(lost_deltas)
        batch_count = _compact_parts(store, catalog, format, purge, keep_history=bool(lost_deltas))
        # A purge repeats until it finds nothing, since a writer may have merged a part meanwhile.
        if not (purge and batch_count):
            break
    # The catalog is compacted last, because its history identifies the unreferenced vectors.
    if not lost_deltas:
        catalog.compact_deltas(purge)
    _delete_leftover_files(store, 0 if purge else storage.STALE_TEMP_SECONDS)
    return not lost_deltas


def _validate_catalog_not_lost(store: Path) -> None:
    if not (store / "catalog").is_dir() or Catalog(store).find_lost_deltas():
        raise StoreError(
            f"{store} has vectors but no catalog, so it is unknown which of them are in use. "
            "Finish copying the store, or repeat your extract commands, which encode nothing again."
        )


def _compact_parts(
    store: Path, catalog: Catalog, format: str | None, purge: bool, keep_history: bool
) -> int:
    """Rewrite the parts of every feature set, and return the number of batches."""
    historical_keys = pd.Index(catalog.get_historical_keys()).unique()
    live_keys = historical_keys if keep_history else _get_live_keys(catalog)
    target_format = format or detect_latest_format(store)
    batch_count = 0
    for directory in layout.list_parts_directories(store):
        selections = []
        for part in _open_parts(directory, ignore_lost=purge):
            keys = part.hex_keys
            keep_mask = live_keys.get_indexer(keys) >= 0
            if not purge:
                # An unknown key's row may be about to be written, or be in a lost delta.
                keep_mask |= historical_keys.get_indexer(keys) < 0
            selections.append(PartSelection(part, keep_mask))
        batches = _plan_purge(selections) if purge else _plan_merges(selections, target_format)
        with track_progress("Compacting", len(batches), "parts") as advance:
            for batch in batches:
                batch_format = get_part_format(batch[0].part.path) if purge else target_format
                if _publish_merged_part(batch, batch_format):
                    _delete_merged_parts(store, catalog, batch)
                advance(1)
        batch_count += len(batches)
    return batch_count


def _get_live_keys(catalog: Catalog) -> pd.Index:
    rows = catalog.get_rows()
    return pd.Index(pd.concat([rows[name] for name in VECTOR_KEY_COLUMNS])).unique()


def _open_parts(directory: Path, ignore_lost: bool) -> list[FeaturePart]:
    paths, lost_paths = storage.list_published(directory)
    lost_paths += storage.find_lost_files(directory)
    if lost_paths and not ignore_lost:
        raise _make_invalid_part_error(lost_paths[0])
    parts = []
    for path in paths:
        try:
            parts.append(FeaturePart.from_path(path))
        except StoreError:
            if path.exists():
                raise _make_invalid_part_error(path) from None
            return _open_parts(directory, ignore_lost)  # a writer has just merged it
    return parts


def _plan_purge(selections: Sequence[PartSelection]) -> list[MergeBatch]:
    return [[selection] for selection in selections if not selection.keep_mask.all()]


def _plan_merges(selections: Sequence[PartSelection], format: str) -> list[MergeBatch]:
    """Return the batches whose rewriting merges parts, drops rows or updates the format."""
    selections_by_arrays: dict[frozenset[str], list[PartSelection]] = defaultdict(list)
    for selection in selections:
        selections_by_arrays[selection.part.array_names].append(selection)
    batches = []
    for compatible_selections in selections_by_arrays.values():
        for batch in _split_by_size(compatible_selections):
            part, keep_mask = batch[0]
            has_current_format = bool(part.checksums) and get_part_format(part.path) == format
            if len(batch) > 1 or not keep_mask.all() or not has_current_format:
                batches.append(batch)
    return batches


def _split_by_size(selections: Sequence[PartSelection]) -> Iterator[MergeBatch]:
    batch: MergeBatch = []
    batch_rows = 0
    batch_bytes = 0.0
    for selection in selections:
        row_count = selection.keep_mask.sum()
        byte_count = selection.keep_mask.mean() * selection.part.nbytes
        if batch and (
            batch_rows + row_count > _MAX_MERGED_ROWS
            or batch_bytes + byte_count > _MAX_MERGED_BYTES
        ):
            yield batch
            batch = []
            batch_rows = 0
            batch_bytes = 0.0
        batch.append(selection)
        batch_rows += row_count
        batch_bytes += byte_count
    yield batch


def _publish_merged_part(batch: MergeBatch, format: str) -> bool:
    """Publish the selected rows, if any. Return False if a writer merged an input first."""
    try:
        for part, _ in batch:  # merging would give a corrupt part's data a valid checksum
            if not storage.is_intact(part.path) and part.path.exists():
                raise _make_invalid_part_error(part.path)
        if any(keep_mask.any() for _, keep_mask in batch):
            merge_parts(batch, format)
    except FileNotFoundError:
        if all(part.path.exists() for part, _ in batch):
            raise
        return False
    return True


def _delete_merged_parts(store: Path, catalog: Catalog, batch: MergeBatch) -> None:
    """Delete the batch's parts, except those with a dropped key that is in use again."""
    with ExitStack() as stack:
        staged_paths = [stack.enter_context(storage.stage_deletion(part.path)) for part, _ in batch]
        if storage.list_published(catalog.directory).present == catalog.delta_paths:
            return
        # Since `catalog` was read, a source may have listed a dropped key and reused its vectors.
        live_keys = _get_live_keys(Catalog(store))
        for staged_path, (part, keep_mask) in zip(staged_paths, batch, strict=True):
            dropped_keys = part.hex_keys[~keep_mask]
            if staged_path.exists() and (live_keys.get_indexer(dropped_keys) >= 0).any():
                stem = make_part_stem(part.array_names, part.frame_layers)
                storage.publish_file(staged_path, stem, part.path.suffix)


def _delete_leftover_files(store: Path, min_age_seconds: float) -> None:
    """Delete temporary files of at least `min_age_seconds`, and all quarantined parts."""
    for directory, subdirectories, _ in os.walk(store):
        storage.delete_stale_temp_files(Path(directory), min_age_seconds)
        subdirectories[:] = [
            name
            for name in subdirectories
            if not name.startswith(".") and not name.endswith(".zarr")
        ]
    for path in store.glob(f"features/*/parts/*{storage.CORRUPT_SUFFIX}"):
        storage.delete_published(path)


def _make_invalid_part_error(path: Path) -> StoreError:
    return StoreError(
        f"The part {path} is corrupt or missing. Run {format_command('verify', repair=True)} first."
    )


def _measure_size(store: Path) -> StoreSize:
    directories = store.glob("features/*/parts")
    part_count = sum(len(storage.list_published(directory).present) for directory in directories)
    return {"parts": part_count, "bytes": storage.compute_size(store)}
