"""Nested cross-validation: select a model on each outer fold's inner folds, then test it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from embedstore.heads.evaluation.metrics import OutOfFoldPredictions
from embedstore.heads.evaluation.splits import CVPlan, FitRows, OuterFold
from embedstore.heads.selection.fitting import Candidate, HeadFitter
from embedstore.heads.selection.validation_loss import SettingEvaluation, evaluate_settings

type IndexedFits = Mapping[Candidate, Mapping[int, FitRows]]  # by the index in `CVPlan.fits`


class EnsembleMember(NamedTuple):
    candidate: Candidate
    setting_index: int
    weight: float  # multiplies the member's scores; includes the inverse temperature


@dataclass(frozen=True)
class ModelSelection:
    """One model, or an ensemble whose weighted scores are summed, with its validation loss."""

    members: tuple[EnsembleMember, ...]
    loss: float
    group_losses: np.ndarray  # each speaker group's term of `loss`

    def combine_logits(self, member_scores: Iterable[np.ndarray]) -> np.ndarray:
        """Reduce each member's (settings, rows, outputs) scores to one (rows, outputs) array."""
        weighted_scores = [
            scores[member.setting_index].astype(float) * member.weight
            for member, scores in zip(self.members, member_scores, strict=True)
        ]
        return np.sum(weighted_scores, axis=0)


class FoldPredictions(NamedTuple):
    """The prediction values for the test rows of one outer fold."""

    repeat_index: int
    rows: np.ndarray
    values: np.ndarray


def to_prediction_values(logits: np.ndarray) -> np.ndarray:
    """Convert (rows, classes) logits to probabilities. Regression outputs are returned as is."""
    return softmax(logits.astype(float), axis=1) if logits.shape[1] > 1 else logits


class NestedSearch:
    """Holds the scores of fitted candidates on the fits of `plan`, and selects among them."""

    def __init__(self, fitter: HeadFitter, plan: CVPlan) -> None:
        self.fitter = fitter
        self.plan = plan
        self.dataset = fitter.dataset
        # The scored rows and their scores, by fit index.
        self._scores: dict[tuple[Candidate, int], tuple[np.ndarray, np.ndarray]] = {}
        # By the identity of the fold, which the value holds so that it is not reused.
        self._best_setting_cache: dict[tuple[Candidate, int], tuple[OuterFold, ModelSelection]] = {}

    def fit_candidates(self, folds_by_candidate: Mapping[Candidate, Iterable[OuterFold]]) -> None:
        """Run the fits that each candidate's outer folds need and that have not run yet."""
        fits = {
            candidate: {
                index: self.plan.fits[index] for fold in folds for index in fold.fit_indices
            }
            for candidate, folds in folds_by_candidate.items()
        }
        self.run_fits(self.select_pending_fits(fits))

    def select_pending_fits(self, fits: IndexedFits) -> IndexedFits:
        """Return those of `fits` that score some rows and have not run yet, in index order."""
        pending_fits: dict[Candidate, dict[int, FitRows]] = {}
        for candidate, fits_by_index in fits.items():
            for index, fit in sorted(fits_by_index.items()):
                if len(fit.scored_rows) and (candidate, index) not in self._scores:
                    pending_fits.setdefault(candidate, {})[index] = fit
        return pending_fits

    def run_fits(self, fits: IndexedFits) -> None:
        """Run `fits`, each of which may score more rows than the plan's fit of the same index."""
        request = {candidate: list(by_index.values()) for candidate, by_index in fits.items()}
        for candidate, fit_scores in self.fitter.fit_and_score(request).items():
            for (index, fit), scores in zip(fits[candidate].items(), fit_scores, strict=True):
                self._scores[candidate, index] = (fit.scored_rows, scores)

    def select_model(
        self,
        fold: OuterFold,
        candidates: Sequence[Candidate],
        default_candidates: Sequence[Candidate] = (),
    ) -> ModelSelection:
        """Select the lowest inner loss, but keep the default unless it is a standard error worse.

        Among many candidates, some win on a few speakers by chance. With one default candidate,
        that is the default. With one per encoder, it is the ensemble of the encoders' selections.
        """
        selections = (self.select_best_setting(fold, candidate) for candidate in candidates)
        best = min(selections, key=attrgetter("loss"))
        if not default_candidates:
            return best
        if len(default_candidates) == 1:
            default = self.select_best_setting(fold, default_candidates[0])
        else:
            default = self.build_ensemble(fold, candidates, default_candidates)
        return best if is_clearly_worse(default.group_losses, best.group_losses) else default

    def select_best_setting(self, fold: OuterFold, candidate: Candidate) -> ModelSelection:
        """Select the hyperparameter setting of `candidate` with the lowest inner loss."""
        key = (candidate, id(fold))
        if key not in self._best_setting_cache:
            evaluations = self._evaluate_scores(fold, self._get_validation_scores(fold, candidate))
            best = min(evaluations, key=attrgetter("loss"))
            member = EnsembleMember(candidate, best.setting_index, best.inverse_temperature)
            selection = ModelSelection((member,), best.loss, best.group_losses)
            self._best_setting_cache[key] = (fold, selection)
        return self._best_setting_cache[key][1]

    def evaluate_selection(self, fold: OuterFold, selection: ModelSelection) -> SettingEvaluation:
        """Recalibrate and evaluate `selection` on the inner folds of `fold`."""
        (evaluation,) = self._evaluate_scores(
            fold, self.get_validation_logits(fold, selection)[None]
        )
        return evaluation

    def build_ensemble(
        self,
        fold: OuterFold,
        candidates: Sequence[Candidate],
        default_candidates: Sequence[Candidate],
    ) -> ModelSelection:
        """Return the average of each encoder's selection."""
        selections = [
            self.select_model(
                fold, filter_candidates(candidates, default.head_input.model), [default]
            )
            for default in default_candidates
        ]
        return self.average_selections(fold, selections)

    def average_selections(
        self, fold: OuterFold, selections: Sequence[ModelSelection]
    ) -> ModelSelection:
        """Average the calibrated scores of `selections`, and calibrate the average."""
        logits = [self.get_validation_logits(fold, selection) for selection in selections]
        (evaluation,) = self._evaluate_scores(fold, np.mean(logits, axis=0)[None])
        factor = evaluation.inverse_temperature / len(selections)
        members = tuple(
            member._replace(weight=member.weight * factor)
            for selection in selections
            for member in selection.members
        )
        return ModelSelection(members, evaluation.loss, evaluation.group_losses)

    def get_validation_logits(self, fold: OuterFold, selection: ModelSelection) -> np.ndarray:
        """Return the (rows, outputs) logits of `selection` for `fold.validation_rows`."""
        return selection.combine_logits(
            self._get_validation_scores(fold, member.candidate) for member in selection.members
        )

    def get_test_logits(self, fold: OuterFold, selection: ModelSelection) -> np.ndarray:
        """Return the (rows, outputs) logits of `selection` for `fold.test_rows`."""
        return selection.combine_logits(
            self._get_scores(member.candidate, fold.fit_index, fold.test_rows)
            for member in selection.members
        )

    def predict_test_values(self, selections: Sequence[ModelSelection]) -> list[np.ndarray]:
        """Return each outer fold's prediction values, given one selection per outer fold."""
        return [
            to_prediction_values(self.get_test_logits(fold, selection))
            for fold, selection in zip(self.plan.outer_folds, selections, strict=True)
        ]

    def predict_out_of_fold(self, selections: Sequence[ModelSelection]) -> OutOfFoldPredictions:
        """Return the merged test predictions, given one selection per outer fold."""
        return collect_out_of_fold_predictions(self.plan, self.predict_test_values(selections))

    def _evaluate_scores(self, fold: OuterFold, scores: np.ndarray) -> list[SettingEvaluation]:
        return evaluate_settings(
            self.dataset, fold.validation_rows, scores, balance=self.fitter.balance
        )

    def _get_validation_scores(self, fold: OuterFold, candidate: Candidate) -> np.ndarray:
        scores = [self._get_scores(candidate, index, rows) for index, rows in fold.inner_folds]
        return np.concatenate(scores, axis=1)

    def _get_scores(self, candidate: Candidate, fit_index: int, rows: np.ndarray) -> np.ndarray:
        scored_rows, scores = self._scores[candidate, fit_index]
        return scores[:, np.searchsorted(scored_rows, rows)]


def is_clearly_worse(group_losses: np.ndarray, other_group_losses: np.ndarray) -> bool:
    """Return whether the first total loss exceeds the other by over one standard error."""
    differences = group_losses - other_group_losses
    standard_error = differences.std() * len(differences) ** 0.5  # of their sum
    return bool(len(differences) > 1 and differences.sum() > standard_error)


def filter_candidates(candidates: Iterable[Candidate], feature_set_id: str) -> list[Candidate]:
    """Return the candidates that read the feature set `feature_set_id`."""
    return [candidate for candidate in candidates if candidate.head_input.model == feature_set_id]


def collect_out_of_fold_predictions(
    plan: CVPlan, values_by_fold: Sequence[np.ndarray]
) -> OutOfFoldPredictions:
    """Merge the prediction values for the test rows of each outer fold of `plan`."""
    return merge_fold_predictions(
        [
            FoldPredictions(fold.repeat_index, fold.test_rows, values)
            for fold, values in zip(plan.outer_folds, values_by_fold, strict=True)
        ]
    )


def merge_fold_predictions(folds: Sequence[FoldPredictions]) -> OutOfFoldPredictions:
    """Merge `folds` by repeat, keeping only the rows that every repeat predicted."""
    repeats = []
    for repeat_index in sorted({fold.repeat_index for fold in folds}):
        repeat_folds = [fold for fold in folds if fold.repeat_index == repeat_index]
        rows = np.concatenate([fold.rows for fold in repeat_folds])
        values = np.concatenate([fold.values for fold in repeat_folds])
        repeats.append((rows, values))
    common_rows = reduce(np.intersect1d, (np.sort(rows) for rows, _ in repeats))
    values_by_repeat = []
    for rows, values in repeats:
        _, indices, _ = np.intersect1d(rows, common_rows, return_indices=True)
        values_by_repeat.append(values[indices])
    return OutOfFoldPredictions(common_rows, values_by_repeat[0], tuple(values_by_repeat[1:]))
