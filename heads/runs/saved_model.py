"""A trained model on disk: JSON and plain arrays, tied to its feature sets and segmentation."""

import io
import json
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from embedstore import corpora
from embedstore.errors import StoreError, UsageError
from embedstore.heads.analysis.recording_confounds import has_condition_coverage
from embedstore.heads.evaluation.dataset import LabeledDataset
from embedstore.heads.evaluation.priors import ClassPriors, adjust_threshold, describe_priors
from embedstore.heads.evaluation.screening import apply_threshold, validate_screening_fraction
from embedstore.heads.evaluation.target import PredictionTarget
from embedstore.heads.models.base import ModelArrays
from embedstore.heads.models.inputs import HeadInput, load_head_input
from embedstore.heads.results.models import ModelEvaluation
from embedstore.heads.runs import model_migration, ood
from embedstore.heads.runs.prediction_results import ModelContext, Prediction
from embedstore.heads.selection.fitting import predict_head_scores
from embedstore.heads.selection.nested_cv import to_prediction_values
from embedstore.option_names import format_option
from embedstore.paths import STORE_MARKER_FILENAME
from embedstore.segmentation.preparation import SegmentEmbeddings
from embedstore.segmentation.recipe import SegmentationRecipe, SilenceProfile
from embedstore.store import storage
from embedstore.store.conditions import read_conditions
from embedstore.store.feature_sets import FeatureSetSpec
from embedstore.store.reader import Store

MODEL_FORMAT_VERSION = 4
MODEL_FILENAME = "model.json"
MODEL_ARRAYS_FILENAME = "model.npz"
# What these heads store of individual training segments. Other heads store only aggregates.
PARTICIPANT_DATA_BY_HEAD = {
    "knn": "the vectors of the training segments",
    "svm": "the vectors of the training segments",
    "forest": "the labels of a few training segments in each leaf",
}


@dataclass(frozen=True)
class SavedMember:
    """A fitted head on one feature set."""

    spec: FeatureSetSpec
    head_input: HeadInput
    head: str
    setting_index: int  # the selected one of the head's hyperparameter settings
    weight: float  # multiplies the head's scores
    arrays: ModelArrays


@dataclass(frozen=True)
class SavedModel:
    """One head, or an ensemble with one head for each encoder, whose weighted scores are summed."""

    target: PredictionTarget
    members: list[SavedMember]
    per_speaker: bool
    recipe: SegmentationRecipe
    encoder_directory_name: str | None  # of a fine-tuned encoder, relative to the model's directory
    threshold: float | None  # of the unadjusted probability of the positive class
    priors: ClassPriors | None  # None for a numeric target, and in models of version 0.2.0
    ood_ranges: ModelArrays  # of the training audio
    evaluation: ModelEvaluation | None = None  # stored only in an export; a run has its result

    @property
    def audio_members(self) -> list[SavedMember]:
        return [member for member in self.members if not member.spec.is_text]

    @property
    def text_members(self) -> list[SavedMember]:
        """The members that read transcripts. They follow `audio_members` in `members`."""
        return [member for member in self.members if member.spec.is_text]

    def get_encoder_directory(self, model_directory: Path) -> str | None:
        """Return the path of the fine-tuned encoder that is saved with this model, if any."""
        return (
            str(model_directory / self.encoder_directory_name)
            if self.encoder_directory_name
            else None
        )

    def with_prevalence(self, prevalence: float | None) -> "SavedModel":
        """Return this model with its probabilities adjusted to `prevalence`, if that is given."""
        if prevalence is None:
            return self
        validate_screening_fraction(self.target, "prevalence", prevalence)
        if self.priors is None:
            raise UsageError(
                f"{format_option('prevalence')} needs the class frequencies of training, which "
                "this model of an earlier release did not record. Train it again."
            )
        return replace(self, priors=self.priors.with_prevalence(self.target, prevalence))

    def describe_outputs(self) -> ModelContext:
        """Return what a reader needs to interpret the predictions of `decode_prediction`."""
        return {
            "target": self.target.name,
            "threshold": adjust_threshold(self.target, self.priors, self.threshold),
            "assumption": describe_priors(self.target, self.priors),
            "evaluation": self.evaluation,
        }

    def predict_values(
        self, embeddings: Sequence[SegmentEmbeddings], speaker_indices: np.ndarray | None = None
    ) -> np.ndarray:
        """Return class probabilities or numeric predictions, of shape (segments, outputs).

        `embeddings` has one entry for each member. A `per_speaker` model needs `speaker_indices`.
        """
        member_scores = []
        for member, (reader, rows) in zip(self.members, embeddings, strict=True):
            features = load_head_input(member.head_input, reader, rows, speaker_indices)
            scores = predict_head_scores(member.head, member.arrays, features)[member.setting_index]
            member_scores.append(scores * member.weight)
        return to_prediction_values(np.sum(member_scores, axis=0, dtype=float))

    def compute_ood_scores(
        self, embeddings: Sequence[SegmentEmbeddings], conditions: np.ndarray | None
    ) -> pd.DataFrame:
        """Score each segment's distance from the training audio; see `ood.compute_ood_scores`."""
        head_inputs = [member.head_input for member in self.members]
        return ood.compute_ood_scores(self.ood_ranges, head_inputs, embeddings, conditions)

    def decode_prediction(self, values: np.ndarray) -> Prediction:
        """Convert one row of `predict_values` to a prediction.

        The priors change the probabilities and never the class, which is decided as it was scored.
        """
        classes = self.target.classes
        if not classes:
            return {"prediction": float(values[0]), "probabilities": {}}
        adjusted = self.priors.adjust_probabilities(values) if self.priors else values
        probabilities = dict(zip(map(str, classes), adjusted.tolist(), strict=True))
        if self.threshold is not None and self.target.positive is not None:
            values = apply_threshold(values[None], self.target.positive, self.threshold)[0]
        return {"prediction": classes[int(values.argmax())], "probabilities": probabilities}


def compute_training_ranges(
    store: Store, dataset: LabeledDataset, train_rows: np.ndarray, members: Sequence[SavedMember]
) -> ModelArrays:
    """Fit `SavedModel.ood_ranges` to an evenly spaced sample of `train_rows` of `dataset`."""
    stride = 1 + len(train_rows) // ood.MAX_REFERENCE_ROWS
    store_rows = dataset.store_indices[train_rows[::stride]]
    embeddings = [
        SegmentEmbeddings(store.get_features_by_spec(member.spec), store_rows) for member in members
    ]
    conditions = read_conditions(store, store_rows)
    return ood.fit_ood_ranges(
        [member.head_input for member in members],
        embeddings,
        conditions.to_numpy() if has_condition_coverage(conditions) else None,
        dataset.segments["duration"].to_numpy()[train_rows[::stride]],
    )


def save_model(directory: Path, model: SavedModel) -> None:
    """Write `model.npz` and `model.json` to `directory`."""
    for filename, content in serialize_model(model).items():
        storage.write_bytes(directory / filename, content)


def serialize_model(model: SavedModel) -> dict[str, bytes]:
    """Return the content of each file of `model`. The last one marks the model as complete."""
    arrays: dict[str, Any] = dict(model.ood_ranges)
    for index, member in enumerate(model.members):
        arrays |= {f"{index}/{name}": array for name, array in member.arrays.items()}
    array_buffer = io.BytesIO()
    np.savez(array_buffer, allow_pickle=False, **arrays)
    document: dict[str, object] = {
        "version": MODEL_FORMAT_VERSION,
        "target": asdict(model.target),
        "members": [_serialize_member(member) for member in model.members],
        "per_speaker": model.per_speaker,
        # Only the tasks' names are saved; their windows are the corpus reader's.
        "recipe": asdict(model.recipe) | {"tasks": list(model.recipe.tasks)},
        "encoder": model.encoder_directory_name,
        "threshold": model.threshold,
        "priors": model.priors.to_description() if model.priors else None,
    }
    if model.evaluation:
        document["evaluation"] = model.evaluation
    return {
        MODEL_ARRAYS_FILENAME: array_buffer.getvalue(),
        MODEL_FILENAME: storage.serialize_json(document),
    }


def load_model(directory: Path) -> SavedModel:
    """Read a model of any format version. Raises StoreError if it is missing or corrupt."""
    if not directory.is_dir():
        raise StoreError(f"There is no directory {directory}. Runs are in STORE/runs/NAME.")
    try:
        document = json.loads((directory / MODEL_FILENAME).read_bytes())
        version = document["version"]
        if version not in range(1, MODEL_FORMAT_VERSION + 1):
            raise StoreError(f"{directory} was made by a later release. Upgrade embedstore.")
        with np.load(directory / MODEL_ARRAYS_FILENAME, allow_pickle=False) as file:
            arrays = dict(file)
        if version < 2:
            store_path = find_enclosing_store(directory)
            document = model_migration.migrate_version_1(document, directory, store_path)
        if version < 3:
            document, arrays = model_migration.migrate_version_2(document, arrays)
        model = _deserialize_model(document, arrays)
        if version < 4:
            store_path = find_enclosing_store(directory)
            recipe = model_migration.add_silence_estimate(model.recipe, directory, store_path)
            model = replace(model, recipe=recipe)
        return model
    except (FileNotFoundError, NotADirectoryError) as error:
        raise StoreError(
            f"{directory} contains no model. `train` and `finetune` save one; with "
            f"{format_option('folds')}, `finetune` saves one in each fold-N directory."
        ) from error
    except (ValueError, KeyError, TypeError, zipfile.BadZipFile) as error:
        raise StoreError(
            f"The model in {directory} is corrupt ({error}). Train it again."
        ) from error


def list_head_names(document: Mapping[str, Any]) -> list[str | None]:
    """Return each member's head, from a parsed `model.json` of any format version."""
    return [member.get("head") for member in document.get("members", [document])]


def find_enclosing_store(path: Path) -> Path | None:
    """Return the store that contains `path`, or None."""
    for parent in path.parents:
        if (parent / STORE_MARKER_FILENAME).exists():
            return parent
    return None


def _serialize_member(member: SavedMember) -> dict[str, object]:
    return {
        # `extra` is omitted, because it can list a fine-tuned encoder's training speakers.
        "spec": asdict(replace(member.spec, extra={})),
        "input": asdict(member.head_input),
        "head": member.head,
        "setting": member.setting_index,
        "weight": member.weight,
    }


def _deserialize_member(record: Mapping[str, Any], arrays: ModelArrays) -> SavedMember:
    return SavedMember(
        spec=FeatureSetSpec(**record["spec"]),
        head_input=HeadInput(**record["input"] | {"layers": tuple(record["input"]["layers"])}),
        head=record["head"],
        setting_index=record["setting"],
        weight=record["weight"],
        arrays=arrays,
    )


def _deserialize_model(document: Mapping[str, Any], arrays: ModelArrays) -> SavedModel:
    members = []
    for index, record in enumerate(document["members"]):
        prefix = f"{index}/"
        member_arrays = {
            name.removeprefix(prefix): array
            for name, array in arrays.items()
            if name.startswith(prefix)
        }
        members.append(_deserialize_member(record, member_arrays))
    recipe = document["recipe"]
    task_windows = corpora.get_task_windows(recipe["corpus"])
    tasks = {task: task_windows.get(task) for task in recipe["tasks"]}
    silence = SilenceProfile(**recipe["silence"]) if recipe.get("silence") else None
    return SavedModel(
        target=PredictionTarget(**document["target"]),
        members=members,
        per_speaker=document["per_speaker"],
        recipe=SegmentationRecipe(**recipe | {"tasks": tasks, "silence": silence}),
        encoder_directory_name=document["encoder"],
        threshold=document["threshold"],
        evaluation=document.get("evaluation"),
        priors=ClassPriors(**document["priors"]) if document.get("priors") else None,
        ood_ranges={
            name: array for name, array in arrays.items() if name.startswith(ood.RANGE_PREFIX)
        },
    )
