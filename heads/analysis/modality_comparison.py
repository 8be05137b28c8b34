"""Score the voice, the text and both on the same folds, with their paired differences."""

from embedstore.heads.evaluation.metrics import BootstrapScorer
from embedstore.heads.results.analyses import ModalityComparison
from embedstore.heads.selection.grid import CandidateGrid
from embedstore.heads.selection.modalities import select_per_modality
from embedstore.heads.selection.nested_cv import NestedSearch


def compare_modalities(
    search: NestedSearch, grid: CandidateGrid, scorer: BootstrapScorer
) -> ModalityComparison:
    """Compare the first-stage selections, since the second stage races only one of the inputs."""
    fold_selections = [
        select_per_modality(search, grid, fold, grid.candidates) for fold in search.plan.outer_folds
    ]
    voice, text, both = map(search.predict_out_of_fold, zip(*fold_selections, strict=True))
    return {
        "voice": scorer.compute_primary_score(voice),
        "text": scorer.compute_primary_score(text),
        "both": scorer.compute_primary_score(both),
        "voice_minus_text": scorer.compute_paired_difference(voice, text),
        "both_minus_voice": scorer.compute_paired_difference(both, voice),
        "both_minus_text": scorer.compute_paired_difference(both, text),
    }
