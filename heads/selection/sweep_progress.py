"""A sweep's progress, in which each fit counts by its estimated duration."""

from collections.abc import Iterable
from dataclasses import dataclass

from embedstore.heads.evaluation.splits import FitRows
from embedstore.heads.models.inputs import HeadInput
from embedstore.heads.selection.costs import FitCostModel
from embedstore.progress import ProgressTracker


@dataclass(frozen=True)
class SweepProgress:
    tracker: ProgressTracker  # in the seconds of `costs`
    costs: FitCostModel

    def finish_fit(self, head_input: HeadInput, head: str, fit: FitRows) -> None:
        self.tracker(self.costs.estimate_seconds(head_input, head, [fit]))

    def skip_fits(self, head_input: HeadInput, head: str, fits: Iterable[FitRows]) -> None:
        """Remove cached `fits` from the total. Counted as finished, they would inflate the rate."""
        self.tracker.total -= self.costs.estimate_seconds(head_input, head, fits)
