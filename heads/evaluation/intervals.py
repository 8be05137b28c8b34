"""95% confidence intervals that include the variance of both the speakers and the split.

`benchmarks/calibration.py` measures their coverage. Throughout, `samples` has the shape
(repeats, 1 + resamples): each repeat's observed score, then its score in each bootstrap resample.
"""

import numpy as np
from scipy.special import stdtrit

# Folds share training speakers, so their errors are correlated. The true variance exceeds that of
# bootstrapping one cross-validation's predictions by up to this fraction.
_MAX_VARIANCE_CORRECTION = 0.75
# The part of the correction that remains however often cross-validation is repeated.
_FIXED_WEIGHT = 1 / 3
# The part that repeats average away. A paired difference cancels the variance of the test speakers
# but keeps that of both training procedures, so its bootstrap misses more.
_SCORE_REPEAT_WEIGHT = 2 / 3
_DIFFERENCE_REPEAT_WEIGHT = 5 / 3


def compute_variance_correction(test_speaker_count: int, speaker_count: int) -> float:
    """Return Nadeau and Bengio's correction: the ratio of test to training speakers, capped."""
    train_speaker_count = max(speaker_count - test_speaker_count, 1)
    return min(test_speaker_count / train_speaker_count, _MAX_VARIANCE_CORRECTION)


def estimate_score_variance(samples: np.ndarray, correction: float) -> float:
    weight = _FIXED_WEIGHT + _SCORE_REPEAT_WEIGHT / len(samples)
    return _estimate_variance(samples, correction * weight)


def estimate_difference_variance(
    samples: np.ndarray, base_samples: np.ndarray, correction: float
) -> float:
    """Estimate the variance of the difference of two scores that share their resamples.

    If one has fewer repeats, its repeats are cycled to pair with the other's.
    """
    repeat_counts = len(samples), len(base_samples)
    repeats = np.arange(max(repeat_counts))
    differences = samples[repeats % len(samples)] - base_samples[repeats % len(base_samples)]
    weight = _FIXED_WEIGHT + _DIFFERENCE_REPEAT_WEIGHT / min(repeat_counts)
    return _estimate_variance(differences, correction * weight)


def compute_confidence_interval(
    metric: str, score: float, variance: float, speaker_count: int, max_trial_count: float
) -> list[float]:
    """Return the bounds of a t interval that is symmetric on the scale that suits `metric`.

    `metric` is a metric's name, `difference` or `proportion`. Any but a difference, an error or a
    correlation is treated as a proportion of at most `max_trial_count` independent trials.
    """
    t_quantiles = stdtrit(speaker_count - 1, 0.975) * np.array([-1, 1])
    variance *= speaker_count / (speaker_count - 1)
    margins = t_quantiles * variance**0.5
    if metric == "difference":
        bounds = score + margins
    elif metric in ("rmse", "mae", "brier"):
        bounds = _compute_log_scale_bounds(score, margins)
    elif metric == "r2":
        bounds = 1 - _compute_log_scale_bounds(1 - score, -margins)
    elif metric in ("r", "ccc"):  # Fisher's z transformation
        correlation = np.clip(score, -1 + 1e-9, 1 - 1e-9)
        bounds = np.tanh(np.arctanh(correlation) + margins / (1 - correlation**2))
    else:
        bounds = _compute_wilson_bounds(score, variance, t_quantiles, max_trial_count)
    return [float(min(bounds[0], score)), float(max(bounds[1], score))]


def compute_max_unseen_fraction(trial_count: float, speaker_count: int) -> float:
    """Return the upper bound of a proportion of which `trial_count` trials showed no instance."""
    squared_quantile = stdtrit(speaker_count - 1, 0.975) ** 2
    return float(squared_quantile / (trial_count + squared_quantile))  # Wilson's bound at 0


def _estimate_variance(samples: np.ndarray, correction: float) -> float:
    speaker_variance = np.mean([repeat[np.isfinite(repeat)].var() for repeat in samples])
    split_variance = samples[:, 0].var(ddof=1) if len(samples) > 1 else 0.0
    return float(speaker_variance * (1 + correction) + split_variance)


def _compute_log_scale_bounds(value: float, margins: np.ndarray) -> np.ndarray:
    return value * np.exp((margins / max(value, 1e-12)).clip(-5, 5))


def _compute_wilson_bounds(
    proportion: float, variance: float, t: np.ndarray, max_trial_count: float
) -> np.ndarray:
    """Return Wilson's interval for the trial count `n` that would give `variance`.

    Unlike a bootstrap percentile interval, it has a width even at a proportion of 1.
    """
    trial_variance = max(proportion * (1 - proportion), 0)
    n = max_trial_count
    if min(trial_variance, variance) > 1e-12:
        n = min(n, trial_variance / variance)
    margins = t * np.sqrt(trial_variance / n + t**2 / (4 * n**2))
    return ((proportion + t**2 / (2 * n) + margins) / (1 + t**2 / n)).clip(0, 1)
