"""Effect sizes and tests of named features. They play no part in model selection.

An observation is a speaker's mean, and speakers who share audio are not independent.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.linalg import orth
from scipy.special import ndtri, stdtr, stdtrit

from embedstore.heads.analysis.matching import encode_covariate
from embedstore.heads.evaluation.dataset import LabeledDataset
from embedstore.heads.results.analyses import FeatureAssociation, FeatureEffect, FeatureSummary
from embedstore.heads.results.scores import ClassLabel

_MIN_SPEAKER_COUNT = 4  # on each side of a comparison
_TOLERANCE = 1e-9  # relative; a smaller variation is rounding error


class _Observations(NamedTuple):
    """One row for each speaker, or for each speaker on each side of a comparison of classes."""

    values: np.ndarray  # (observations, features)
    labels: np.ndarray  # the target's mean, or 1 in the class and 0 in the others
    covariates: np.ndarray  # (observations, variables)
    group_indices: np.ndarray


def compute_feature_effects(
    dataset: LabeledDataset, table: pd.DataFrame, demographics: pd.DataFrame, model: str
) -> list[FeatureEffect]:
    """Return the statistics of each feature and class, by descending magnitude of the effect.

    `table` has the features of the feature set `model`, and `demographics` the variables to adjust
    for. Both have a row for each row of `dataset`. Each class is compared with all others; of two
    classes, only the positive one.
    """
    values = table.to_numpy(float)
    covariates = np.empty((len(dataset), 0))
    for _, column in demographics.items():
        covariates = np.hstack([covariates, encode_covariate(column)])
    has_covariates = np.isfinite(covariates).all(1)

    effects: list[FeatureEffect] = []
    for class_label, labels in _list_comparisons(dataset):
        for is_known, columns in _group_by_known_rows(values):
            feature_values = values[:, columns]
            observations = _average_by_speaker(
                dataset, is_known, feature_values, labels, covariates[:, :0]
            )
            associations = _test_associations(dataset, observations)
            adjusted: Sequence[FeatureAssociation | None] = [None] * len(columns)
            if covariates.size:
                complete_cases = _average_by_speaker(
                    dataset, is_known & has_covariates, feature_values, labels, covariates
                )
                adjusted = _test_associations(dataset, complete_cases)
            effects += [
                {
                    "model": model,
                    "feature": str(table.columns[column]),
                    "class": class_label,
                    **association,
                    "groups": _summarize_groups(dataset, observations, index),
                    "adjusted": adjusted[index],
                }
                for index, column in enumerate(columns)
                if (association := associations[index])
            ]
    _set_q_values(effects)
    _set_q_values([effect["adjusted"] for effect in effects if effect["adjusted"]])
    return sorted(
        effects, key=lambda effect: -np.inf if effect["effect"] is None else -abs(effect["effect"])
    )


def _list_comparisons(dataset: LabeledDataset) -> Iterator[tuple[ClassLabel | None, np.ndarray]]:
    target = dataset.target
    if not target.classes:
        yield None, dataset.y
    for class_index, class_label in enumerate(target.classes):
        if target.positive in (None, class_index):
            yield class_label, (dataset.y == class_index).astype(float)


def _group_by_known_rows(values: np.ndarray) -> Iterator[tuple[np.ndarray, list[int]]]:
    """Yield each mask of non-missing rows, with the columns that have it and so share one fit."""
    columns_by_mask = defaultdict(list)
    for column, mask in enumerate(np.isfinite(values).T):
        columns_by_mask[mask.tobytes()].append(column)
    for mask_bytes, columns in columns_by_mask.items():
        yield np.frombuffer(mask_bytes, bool), columns


def _average_by_speaker(
    dataset: LabeledDataset,
    mask: np.ndarray,
    values: np.ndarray,
    labels: np.ndarray,
    covariates: np.ndarray,
) -> _Observations:
    groups = dataset.group_indices[mask]
    keys = 2 * dataset.speaker_indices[mask] + labels[mask] if dataset.target.classes else groups

    def average_rows(array: np.ndarray) -> np.ndarray:
        return pd.DataFrame(array[mask]).groupby(keys).mean().to_numpy()

    return _Observations(
        average_rows(values),
        average_rows(labels)[:, 0],
        average_rows(covariates),
        pd.Series(groups).groupby(keys).first().to_numpy(),
    )


def _summarize_groups(
    dataset: LabeledDataset, observations: _Observations, index: int
) -> list[FeatureSummary]:
    values = observations.values[:, index]
    samples = [values]
    if dataset.target.classes:
        samples = [values[observations.labels == 1], values[observations.labels == 0]]
    return [
        {
            "speakers": len(sample),
            "mean": float(sample.mean()),
            "deviation": float(sample.std(ddof=1)),
        }
        for sample in samples
    ]


@np.errstate(divide="ignore", invalid="ignore")
def _test_associations(
    dataset: LabeledDataset, observations: _Observations
) -> list[FeatureAssociation | None]:
    """Test each feature, given the covariates. The result is None where that is impossible."""
    values, labels, covariates, group_indices = observations
    untested: list[FeatureAssociation | None] = [None] * values.shape[1]
    sample_size = min(labels.sum(), (1 - labels).sum()) if dataset.target.classes else len(labels)
    if sample_size < _MIN_SPEAKER_COUNT:
        return untested
    basis = orth(np.column_stack([np.ones(len(labels)), covariates]), _TOLERANCE)
    label_residuals = _remove_projection(labels[:, None], basis)[:, 0]
    value_residuals = _remove_projection(values, basis)
    if not label_residuals.any() or len(labels) - basis.shape[1] < _MIN_SPEAKER_COUNT - 1:
        return untested
    if dataset.target.classes:
        results = _compare_classes(observations, basis, label_residuals, value_residuals)
    else:
        results = _compute_correlations(basis, label_residuals, value_residuals)
    speaker_count = len(np.unique(group_indices))
    return [
        {
            "speakers": speaker_count,
            "effect": effect if np.isfinite(effect) else None,
            "interval": [lower, upper] if np.isfinite(lower + upper) else None,
            "p": p,
            "q": p,
        }
        if np.isfinite(p)
        else None
        for effect, lower, upper, p in results.T.tolist()
    ]


def _remove_projection(values: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Return the residuals of the columns of `values` on the orthonormal `basis`, or exact 0."""
    residuals = values - basis @ (basis.T @ values)
    return residuals * (np.abs(residuals).max(0) > _TOLERANCE * np.abs(values).max(0))


def _compare_classes(
    observations: _Observations,
    basis: np.ndarray,
    label_residuals: np.ndarray,
    value_residuals: np.ndarray,
) -> np.ndarray:
    """Return (4, features): the standardized difference, its 95% bounds, and the p-value.

    The difference is the class's coefficient in a linear regression, with HC2 standard errors that
    are clustered by speaker, and Satterthwaite's degrees of freedom. Without covariates, that is
    exactly Welch's t test, or the paired t test if every speaker is on both sides.
    """
    values, labels, _, group_indices = observations
    weights = label_residuals / np.square(label_residuals).sum()
    differences = weights @ value_residuals
    errors = value_residuals - np.outer(label_residuals, differences)
    leverages = np.square(basis).sum(1) + weights * label_residuals
    influences = errors * (weights / np.sqrt((1 - leverages).clip(_TOLERANCE)))[:, None]
    variance_terms = pd.DataFrame(influences).groupby(group_indices).sum() ** 2
    # Speakers in the class, in the others and in both are three independent samples.
    samples = variance_terms.groupby(np.sign(pd.Series(labels - 0.5).groupby(group_indices).sum()))
    sample_variances = samples.sum().to_numpy()
    sample_degrees = (samples.size().to_numpy()[:, None] - 1).clip(1)
    variances = sample_variances.sum(0)
    degrees = np.nan_to_num(variances**2 / (sample_variances**2 / sample_degrees).sum(0), nan=1)
    degrees *= (len(labels) - 1 - basis.shape[1]) / (len(labels) - 2)
    p_values = 2 * stdtr(degrees, -np.abs(differences) / np.sqrt(variances))

    # The standardizer is the root of the two sides' mean variance, which is itself uncertain.
    sides = [values[labels == 1], values[labels == 0]]
    side_variances = np.array([(side - side[0]).var(0, ddof=1) for side in sides])
    side_degrees = np.array([[len(side) - 1] for side in sides])
    mean_variances = side_variances.mean(0)
    effects = differences / np.sqrt(mean_variances)
    standardizer_terms = (effects * side_variances / mean_variances) ** 2 / (8 * side_degrees)
    standard_errors = np.sqrt(variances / mean_variances + standardizer_terms.sum(0))
    margins = stdtrit(degrees, 0.975) * standard_errors
    return np.array([effects, effects - margins, effects + margins, p_values])


def _compute_correlations(
    basis: np.ndarray, label_residuals: np.ndarray, value_residuals: np.ndarray
) -> np.ndarray:
    """Return (4, features): the partial correlation, its 95% bounds by Fisher's z, and p."""
    norms = np.linalg.norm(label_residuals) * np.linalg.norm(value_residuals, axis=0)
    correlations = (label_residuals @ value_residuals / norms).clip(-1, 1)
    degrees = len(basis) - 1 - basis.shape[1]
    t_values = np.abs(correlations) * np.sqrt(degrees / (1 - correlations**2))
    margins = np.array([[-1], [1]]) * ndtri(0.975) / (degrees - 1) ** 0.5
    bounds = np.tanh(np.arctanh(correlations) + margins)
    return np.array([correlations, *bounds, 2 * stdtr(degrees, -t_values)])


def _set_q_values(associations: Sequence[FeatureAssociation]) -> None:
    """Set each `q` by Benjamini and Hochberg's procedure."""
    from scipy.stats import false_discovery_control  # slow to import

    q_values = false_discovery_control([association["p"] for association in associations])
    for association, q in zip(associations, np.atleast_1d(q_values), strict=True):
        association["q"] = float(q)
