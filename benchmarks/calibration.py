"""Coverage of confidence intervals, and false positive rates of comparisons, in simulated studies.

Each study uses the splits, nested model selection and scoring of `sweep`.
"""

import itertools
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits
from timing import report_figure, run_steps

from embedstore.heads.evaluation.dataset import build_labeled_dataset
from embedstore.heads.evaluation.metrics import BootstrapScorer
from embedstore.heads.evaluation.options import EvaluationOptions
from embedstore.heads.evaluation.splits import build_cv_plan
from embedstore.heads.models.inputs import HeadInput
from embedstore.heads.runs.experiment_setup import get_default_repeat_count
from embedstore.heads.selection.fitting import Candidate, HeadFitter, predict_head_scores
from embedstore.heads.selection.nested_cv import NestedSearch, to_prediction_values
from embedstore.message_log import SilentMessageLog

STUDY_COUNT = 300
SPEAKER_COUNTS = (30, 64, 200)
TARGET_KINDS = ("classes", "number")
SIGNAL_STRENGTHS = (0, 0.6, 1.5)

_CLIPS_PER_SPEAKER = 3
_DIM = 24
_LAYER_COUNT = 2
_POPULATION_SPEAKER_COUNT = 2000  # new speakers, on whom a model's true score is measured
_CANDIDATES = [Candidate(HeadInput("x", (layer,)), "ridge") for layer in range(_LAYER_COUNT)]


def simulate_speakers(rng, speaker_count, target_kind, signal_strength):
    """Return the speakers' labels, and (2, layers, clips, dim) vectors of two equal encoders."""
    if target_kind == "classes":
        y = (np.arange(speaker_count) % 3 == 0).astype(int)
        signal = (2 * y - 1) * signal_strength
    else:
        y = rng.normal(size=speaker_count)
        signal = y * signal_strength
    speaker_means = rng.normal(size=(2, _LAYER_COUNT, speaker_count, 1, _DIM))
    speaker_means[..., :4] += signal[:, None, None] / 2
    noise = rng.normal(size=(2, _LAYER_COUNT, speaker_count, _CLIPS_PER_SPEAKER, _DIM))
    return y, np.float32(speaker_means + 0.7 * noise).reshape(2, _LAYER_COUNT, -1, _DIM)


def _build_dataset(speaker_labels):
    y = speaker_labels.repeat(_CLIPS_PER_SPEAKER)
    rows = np.arange(len(y))
    table = pd.DataFrame({"speaker": (rows // _CLIPS_PER_SPEAKER).astype(str), "key": rows, "y": y})
    return build_labeled_dataset(table, "y", SilentMessageLog())


def _run_search(dataset, x, seed, folds, repeats):
    """Return the fitted NestedSearch over the layers of `x`, and its out-of-fold predictions."""
    repeats = repeats or get_default_repeat_count(
        dataset, EvaluationOptions(target="y", folds=folds)
    )
    plan = build_cv_plan(dataset, "speaker", folds, seed, SilentMessageLog(), repeats=repeats)
    fitter = HeadFitter(dataset, lambda head_input: x[head_input.layers[0]], seed)
    search = NestedSearch(fitter, plan)
    search.fit_candidates(dict.fromkeys(_CANDIDATES, (*plan.outer_folds, plan.final_fold)))
    selections = [search.select_model(fold, _CANDIDATES) for fold in plan.outer_folds]
    return search, search.predict_out_of_fold(selections)


def _predict_with_final_model(search, x):
    """Return the prediction values for `x` of the model that `train` would save."""
    final_fold = search.plan.final_fold
    selection = search.select_model(final_fold, _CANDIDATES)
    candidate = selection.members[0].candidate
    model = search.fitter.fit_candidate(candidate, search.plan.fits[final_fold.fit_index])
    scores = predict_head_scores(candidate.head, model, x[candidate.head_input.layers[0]])
    return to_prediction_values(selection.combine_logits([scores]))


def _compute_true_score(search, rng, target_kind, signal_strength):
    """Return the final model's speaker-level UAR or RMSE on a large sample of new speakers."""
    y, (x, _) = simulate_speakers(rng, _POPULATION_SPEAKER_COUNT, target_kind, signal_strength)
    values = _predict_with_final_model(search, x).reshape(len(y), _CLIPS_PER_SPEAKER, -1).mean(1)
    if target_kind == "classes":
        return np.mean([(values.argmax(1)[y == label] == label).mean() for label in (0, 1)])
    return np.sqrt(np.mean((values[:, 0] - y) ** 2))


def simulate_study(seed, speaker_count, target_kind, signal_strength, folds=5, repeats=None):
    """Simulate a study, and return three outcomes.

    They are whether its interval covers the true score, whether another seed scores significantly
    differently, and whether an equally good encoder does.
    """
    rng = np.random.default_rng([seed, speaker_count])
    y, (x, other_encoder_x) = simulate_speakers(rng, speaker_count, target_kind, signal_strength)
    dataset = _build_dataset(y)
    search, predictions = _run_search(dataset, x, seed, folds, repeats)
    scorer = BootstrapScorer(dataset, predictions.rows, seed)
    low, high = scorer.compute_primary_score(predictions)["interval"]
    is_covered = low <= _compute_true_score(search, rng, target_kind, signal_strength) <= high

    def is_significantly_different(other_x, other_seed):
        _, other_predictions = _run_search(dataset, other_x, other_seed, folds, repeats)
        if not np.array_equal(other_predictions.rows, predictions.rows):
            return np.nan  # in a single split, another seed holds out other speakers
        low, high = scorer.compute_paired_difference(other_predictions, predictions)["interval"]
        return not low <= 0 <= high

    return (
        is_covered,
        is_significantly_different(x, seed + 10_000),
        is_significantly_different(other_encoder_x, seed),
    )


def report_calibration(title, _directory, **split_options):
    """Report the worst rates over the target kinds and signal strengths, for each study size."""
    with ProcessPoolExecutor(initializer=threadpool_limits, initargs=(1,)) as pool:
        for speaker_count in SPEAKER_COUNTS:
            rates = []
            for target_kind, signal_strength in itertools.product(TARGET_KINDS, SIGNAL_STRENGTHS):
                simulate_seed = partial(
                    simulate_study,
                    speaker_count=speaker_count,
                    target_kind=target_kind,
                    signal_strength=signal_strength,
                    **split_options,
                )
                rates.append(np.mean(list(pool.map(simulate_seed, range(STUDY_COUNT))), axis=0))
            percentages = 100 * np.array(rates)
            prefix = f"{title}, {speaker_count} speakers"
            report_figure(f"{prefix}: lowest interval coverage", percentages[:, 0].min(), 90, "%")
            report_figure(
                f"{prefix}: highest false positive rate between equal models",
                np.nanmax(percentages[:, 1:]),
                7,
                "%",
                at_most=True,
            )


if __name__ == "__main__":
    run_steps(
        {
            "default": partial(report_calibration, "Default folds"),
            "once": partial(report_calibration, "`--repeats 1`", repeats=1),
            "holdout": partial(report_calibration, "`--folds 6:2:2`", folds="6:2:2"),
        }
    )
