"""Count the speakers and the audio that a plan's training and test sets could share."""

import numpy as np

from embedstore.heads.evaluation.dataset import LabeledDataset
from embedstore.heads.evaluation.splits import CVPlan
from embedstore.heads.results.analyses import SharedAudioSummary


def count_overlapping_speakers(dataset: LabeledDataset, plan: CVPlan) -> int:
    """Count the test speakers whose group is also in their fold's training or validation rows."""
    groups = dataset.group_indices
    overlap_mask = np.zeros(len(dataset), bool)
    for fold in plan.outer_folds:
        seen_rows = np.concatenate([plan.get_train_rows(fold), fold.validation_rows])
        overlap_mask[fold.test_rows] |= np.isin(groups[fold.test_rows], groups[seen_rows])
    return dataset.count_speakers(overlap_mask)


def summarize_shared_audio(dataset: LabeledDataset, plan: CVPlan) -> SharedAudioSummary:
    _, first_rows = np.unique(dataset.speaker_indices, return_index=True)
    group_sizes = np.bincount(dataset.group_indices[first_rows])
    return {
        "speakers": int(group_sizes[group_sizes > 1].sum()),
        "groups": int((group_sizes > 1).sum()),
        "excluded_speakers": dataset.count_speakers(plan.copied_rows),
        "excluded_segments": len(plan.copied_rows),
        "unreadable_segments": int(dataset.unreadable_mask.sum()),
    }
