"""Select segments by speaker, for fitting and evaluating voiceprints."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from embedstore.errors import UsageError
from embedstore.option_names import format_command

MAX_CLIPS_PER_SPEAKER = 12


class SpeakerRows(NamedTuple):
    """Segments, and the speaker of each."""

    rows: np.ndarray  # positions in the store's segment table
    speakers: np.ndarray  # indices into the sorted speaker ids


def select_unique_speaker_rows(segments: pd.DataFrame) -> SpeakerRows:
    """Select those of `segments` that have a speaker, keeping one for each key."""
    selected = segments[segments["speaker"].notna()].drop_duplicates("key")
    if selected.empty:
        raise UsageError(
            "No segment has a speaker. Provide speaker ids in a manifest, or with "
            f"{format_command('extract', pattern='{speaker}/*.wav')}."
        )
    speakers, _ = selected["speaker"].factorize(sort=True)
    return SpeakerRows(selected.index.to_numpy(), speakers)


def rank_within_speaker(speakers: np.ndarray) -> np.ndarray:
    """Return, for each element of `speakers`, the number of earlier ones that equal it."""
    return pd.Series(speakers).groupby(speakers).cumcount().to_numpy()


def subsample_per_speaker(speakers: np.ndarray, max_count: int) -> np.ndarray:
    """Return the sorted indices of a fixed random sample of up to `max_count` per speaker."""
    order = np.random.default_rng(0).permutation(len(speakers))
    return np.sort(order[rank_within_speaker(speakers[order]) < max_count])


def assign_speaker_groups(speakers: np.ndarray, group_count: int, seed: int) -> np.ndarray:
    """Split the speakers at random into `group_count` groups, and return each element's group."""
    permutation = np.random.default_rng(seed).permutation(speakers.max(initial=0) + 1)
    return permutation[speakers] % group_count


def compute_overlap_mask(segments: pd.DataFrame, audio_extents: pd.DataFrame) -> np.ndarray:
    """Return a square mask of the pairs of `segments` that share audio.

    `audio_extents` identifies their recordings by content, so copies of a file and windows of a
    stream overlap too.
    """
    recordings, _ = audio_extents["recording"].factorize()
    starts = segments["start"].to_numpy()
    ends = segments["end"].to_numpy()
    return (recordings[:, None] == recordings) & (starts[:, None] < ends) & (starts < ends[:, None])
