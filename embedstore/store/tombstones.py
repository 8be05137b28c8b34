"""Tombstones: hashes of forgotten speakers and their audio, which `extract` must not add again."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypedDict

import pandas as pd

from embedstore.audio.spans import RETIMED_DIGEST_SUFFIX
from embedstore.errors import StoreError
from embedstore.option_names import format_command
from embedstore.store import storage
from embedstore.text import get_unicode_variants

TOMBSTONE_DIRECTORY = "forgotten"


class _Tombstone(TypedDict):
    """The content of `marks-*.json`. Every value is a tombstone hash."""

    speaker: str
    audio: list[str]  # of segment keys and recording digests


def compute_tombstone_hash(text: str) -> str:
    return hashlib.sha256(f"forgotten|{text}".encode()).hexdigest()[:32]


def write_tombstone(
    store: Path, speaker: str, keys: Iterable[str], recording_digests: Iterable[str]
) -> None:
    """`keys` and `recording_digests` identify the audio that contained only `speaker`."""
    digests = {digest.removesuffix(RETIMED_DIGEST_SUFFIX) for digest in recording_digests}
    tombstone = _Tombstone(
        speaker=compute_tombstone_hash(speaker),
        audio=sorted(map(compute_tombstone_hash, {*keys, *digests})),
    )
    storage.publish_json(store / TOMBSTONE_DIRECTORY, "marks", tombstone, indent=None)


def has_tombstone(store: Path, speaker: str) -> bool:
    return bool(_find_tombstone_paths(store, speaker))


def remove_tombstones(store: Path, speaker: str) -> bool:
    """Delete the tombstones of `speaker`, and return whether there were any."""
    paths = _find_tombstone_paths(store, speaker)
    for path in paths:
        storage.delete_published(path)
    return bool(paths)


def find_forgotten_rows(store: Path, rows: pd.DataFrame) -> pd.Series:
    """Return a mask of the `rows` whose `speaker`, `key` or `digest` has a tombstone."""
    forgotten_mask = pd.Series(False, rows.index)
    hashes: set[str] = set()
    for tombstone in _read_tombstones(store).values():
        hashes.update([tombstone["speaker"], *tombstone["audio"]])
    if hashes:
        for column in ("speaker", "key", "digest"):
            forgotten_mask |= rows[column].isin(_select_forgotten_values(rows[column], hashes))
    return forgotten_mask


def redact_training_record(record: dict[str, Any], identifiers: set[str]) -> dict[str, Any]:
    """Replace `identifiers` with their hashes in a fine-tuned encoder's speakers and keys.

    They are not dropped, because the encoder has still been trained on them.
    """
    redacted_record = dict(record)
    for field in ("speakers", "keys"):
        if not identifiers.isdisjoint(record.get(field, ())):
            redacted_record[field] = sorted(
                compute_tombstone_hash(value) if value in identifiers else value
                for value in record[field]
            )
    return redacted_record


def _select_forgotten_values(column: pd.Series, hashes: set[str]) -> pd.Series:
    values = column.drop_duplicates().reset_index(drop=True)
    candidates = [values]
    # A tombstone may predate the retiming of a digest, or the NFC normalisation of an id.
    for variants in (values.str.removesuffix(RETIMED_DIGEST_SUFFIX), values.str.normalize("NFD")):
        candidates.append(variants[variants != values])
    spellings = pd.concat(candidates)  # indexed like `values`
    return values.loc[spellings.index[spellings.map(compute_tombstone_hash).isin(hashes)]]


def _find_tombstone_paths(store: Path, speaker: str) -> list[Path]:
    hashes = set(map(compute_tombstone_hash, get_unicode_variants(speaker)))
    tombstones = _read_tombstones(store)
    return [path for path, tombstone in tombstones.items() if tombstone["speaker"] in hashes]


def _read_tombstones(store: Path) -> dict[Path, _Tombstone]:
    directory = store / TOMBSTONE_DIRECTORY
    tombstones, invalid_paths = storage.read_verified_json(directory)
    invalid_paths += storage.find_lost_files(directory)
    if invalid_paths:
        raise StoreError(
            f"{invalid_paths[0]} is corrupt or missing, so a forgotten speaker could be added "
            "again. Restore it from a backup. Or delete it, run "
            f"{format_command('verify', accept_losses=True)}, and repeat your forget commands."
        )
    return tombstones
