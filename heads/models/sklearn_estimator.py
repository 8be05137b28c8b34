"""An adapter from any scikit-learn estimator to a head."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from embedstore.errors import UsageError
from embedstore.heads.models.base import ClassicalHead, HeadTrainingData, ModelArrays, QueryBatch


def wrap_estimator(estimator: Any, is_regression: bool) -> ClassicalHead:
    """Return a head that fits clones of `estimator` on standardized features.

    The sample weights are passed if the estimator's `fit` accepts them.
    """
    from sklearn.base import BaseEstimator, is_classifier

    if not isinstance(estimator, BaseEstimator) or is_classifier(estimator) == is_regression:
        expected_type = "regressor" if is_regression else "classifier"
        raise UsageError(
            f"{estimator!r} is neither a head's name nor a scikit-learn {expected_type}."
        )
    setting_name = " ".join(repr(estimator).split())
    predict_scores = _predict_regressor_scores if is_regression else _predict_classifier_scores
    return ClassicalHead([setting_name], partial(_fit_clone, estimator), predict_scores)


def _fit_clone(template: Any, data: HeadTrainingData) -> ModelArrays:
    from sklearn.base import clone
    from sklearn.utils.validation import has_fit_parameter

    estimator = clone(template)
    seeds = {
        name: data.seed
        for name, value in estimator.get_params().items()
        if name.endswith("random_state") and value is None
    }
    estimator.set_params(**seeds)
    fit_options = {}
    if has_fit_parameter(estimator, "sample_weight"):
        fit_options["sample_weight"] = data.sample_weights
    # Estimators get copies, because they may modify features that other heads share.
    estimator = estimator.fit(data.features.copy(), data.y, **fit_options)
    return {"estimator": estimator, "classes": data.class_count}


def _predict_regressor_scores(model: Mapping[str, Any], query: QueryBatch) -> np.ndarray:
    return model["estimator"].predict(query.features.copy()).reshape(1, -1, 1)


def _predict_classifier_scores(model: Mapping[str, Any], query: QueryBatch) -> np.ndarray:
    estimator = model["estimator"]
    features = query.features.copy()
    if hasattr(estimator, "predict_proba"):
        return np.log(estimator.predict_proba(features) + 1e-6)[None]
    if hasattr(estimator, "decision_function"):
        margins = estimator.decision_function(features)
        return (margins if margins.ndim == 2 else np.stack([-margins, margins], 1))[None]
    return np.eye(model["classes"])[estimator.predict(features)][None]
