"""Score the selected models again, on perturbed audio of their test speakers."""

from collections.abc import Mapping, Sequence
from functools import cache
from itertools import product

import numpy as np

from embedstore.audio.augmentation import FIXED_AUGMENTATIONS
from embedstore.extraction import backfill
from embedstore.extraction.feature_set_target import FeatureSetTarget
from embedstore.heads.evaluation.metrics import BootstrapScorer, OutOfFoldPredictions
from embedstore.heads.evaluation.splits import CVPlan
from embedstore.heads.models.inputs import HeadInput
from embedstore.heads.results.scores import ScoreWithChange
from embedstore.heads.selection.fitting import predict_head_scores
from embedstore.heads.selection.input_loader import HeadInputLoader
from embedstore.heads.selection.nested_cv import (
    ModelSelection,
    NestedSearch,
    collect_out_of_fold_predictions,
    to_prediction_values,
)
from embedstore.store.feature_sets import FeatureSetSpec
from embedstore.store.features import Features
from embedstore.store.reader import Store


def ensure_perturbed_features(
    store: Store,
    spec: FeatureSetSpec,
    perturbation: str,
    store_indices: np.ndarray,
    array_names: Sequence[str],
    device: str,
    encoder: str | None = None,
) -> Features:
    """Return the feature set `spec` under `perturbation`, one of `FIXED_AUGMENTATIONS`.

    Any of `array_names` that is missing for the segments `store_indices` is encoded first.
    """
    if spec.is_text:  # a transcript does not depend on the audio's quality
        return store.get_features_by_spec(spec)
    perturbed_spec = spec.with_augmentation(perturbation)
    features = store.get_features_by_spec(perturbed_spec)
    if all(features.covered(name)[store_indices].all() for name in array_names):
        return features
    target = FeatureSetTarget.from_spec(store.path, perturbed_spec, array_names, encoder)
    backfill.fill_missing_features(store, store.segments["key"].iloc[store_indices], target, device)
    return store.get_features_by_spec(perturbed_spec)


class RobustnessEvaluator:
    """Scores a sweep under each fixed perturbation of the test segments, `store_indices`.

    The constructor encodes the perturbed audio, so that missing audio fails before the search.
    """

    def __init__(
        self, input_loader: HeadInputLoader, store_indices: np.ndarray, device: str
    ) -> None:
        self._input_loader = input_loader
        self._store_indices = store_indices
        self._device = device
        for perturbation, feature_set_id in product(FIXED_AUGMENTATIONS, input_loader.feature_sets):
            self._ensure_features(HeadInput(feature_set_id, (0,)), perturbation)

    def evaluate_perturbations(
        self, search: NestedSearch, selections: Sequence[ModelSelection], scorer: BootstrapScorer
    ) -> dict[str, ScoreWithChange]:
        """Fit each outer fold's selection on clean audio, and test it under each perturbation."""
        fitter = search.fitter
        plan = search.plan
        ensure_features = cache(self._ensure_features)
        fold_values: dict[str, list[np.ndarray]] = {name: [] for name in FIXED_AUGMENTATIONS}
        for fold, selection in zip(plan.outer_folds, selections, strict=True):
            fitted_heads = {
                member.candidate: fitter.fit_candidate(member.candidate, plan.fits[fold.fit_index])
                for member in selection.members
            }
            for perturbation, values in fold_values.items():
                member_scores = []
                for (head_input, head), parameters in fitted_heads.items():
                    features = ensure_features(head_input, perturbation)
                    x = self._input_loader.load_rows(head_input, features, fold.test_rows)
                    member_scores.append(predict_head_scores(head, parameters, x, fitter.heads))
                values.append(to_prediction_values(selection.combine_logits(member_scores)))
        headline = search.predict_out_of_fold(selections)
        return score_perturbed_predictions(plan, fold_values, headline, scorer)

    def _ensure_features(self, head_input: HeadInput, perturbation: str) -> Features:
        return ensure_perturbed_features(
            self._input_loader.store,
            self._input_loader.feature_sets[head_input.model].spec,
            perturbation,
            self._store_indices,
            head_input.required_arrays,
            self._device,
        )


def score_perturbed_predictions(
    plan: CVPlan,
    fold_values: Mapping[str, Sequence[np.ndarray]],
    clean_predictions: OutOfFoldPredictions,
    scorer: BootstrapScorer,
) -> dict[str, ScoreWithChange]:
    """Score `fold_values`, which maps a perturbation to each outer fold's test predictions."""
    return {
        perturbation: scorer.compute_score_with_change(
            collect_out_of_fold_predictions(plan, values), clean_predictions
        )
        for perturbation, values in fold_values.items()
    }
