"""Nested cross-validation plans: outer folds for scoring, and inner folds for model selection."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd

from embedstore.errors import UsageError
from embedstore.heads.evaluation import predefined_splits
from embedstore.heads.evaluation.dataset import LabeledDataset
from embedstore.heads.evaluation.predefined_splits import HoldoutRows
from embedstore.heads.evaluation.stratification import StratifiedSplitter
from embedstore.message_log import MessageLog, format_count, format_values
from embedstore.option_names import format_option
from embedstore.store.segments import resolve_column_name

_INNER_FOLD_COUNT = 4
# The other outer folds serve as the inner folds if their number is in this range.
_REUSED_FOLD_COUNTS = range(3, 8)
_MIN_BLOCK_COUNT = 3  # speakers or segments: one each for training, validation and testing
_MAX_REPEAT_COUNT = 100
_RATIOS = re.compile(r"\d{1,9}(\.\d+)?(:\d{1,9}(\.\d+)?){1,2}")

# For each inner fold: the index of its fit in `CVPlan.fits`, and its validation rows.
InnerFolds = tuple[tuple[int, np.ndarray], ...]


@dataclass(frozen=True)
class FitRows:
    """One training set, and the sorted rows that its models score."""

    train_rows: np.ndarray
    scored_rows: np.ndarray


@dataclass(frozen=True)
class OuterFold:
    """A test set, and the fits that select and train its model. None trains on a test row."""

    name: str
    fit_index: int  # in `CVPlan.fits`
    test_rows: np.ndarray
    inner_folds: InnerFolds
    repeat_index: int = 0

    @property
    def fit_indices(self) -> list[int]:
        return [self.fit_index, *(fit_index for fit_index, _ in self.inner_folds)]

    @property
    def validation_rows(self) -> np.ndarray:
        return np.concatenate([rows for _, rows in self.inner_folds])


@dataclass(frozen=True)
class CVPlan:
    """All the folds of an experiment. Folds with the same training set share one of `fits`."""

    fits: list[FitRows]
    outer_folds: list[OuterFold]  # of all repeats, in order
    final_fold: OuterFold  # selects and trains the saved model; it has no test rows
    description: str  # stored as `folds` in the result, where reports and `forget` parse it
    # Left out of a predefined split, because their speaker's audio is also in another part.
    copied_rows: np.ndarray = field(default_factory=lambda: np.empty(0, int))

    @property
    def first_repeat_folds(self) -> list[OuterFold]:
        return [fold for fold in self.outer_folds if fold.repeat_index == 0]

    @property
    def repeat_count(self) -> int:
        return self.outer_folds[-1].repeat_index + 1

    def get_train_rows(self, fold: OuterFold) -> np.ndarray:
        return self.fits[fold.fit_index].train_rows


class _OuterSplit(NamedTuple):
    """A single split, or the test rows of each named fold of the first repeat."""

    rows: HoldoutRows | dict[str, np.ndarray]
    description: str
    copied_rows: np.ndarray = np.empty(0, int)


def is_fold_count(folds: int | str) -> bool:
    return bool(re.fullmatch(r"\d{1,9}", str(folds).strip()))


def is_fold_column(folds: int | str) -> bool:
    text = str(folds).strip().lower()
    return not (is_fold_count(text) or text == "loso" or _RATIOS.fullmatch(text))


def build_cv_plan(
    dataset: LabeledDataset,
    split: str,
    folds: int | str,
    seed: int,
    notes: MessageLog,
    *,
    stratify: str | None = None,
    seen_speakers: Sequence[str] = (),
    repeats: int = 1,
    is_test: pd.Series | None = None,
) -> CVPlan:
    """Plan the folds of `dataset`, keeping apart what `split` names: speakers or segments.

    `folds` is a count, `loso`, ratios such as `8:1:1`, or a column. `is_test`, each row's value of
    `test_where`, overrides it. The encoder was fine-tuned on `seen_speakers`, so they are in every
    training set and never scored.
    """
    _validate_split_options(split, folds, repeats)
    splitter = StratifiedSplitter(dataset, split, seed, stratify)
    seen_groups = dataset.group_indices[dataset.segments["speaker"].isin(seen_speakers)]
    is_seen = np.isin(dataset.group_indices, seen_groups)
    unseen_rows = np.flatnonzero(~is_seen)
    if not len(unseen_rows):
        raise UsageError("The encoder was tuned on every selected speaker, so none is unseen.")

    folds_text = str(folds).strip().lower()
    if is_test is not None:
        outer_split = _split_by_test_mask(dataset, is_test, is_seen, notes)
    elif is_fold_column(folds):
        outer_split = _split_by_column(dataset, str(folds), is_seen, split, notes)
    elif _RATIOS.fullmatch(folds_text):
        outer_split = _split_by_ratios(splitter, unseen_rows, folds_text, split)
    else:
        outer_split = _split_into_folds(splitter, unseen_rows, folds_text, split)

    copied_rows = outer_split.copied_rows
    builder = _FoldBuilder(splitter, np.setdiff1d(np.flatnonzero(is_seen), copied_rows))
    if isinstance(outer_split.rows, HoldoutRows):
        fold = builder.build_holdout_fold(outer_split.rows)
        outer_folds = [fold]
        final_fold = OuterFold("final", fold.fit_index, fold.test_rows[:0], fold.inner_folds)
    else:
        outer_folds = builder.build_outer_folds(outer_split.rows, repeat_index=0)
        final_fold = builder.build_final_fold(outer_folds)
        for repeat_index in range(1, repeats):
            partition = splitter.split_into_folds(unseen_rows, len(outer_split.rows))
            outer_folds += builder.build_outer_folds(partition, repeat_index)
    plan = CVPlan(builder.fits, outer_folds, final_fold, outer_split.description, copied_rows)
    _validate_class_coverage(dataset, plan, split, notes)
    return plan


def _validate_split_options(split: str, folds: int | str, repeats: int) -> None:
    if split not in ("speaker", "segment"):
        raise UsageError(f"Unknown {format_option('split', split)}. Use speaker or segment.")
    if not 1 <= repeats <= _MAX_REPEAT_COUNT:
        raise UsageError(
            f"{format_option('repeats')} must be from 1 to {_MAX_REPEAT_COUNT}, not {repeats}."
        )
    if repeats > 1 and not is_fold_count(folds):
        raise UsageError(
            f"{format_option('repeats')} needs a number of folds, such as "
            f"{format_option('folds', 5)}, not {folds}."
        )


def _split_by_test_mask(
    dataset: LabeledDataset, is_test: pd.Series, is_seen: np.ndarray, notes: MessageLog
) -> _OuterSplit:
    parts = [np.flatnonzero(is_test.eq(value).fillna(False)) for value in (False, True)]
    copied_rows = predefined_splits.find_copied_rows(dataset, parts)
    if is_seen[np.setdiff1d(parts[1], copied_rows)].any():
        option = format_option("test_where")
        raise UsageError(
            f"The encoder was tuned on speakers who meet {option}, so they are not held out. Tune "
            f"it with the same {option}, or use the pretrained encoder."
        )
    unseen_rows = np.flatnonzero(~is_seen)
    holdout = predefined_splits.split_by_test_mask(dataset, is_test, unseen_rows, notes)
    holdout = predefined_splits.exclude_from_holdout(holdout, copied_rows)
    return _OuterSplit(holdout, "a chosen test set", copied_rows)


def _split_by_column(
    dataset: LabeledDataset, column: str, is_seen: np.ndarray, split: str, notes: MessageLog
) -> _OuterSplit:
    column_name = resolve_column_name(dataset.segments, column)
    partition = predefined_splits.partition_rows_by_column(
        dataset, column_name, np.flatnonzero(~is_seen), split, notes
    )
    description = f"the column {column_name}"
    holdout = predefined_splits.infer_holdout_split(partition, column_name, notes)
    copied_rows = np.empty(0, int)
    if split == "speaker":
        copied_rows = predefined_splits.find_copied_rows(dataset, holdout or partition.values())
    if holdout:
        holdout = predefined_splits.exclude_from_holdout(holdout, copied_rows)
        return _OuterSplit(holdout, description, copied_rows)
    if is_seen.any():  # then no value of the column is entirely held out
        description += ", with the encoder's own speakers always in training"
    partition = predefined_splits.exclude_from_partition(partition, copied_rows)
    return _OuterSplit(partition, description, copied_rows)


def _split_by_ratios(
    splitter: StratifiedSplitter, rows: np.ndarray, ratios_text: str, split: str
) -> _OuterSplit:
    ratios = [float(ratio) for ratio in ratios_text.split(":")]
    parts = splitter.split_by_ratios(rows, ratios) if min(ratios) > 0 else []
    if not parts or not all(map(len, parts)):
        raise UsageError(
            f"There are too few {split}s to fill each part of "
            f"{format_option('folds', ratios_text)}."
        )
    validation_rows = parts[1] if len(parts) == 3 else rows[:0]
    return _OuterSplit(HoldoutRows(parts[0], validation_rows, parts[-1]), ratios_text)


def _split_into_folds(
    splitter: StratifiedSplitter, rows: np.ndarray, folds_text: str, split: str
) -> _OuterSplit:
    is_loso = folds_text == "loso"
    if is_loso and split == "segment":
        raise UsageError(
            f"{format_option('folds', 'loso')} leaves one speaker out, so it needs "
            f"{format_option('split', 'speaker')}."
        )
    block_count = splitter.count_blocks(rows)
    fold_count = block_count if is_loso else int(folds_text)
    min_block_count = max(fold_count, _MIN_BLOCK_COUNT)
    if fold_count < 2 or block_count < min_block_count:
        raise UsageError(
            f"{max(fold_count, 2)} folds need at least {min_block_count} {split}s to score, and "
            f"there are {block_count} (ids that share audio count as one). "
            f"{format_option('folds')} takes 2 or more, or loso; model selection needs "
            f"{_MIN_BLOCK_COUNT} {split}s."
        )
    description = "leave one speaker out" if is_loso else f"{fold_count} folds"
    return _OuterSplit(splitter.split_into_folds(rows, fold_count), description)


class _FoldBuilder:
    """Builds folds and collects their `fits`, so that each distinct training set is fitted once."""

    def __init__(self, splitter: StratifiedSplitter, training_only_rows: np.ndarray) -> None:
        self.fits: list[FitRows] = []
        self._splitter = splitter
        self._training_only_rows = training_only_rows
        self._fit_indices_by_train_rows: dict[bytes, int] = {}

    def build_holdout_fold(self, holdout: HoldoutRows) -> OuterFold:
        inner_folds: InnerFolds
        if len(holdout.validation):
            inner_folds = ((self._add_fit(holdout.train, holdout.validation), holdout.validation),)
        else:
            inner_folds = self._build_inner_folds(holdout.train, self._split_inner(holdout.train))
        fit_index = self._add_fit(holdout.train, holdout.test)
        return OuterFold("test", fit_index, holdout.test, inner_folds)

    def build_outer_folds(
        self, partition: dict[str, np.ndarray], repeat_index: int
    ) -> list[OuterFold]:
        all_rows = np.sort(np.concatenate(list(partition.values())))
        outer_folds = []
        for name, test_rows in partition.items():
            train_rows = np.setdiff1d(all_rows, test_rows, assume_unique=True)
            # With the other folds as inner folds, the fit without folds i and j serves both.
            validation_sets = [rows for other_name, rows in partition.items() if other_name != name]
            if len(validation_sets) not in _REUSED_FOLD_COUNTS:
                validation_sets = self._split_inner(train_rows)
            inner_folds = self._build_inner_folds(train_rows, validation_sets)
            fit_index = self._add_fit(train_rows, test_rows)
            outer_folds.append(OuterFold(name, fit_index, test_rows, inner_folds, repeat_index))
        return outer_folds

    def build_final_fold(self, outer_folds: list[OuterFold]) -> OuterFold:
        """Build a fold that trains on all rows, with `outer_folds` as its inner folds."""
        all_rows = np.sort(np.concatenate([fold.test_rows for fold in outer_folds]))
        no_rows = all_rows[:0]
        inner_folds = tuple((fold.fit_index, fold.test_rows) for fold in outer_folds)
        return OuterFold("final", self._add_fit(all_rows, no_rows), no_rows, inner_folds)

    def _split_inner(self, train_rows: np.ndarray) -> list[np.ndarray]:
        fold_count = min(_INNER_FOLD_COUNT, self._splitter.count_blocks(train_rows))
        if fold_count < 2:
            raise UsageError("A training set has one speaker, and model selection needs two.")
        return self._splitter.split_by_ratios(train_rows, [1] * fold_count)

    def _build_inner_folds(
        self, train_rows: np.ndarray, validation_sets: list[np.ndarray]
    ) -> InnerFolds:
        return tuple(
            (self._add_fit(np.setdiff1d(train_rows, rows, assume_unique=True), rows), rows)
            for rows in validation_sets
        )

    def _add_fit(self, train_rows: np.ndarray, scored_rows: np.ndarray) -> int:
        """Add `scored_rows` to the fit of `train_rows`, which may be new, and return its index."""
        train_rows = np.union1d(train_rows, self._training_only_rows)
        index = self._fit_indices_by_train_rows.setdefault(train_rows.tobytes(), len(self.fits))
        if index == len(self.fits):
            self.fits.append(FitRows(train_rows, scored_rows))
        scored_rows = np.union1d(self.fits[index].scored_rows, scored_rows)
        self.fits[index] = FitRows(train_rows, scored_rows)
        return index


def _validate_class_coverage(
    dataset: LabeledDataset, plan: CVPlan, split: str, notes: MessageLog
) -> None:
    """Require every class in each training set, and at least two classes among the test rows."""
    target = dataset.target
    if not target.classes:
        return
    for fold in plan.outer_folds:
        untrained_classes = np.setdiff1d(dataset.y, dataset.y[plan.get_train_rows(fold)])
        if len(untrained_classes):
            class_index = untrained_classes[0]
            speaker_count = dataset.count_speakers(dataset.y == class_index)
            message = (
                f"The class {target.classes[class_index]!r} of {target.name} has "
                f"{format_count(speaker_count, 'speaker')}, and none is left to train on when fold "
                f"{fold.name!r} is scored. Leave the class out with {format_option('where')}, or "
                "add speakers."
            )
            if target.kind == "ordered":
                message += f" If it is a score, pass {format_option('kind', 'numeric')}."
            raise UsageError(message)

    test_rows = np.concatenate([fold.test_rows for fold in plan.outer_folds])
    untested_classes = [target.classes[i] for i in np.setdiff1d(dataset.y, dataset.y[test_rows])]
    if len(untested_classes) == len(target.classes) - 1:
        raise UsageError(f"The test rows hold one class only. Give them more {split}s.")
    if untested_classes:
        notes.warn(f"No test row has the class {format_values(untested_classes)}.")
