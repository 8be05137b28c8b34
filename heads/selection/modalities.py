"""Select a model among a sweep's voice and text candidates: either modality, or their average."""

from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

from embedstore.heads.evaluation.splits import OuterFold
from embedstore.heads.selection.fitting import Candidate
from embedstore.heads.selection.grid import CandidateGrid
from embedstore.heads.selection.nested_cv import ModelSelection, NestedSearch, is_clearly_worse


class ModalitySelections(NamedTuple):
    voice: ModelSelection
    text: ModelSelection
    both: ModelSelection  # the members of `voice`, followed by those of `text`


def select_per_modality(
    search: NestedSearch, grid: CandidateGrid, fold: OuterFold, candidates: Sequence[Candidate]
) -> ModalitySelections:
    """Select among the voice and among the text `candidates`, as a sweep of either alone would."""
    text_candidates = [c for c in candidates if c.head_input.model in grid.text_set_ids]
    voice_candidates = [c for c in candidates if c.head_input.model not in grid.text_set_ids]
    voice = search.select_model(fold, voice_candidates, grid.default_candidates)
    text = search.select_model(fold, text_candidates)
    return ModalitySelections(voice, text, search.average_selections(fold, [voice, text]))


def select_headline_model(
    search: NestedSearch, grid: CandidateGrid, fold: OuterFold, candidates: Sequence[Candidate]
) -> ModelSelection:
    """Select among `candidates`. With both modalities, their average is the default model."""
    if not grid.has_both_modalities:
        return search.select_model(fold, candidates, grid.default_candidates)
    voice, text, both = select_per_modality(search, grid, fold, candidates)
    best = min(voice, text, key=attrgetter("loss"))
    return best if is_clearly_worse(both.group_losses, best.group_losses) else both
