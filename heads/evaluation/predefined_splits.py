"""Splits that the user defines, with a column of folds or roles, or with `test_where`."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd

from embedstore.errors import UsageError
from embedstore.heads.evaluation.dataset import LabeledDataset
from embedstore.message_log import MessageLog, format_count, format_values
from embedstore.option_names import format_command, format_option

_WORDS_BY_ROLE = {
    "train": ("train", "training", "trn", "tr", "learn", "learning", "discovery", "derivation"),
    "validation": ("dev", "devel", "development", "val", "valid", "validation", "tune"),
    "test": ("test", "testing", "tst", "eval", "evaluation", "holdout", "replication"),
}
_ROLES_BY_WORD = {word: role for role, words in _WORDS_BY_ROLE.items() for word in words}
# Words that describe a split, and are implausible as the name of a site.
_UNAMBIGUOUS_WORD = re.compile(
    r"train(ing)?|test(ing)?|exclu\w+|unused|drop(ped)?|ignored?|skip(ped)?|withdr\w+"
)
_FILLER_WORDS = {"set", "split", "part", "partition", "data", "fold"}


class HoldoutRows(NamedTuple):
    """The rows of a single split. Without validation rows, models are selected within `train`."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray


def partition_rows_by_column(
    dataset: LabeledDataset, column_name: str, rows: np.ndarray, split: str, notes: MessageLog
) -> dict[str, np.ndarray]:
    """Group `rows` by their value of a column, leaving out those that have none."""
    column = dataset.segments[column_name].iloc[rows]
    if null_count := int(column.isna().sum()):
        notes.warn(f"Leaving out {format_count(null_count, 'segment')} with no {column_name}.")
        column = column.dropna()
    if split == "speaker" and len(speakers := _find_divided_speakers(dataset, column)):
        raise UsageError(
            f"The column {column_name} puts {format_count(len(speakers), 'speaker')} in more than "
            f"one part: {format_values(speakers)}. Correct it, or pass "
            f"{format_option('split', 'segment')} to accept that."
        )
    partition = {str(value): part.index.to_numpy() for value, part in column.groupby(column)}
    if len(partition) < 2:
        raise UsageError(
            f"The column {column_name} has fewer than two values among the labelled segments."
        )
    return partition


def split_by_test_mask(
    dataset: LabeledDataset, is_test: pd.Series, rows: np.ndarray, notes: MessageLog
) -> HoldoutRows:
    """Split `rows` by `is_test`, the value of `test_where`, leaving out rows where it is null."""
    option = format_option("test_where")
    if null_count := int(is_test.iloc[rows].isna().sum()):
        notes.warn(
            f"Leaving out {format_count(null_count, 'segment')} for which {option} depends on a "
            "missing value."
        )
    if len(speakers := _find_divided_speakers(dataset, is_test.dropna())):
        raise UsageError(
            f"{option} puts {format_count(len(speakers), 'speaker')} in both "
            f"training and test: {format_values(speakers)}. The model would be tested on its "
            "training speakers. Change the condition, or leave those speakers out with "
            f"{format_option('where')}."
        )
    test_mask = is_test.iloc[rows].dropna().astype(bool)
    if not test_mask.any():
        raise UsageError(f"{option} leaves no labelled segment to test.")
    if test_mask.all():
        raise UsageError(f"{option} leaves no labelled segment to train on.")
    return HoldoutRows(
        train=test_mask.index[~test_mask].to_numpy(),
        validation=rows[:0],
        test=test_mask.index[test_mask].to_numpy(),
    )


def infer_holdout_split(
    partition: dict[str, np.ndarray], column_name: str, notes: MessageLog
) -> HoldoutRows | None:
    """Read the keys of `partition` as train, dev and test; or return None if they name folds."""
    words_by_value = {value: _split_into_words(value) for value in partition}
    roles = {value: _ROLES_BY_WORD.get(" ".join(words)) for value, words in words_by_value.items()}
    unknown_values = [value for value, role in roles.items() if role is None]
    all_words = [word for words in words_by_value.values() for word in words]
    # One role is weak evidence: a site may be named TR or Val, and folds test1 to test5.
    has_several_roles = len({_ROLES_BY_WORD.get(word) for word in all_words} - {None}) > 1
    has_unambiguous_word = any(_UNAMBIGUOUS_WORD.fullmatch(word) for word in all_words)
    is_holdout = has_several_roles or (has_unambiguous_word and unknown_values)
    if column_name == "speaker" or not is_holdout:
        return None
    if unknown_values:
        example = max(
            unknown_values, key=lambda value: bool(_UNAMBIGUOUS_WORD.fullmatch(value.lower()))
        )
        example_filter = f"{column_name} != '{example}'"
        raise UsageError(
            f"The column {column_name} seems to say which rows to train on, test or leave out, and "
            f"holds {format_values(unknown_values)}. As folds, its values would have models "
            "trained on the test speakers. Rename each to train, dev or test with "
            f"{format_command('label')}, or leave its rows out, as with "
            f"{format_option('where', example_filter)}."
        )

    def collect_rows(role: str) -> np.ndarray:
        parts = [rows for value, rows in partition.items() if roles[value] == role]
        return np.sort(np.concatenate([np.empty(0, int), *parts]))

    holdout = HoldoutRows(collect_rows("train"), collect_rows("validation"), collect_rows("test"))
    if not len(holdout.train):
        raise UsageError(
            f"The column {column_name} needs labelled train rows, and dev or test rows."
        )
    if not len(holdout.test):
        notes.warn("No test row has a label: scoring dev, and selecting the model within train.")
        return holdout._replace(validation=holdout.test, test=holdout.validation)
    return holdout


def find_copied_rows(dataset: LabeledDataset, parts: Iterable[np.ndarray]) -> np.ndarray:
    """Return the rows of `parts` whose speaker shares audio with a speaker of an earlier part."""
    is_earlier_group = np.zeros(dataset.group_indices.max() + 1, bool)
    copied_rows = []
    for rows in parts:
        copied_rows.append(rows[is_earlier_group[dataset.group_indices[rows]]])
        is_earlier_group[dataset.group_indices[rows]] = True
    return np.sort(np.concatenate(copied_rows))


def exclude_from_holdout(holdout: HoldoutRows, copied_rows: np.ndarray) -> HoldoutRows:
    """Return `holdout` without `copied_rows`. Raises UsageError if no test row is left."""
    holdout = HoldoutRows(*(np.setdiff1d(rows, copied_rows) for rows in holdout))
    if not len(holdout.test):
        raise _make_no_test_set_error()
    return holdout


def exclude_from_partition(
    partition: dict[str, np.ndarray], copied_rows: np.ndarray
) -> dict[str, np.ndarray]:
    """Return `partition` without `copied_rows`. Raises UsageError if only one fold is left."""
    folds = {name: np.setdiff1d(rows, copied_rows) for name, rows in partition.items()}
    folds = {name: rows for name, rows in folds.items() if len(rows)}
    if len(folds) < 2:
        raise _make_no_test_set_error()
    return folds


def _make_no_test_set_error() -> UsageError:
    return UsageError(
        "Every test speaker has the same audio as a training speaker, so none is held out. "
        f"{format_command('similar', duplicates=True)} lists the pairs."
    )


def _find_divided_speakers(dataset: LabeledDataset, row_parts: pd.Series) -> np.ndarray:
    """Return the speakers who have several values in `row_parts`, which is indexed by row."""
    speaker_indices = dataset.speaker_indices[row_parts.index]
    is_divided = row_parts.groupby(speaker_indices).transform("nunique") > 1
    return dataset.segments["speaker"][is_divided.index[is_divided]].unique()


def _split_into_words(value: str) -> list[str]:
    """Return the meaningful words of `value`, such as `["holdout"]` for `Held-out set 2`."""
    text = re.sub(r"h[eo]ld\W?out", "holdout", value.lower().replace("_", " "))
    words = [word.removesuffix("set") for word in re.findall(r"[^\W\d]+", text)]
    return [word for word in words if len(word) > 1 and word not in _FILLER_WORDS]
