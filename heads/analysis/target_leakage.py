"""Find the imported columns that reproduce the target, such as a diagnosis left in the table."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.stats import binom, hypergeom, norm, pearsonr, rankdata

from embedstore.errors import UsageError
from embedstore.heads.evaluation.dataset import LabeledDataset
from embedstore.message_log import MessageLog, format_values
from embedstore.option_names import format_option
from embedstore.store.features import Features

_MIN_CORRELATION = 0.9  # for a measurement; about 95% accuracy on two equal classes
_MIN_CODE_CORRELATION = 0.75  # for a column with few values; about 88% accuracy
_EXACT_CORRELATION = 0.9999
# In a small study, some columns match the target by chance. Both thresholds are corrected for the
# number of columns. Coded columns are rare among features, and are a family of their own.
_MAX_P_VALUE_TO_STOP = 0.001
_MAX_P_VALUE = 0.05  # to warn, and to stop for a coded column
# A real measurement with Cohen's d of 2 often separates 20 speakers perfectly. A continuous column
# stops a run only if it is significantly stronger than that.
_MEASUREMENT_CORRELATION = 0.5**0.5
_MEASUREMENT_ERROR_RATE = 0.16
_MAX_MEASUREMENT_P_VALUE = 0.002
_MIN_DISTINCT_FRACTION = 0.8  # of a continuous column's values; a clinical score has more ties
_MAX_CODE_COUNT = 10
_MIN_OBSERVATIONS_PER_CODE = 5
_MIN_OBSERVATION_COUNT = 4
_MAX_OBSERVATION_COUNT = 2000
_MAX_LISTED_COLUMNS = 20


class _Match(NamedTuple):
    """One way in which a column reproduces the target."""

    p_value: float  # 0 for an exact copy, which no measurement is
    description: str
    is_coded: bool = False  # whether the column has only a few values
    is_plausible: bool = False  # whether a strong continuous measurement could match as well


def validate_imported_columns(
    features: Features, dataset: LabeledDataset, notes: MessageLog
) -> None:
    """Raise UsageError if a column of the imported `features` reproduces the target.

    A column that `import` allowed gives a warning, and so does one that could match by chance.
    """
    rows = _select_observations(dataset)
    values = features.pooled(0, "mean", dataset.store_indices[rows]).astype(float)
    allowed_columns = features.spec.identity.get("allow", ())
    leaks: dict[str, _Match] = {}
    suspects: dict[str, _Match] = {}
    coded_column_count = sum(_is_coded(column, dataset.target.classes) for column in values.T)
    for name, column in zip(features.columns, values.T, strict=True):
        for match in sorted(_iter_matches(column, dataset.y[rows], dataset.target.classes)):
            test_count = max(coded_column_count, 1) if match.is_coded else len(features.columns)
            p_value = match.p_value * test_count
            is_leak = p_value <= (_MAX_P_VALUE if match.is_coded else _MAX_P_VALUE_TO_STOP)
            if is_leak and not match.is_plausible and name not in allowed_columns:
                leaks.setdefault(name, match)
            elif p_value <= _MAX_P_VALUE:
                suspects.setdefault(name, match)
    subject = f"The imported feature set {features.name} reproduces {dataset.target.name}"
    if leaks:
        names = ",".join(leaks) if len(leaks) <= _MAX_LISTED_COLUMNS else "COLUMNS"
        raise UsageError(
            f"{subject}: {_describe_matches(leaks)}. A model would read the label, not the voice. "
            f"Repeat the import with {format_option('force', True)} and "
            f"{format_option('exclude', names)}. If such a column is measured from the audio "
            f"alone, name it in {format_option('allow')} instead."
        )
    if suspects:
        notes.warn(
            f"{subject}: {_describe_matches(suspects)}. The scores are valid only if such a column "
            "is measured from the audio alone."
        )


def _describe_matches(matches: dict[str, _Match]) -> str:
    names = list(matches)
    text = "; ".join(f"{name!r} {matches[name].description}" for name in names[:3])
    if len(names) > 3:
        text += f"; and likewise {format_values(names[3:], _MAX_LISTED_COLUMNS - 3)}"
    return text


def _select_observations(dataset: LabeledDataset) -> np.ndarray:
    """Return one row for each speaker and label, since a speaker's segments are not independent."""
    pairs = pd.DataFrame({"speaker": dataset.speaker_indices, "y": dataset.y}).drop_duplicates()
    if len(pairs) > _MAX_OBSERVATION_COUNT:
        pairs = pairs.sample(frac=1, random_state=0)
        classes = pairs["y"] if dataset.target.classes else np.zeros(len(pairs))
        pairs = pairs.groupby(classes).head(_MAX_OBSERVATION_COUNT // dataset.target.output_count)
    return np.sort(pairs.index)


def _is_coded(column: np.ndarray, classes: list[object]) -> bool:
    """Return whether `column` varies over only a few values, or has missing ones."""
    values = column[~np.isnan(column)]
    return len(values) < len(column) or _has_few_values(values, classes)


def _has_few_values(values: np.ndarray, classes: list[object]) -> bool:
    max_code_count = min(_MAX_CODE_COUNT, len(values) // _MIN_OBSERVATIONS_PER_CODE)
    max_code_count = max(max_code_count, 2, min(len(classes), len(values) // 2))
    return 1 < len(np.unique(values)) <= max_code_count


def _iter_matches(column: np.ndarray, y: np.ndarray, classes: list[object]) -> Iterator[_Match]:
    """`y` has indices into `classes`, or is the numeric target if there are none."""
    is_present = ~np.isnan(column)
    if not is_present.all():  # a clinical score may exist only for patients
        for match in _iter_matches(is_present.astype(float), y, classes):
            yield match._replace(description="is missing according to the label")
    column = column[is_present]
    y = y[is_present]
    if len(y) < _MIN_OBSERVATION_COUNT or np.ptp(column) == 0 or np.ptp(y) == 0:
        return
    codes = np.unique(column, return_inverse=True)[1]
    is_coded = _has_few_values(column, classes)
    has_many_values = int(codes.max()) + 1 >= _MIN_DISTINCT_FRACTION * len(y)
    is_continuous = has_many_values and bool((column % 1).any())
    y_codes = np.unique(y, return_inverse=True)[1]
    if is_coded and codes.max() == y_codes.max() == len(np.unique(codes * len(y) + y_codes)) - 1:
        yield _Match(0, "is the label under other codes")
        return

    yield from _iter_correlations(column, y, is_continuous)
    if classes:
        for class_index, accuracy, p_value in _iter_separations(codes, y, is_coded):
            description = f"identifies {str(classes[class_index])!r} with {accuracy:.0%} accuracy"
            error_count = round((1 - accuracy) * len(y))
            # Only errors in the smaller group and as many others count, since a rare class is
            # separated from most observations by any threshold.
            compared_count = 2 * min((y == class_index).sum(), (y != class_index).sum())
            measurement_p_value = binom.cdf(error_count, compared_count, _MEASUREMENT_ERROR_RATE)
            is_plausible = is_continuous and measurement_p_value > _MAX_MEASUREMENT_P_VALUE
            yield _Match(p_value, description, is_coded, is_plausible)
    elif is_coded:  # such as a diagnosis that is a cut-off on the target
        for _, _, p_value in _iter_separations(y_codes, codes, is_unordered=False):
            yield _Match(p_value, "marks a range of the label", is_coded=True)


def _iter_correlations(column: np.ndarray, y: np.ndarray, is_continuous: bool) -> Iterator[_Match]:
    for is_ranked in (False, True):
        pair = (rankdata(column), rankdata(y)) if is_ranked else (column, y)
        correlation = np.corrcoef(*pair)[0, 1]
        if abs(correlation) >= _MIN_CORRELATION:
            is_exact = not is_ranked and abs(correlation) >= _EXACT_CORRELATION
            p_value = 0 if is_exact else float(pearsonr(*pair).pvalue)
            # Fisher's z test against a measurement's correlation.
            excess = np.arctanh(min(abs(correlation), _EXACT_CORRELATION))
            excess -= np.arctanh(_MEASUREMENT_CORRELATION)
            measurement_p_value = norm.sf(excess * (len(y) - 3) ** 0.5)
            is_plausible = is_continuous and measurement_p_value > _MAX_MEASUREMENT_P_VALUE
            description = f"has a correlation of {correlation:.2f} with it"
            yield _Match(p_value, description, is_plausible=is_plausible)


def _iter_separations(
    codes: np.ndarray, groups: np.ndarray, is_unordered: bool
) -> Iterator[tuple[int, float, float]]:
    """Yield each group that a threshold on `codes` separates, with the accuracy and its p-value.

    Both arrays have indices from 0. If `is_unordered`, the codes may be divided in any way.
    """
    total = len(codes)
    code_counts = np.bincount(codes)
    group_indices = np.unique(groups)
    min_correlation = _MIN_CODE_CORRELATION if is_unordered else _MIN_CORRELATION
    test_count = 2 ** len(code_counts) - 2 if is_unordered else 2
    if len(group_indices) > 2:
        test_count *= len(group_indices)
    for group in group_indices:
        member_counts = np.bincount(codes[groups == group], minlength=len(code_counts))
        member_total = member_counts.sum()
        order = np.argsort(member_counts / code_counts) if is_unordered else slice(None)
        # For each threshold: the observations above it, and the group's members among them.
        selected = total - code_counts[order].cumsum()[:-1]
        hits = member_total - member_counts[order].cumsum()[:-1]
        variances = selected * (total - selected) * float(member_total * (total - member_total))
        correlations = (total * hits - selected * member_total) / np.sqrt(variances)
        best = np.abs(correlations).argmax()
        if abs(correlations[best]) < min_correlation:
            continue
        selected_count, hit_count = selected[best], hits[best]
        if correlations[best] < 0:  # the group is below the threshold
            selected_count, hit_count = total - selected_count, member_total - hit_count
        error_count = selected_count + member_total - 2 * hit_count
        p_value = hypergeom.sf(hit_count - 1, total, member_total, selected_count)
        yield int(group), float(1 - error_count / total), float(p_value * test_count)
