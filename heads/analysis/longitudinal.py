"""Whether predictions track change within a speaker, as opposed to differences between speakers."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from embedstore.heads.evaluation.dataset import LabeledDataset
from embedstore.heads.evaluation.metrics import BootstrapScorer, OutOfFoldPredictions
from embedstore.heads.results.analyses import LongitudinalChange

MIN_CHANGING_SPEAKERS = 3


class _SpeakerTerms[T](NamedTuple):
    """One speaker's additive terms, or their sums over speakers. x is a label, y a prediction."""

    is_changing: T  # 1 if the label differs between visits
    concordance: T  # the fraction of pairs of visits in which x and y change in one direction
    # Sums over visits of products of the deviations from the speaker's means.
    within_xy: T
    within_xx: T
    within_yy: T
    # The speaker's means, and their products.
    speaker_count: T
    x: T
    y: T
    xy: T
    xx: T
    yy: T


def score_longitudinal_change(
    dataset: LabeledDataset, predictions: OutOfFoldPredictions, scorer: BootstrapScorer
) -> LongitudinalChange | None:
    """Score change between a speaker's units. Return None for unordered classes."""
    target = dataset.target
    if target.kind == "classes" and target.positive is None:
        return None
    rows = predictions.rows
    segments = pd.DataFrame(
        {
            "speaker": dataset.speaker_indices[rows],
            "group": dataset.group_indices[rows],
            "truth": dataset.y[rows],
        }
    )
    unit_indices = dataset.units.indices[rows]
    # Labels take the first value, because the mean of equal floats can differ from them.
    visits = segments.groupby(unit_indices).first()
    # For classes, the prediction is the expected class index.
    output_values = np.arange(target.output_count) if target.classes else np.ones(1)
    terms_by_repeat = []  # each is (speakers, terms)
    for values in predictions.values_by_repeat:
        visits["prediction"] = pd.Series(values @ output_values).groupby(unit_indices).mean()
        speaker_terms = [
            _compute_speaker_terms(*speaker_visits.to_numpy().T)
            for _, speaker_visits in visits.groupby("speaker")[["truth", "prediction"]]
        ]
        terms_by_repeat.append(np.array(speaker_terms))

    is_changing = _SpeakerTerms(*terms_by_repeat[0].T).is_changing > 0
    changing_count = int(is_changing.sum())
    if changing_count < MIN_CHANGING_SPEAKERS:
        return {"speakers": changing_count}
    groups = visits.groupby("speaker")["group"].first().to_numpy(int)
    changing_groups = groups[is_changing]
    changing_terms = [terms[is_changing] for terms in terms_by_repeat]
    return {
        "speakers": changing_count,
        "direction": scorer.bootstrap_statistic(
            "proportion", changing_groups, changing_terms, _compute_mean_concordance
        ),
        "within": scorer.bootstrap_statistic(
            "r", changing_groups, changing_terms, _compute_within_correlation
        ),
        "between": scorer.bootstrap_statistic(
            "r", groups, terms_by_repeat, _compute_between_correlation
        ),
    }


def _compute_speaker_terms(labels: np.ndarray, predictions: np.ndarray) -> _SpeakerTerms[float]:
    order = np.argsort(labels)
    labels = labels[order]
    predictions = predictions[order]
    lower_counts = np.searchsorted(labels, labels)  # for each visit, those with a lower label
    # Concordant minus discordant pairs.
    net_concordant_count = sum(
        np.sign(prediction - predictions[:lower_count]).sum()
        for prediction, lower_count in zip(predictions, lower_counts, strict=True)
    )
    is_changing = float(lower_counts.any())
    pair_count = max(int(lower_counts.sum()), 1)
    x = labels.mean()
    y = predictions.mean()
    x_deviations = labels - x
    y_deviations = predictions - y
    return _SpeakerTerms(
        is_changing=is_changing,
        concordance=is_changing * (1 + net_concordant_count / pair_count) / 2,
        within_xy=x_deviations @ y_deviations,
        within_xx=x_deviations @ x_deviations,
        within_yy=y_deviations @ y_deviations,
        speaker_count=1,
        x=x,
        y=y,
        xy=x * y,
        xx=x * x,
        yy=y * y,
    )


def _compute_mean_concordance(term_sums: np.ndarray) -> np.ndarray:
    sums = _SpeakerTerms(*term_sums)
    return sums.concordance / sums.is_changing


def _compute_within_correlation(term_sums: np.ndarray) -> np.ndarray:
    sums = _SpeakerTerms(*term_sums)
    return _compute_correlation(sums.within_xy, sums.within_xx, sums.within_yy)


def _compute_between_correlation(term_sums: np.ndarray) -> np.ndarray:
    sums = _SpeakerTerms(*term_sums)
    return _compute_correlation(
        sums.xy - sums.x * sums.y / sums.speaker_count,
        sums.xx - sums.x * sums.x / sums.speaker_count,
        sums.yy - sums.y * sums.y / sums.speaker_count,
    )


def _compute_correlation(xy: np.ndarray, xx: np.ndarray, yy: np.ndarray) -> np.ndarray:
    """Return Pearson's r from centred sums of products; NaN where x or y is constant."""
    return xy / np.sqrt(np.where(np.minimum(xx, yy) > 1e-9, xx * yy, np.nan))
