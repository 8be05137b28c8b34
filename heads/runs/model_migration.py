"""Convert a saved model of an earlier format version to the next version, in memory."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from embedstore.errors import StoreError
from embedstore.heads.models.base import ModelArrays
from embedstore.heads.runs.run_directory import FOLDS_FILENAME
from embedstore.segmentation.recipe import SegmentationRecipe
from embedstore.store.catalog import Catalog
from embedstore.store.reader import Store
from embedstore.store.segments import has_only_whole_segments, list_channels

type ModelDocument = dict[str, Any]


def migrate_version_1(
    document: ModelDocument, model_directory: Path, store_path: Path | None
) -> ModelDocument:
    """Add the recipe's channels, track, duration limits and `is_whole`.

    The channels and `is_whole` are recovered from the training segments, if the store at
    `store_path` still contains them all.
    """
    recipe = {
        **document["recipe"],
        **dict.fromkeys(("channels", "track", "shortest", "longest")),
        "is_whole": False,
    }
    folds_path = _find_folds_file(model_directory)
    if folds_path and store_path:
        recipe |= _recover_recipe_fields(Store(store_path), pd.read_parquet(folds_path)["id"])
    return document | {"recipe": recipe}


def migrate_version_2(
    document: ModelDocument, arrays: ModelArrays
) -> tuple[ModelDocument, ModelArrays]:
    """Move the one head, which version 2 describes at the top level, into `members`."""
    member = {name: document[name] for name in ("spec", "input", "head", "setting")}
    member["weight"] = document["sharpness"]
    member_arrays = {f"0/{name}": array for name, array in arrays.items()}
    return document | {"members": [member], "threshold": None}, member_arrays


def add_silence_estimate(
    recipe: SegmentationRecipe, model_directory: Path, store_path: Path | None
) -> SegmentationRecipe:
    """Estimate the `silence` of `recipe`, which versions up to 3 did not record."""
    if not recipe.is_speech:
        return recipe
    speech_fraction = _find_speech_fraction(model_directory, store_path)
    return replace(recipe, silence=recipe.estimate_silence(speech_fraction))


def _find_speech_fraction(model_directory: Path, store_path: Path | None) -> float | None:
    """Return the speech fraction of the model's main source, if its store has recorded one."""
    folds_path = _find_folds_file(model_directory)
    if not (folds_path and store_path):
        return None
    with suppress(StoreError):
        ids = pd.read_parquet(folds_path, columns=["id"])["id"]
        records = Catalog(store_path).sources.values()
        record = max(
            records, key=lambda item: ids.str.startswith(f"{item['name']}/").sum(), default=None
        )
        if record and ids.str.startswith(f"{record['name']}/").any():
            return record.get("speech_share")
    return None


def _find_folds_file(model_directory: Path) -> Path | None:
    # The model of one fine-tuning fold is in a subdirectory of its run.
    for directory in (model_directory, model_directory.parent):
        if (directory / FOLDS_FILENAME).exists():
            return directory / FOLDS_FILENAME
    return None


def _recover_recipe_fields(store: Store, segment_ids: pd.Series) -> dict[str, object]:
    segments = store.segments[store.segments["id"].isin(segment_ids)]
    if segments.empty or len(segments) < len(segment_ids):
        return {}
    fields: dict[str, object] = {"channels": list_channels(segments)}
    source_name = segments["source"].mode()[0]
    source = next(record for record in store.sources.values() if record["name"] == source_name)
    if has_only_whole_segments(segments[segments["source"] == source_name], source["options"]):
        fields |= {"is_whole": True, "window": None, "hop": None}
    return fields
