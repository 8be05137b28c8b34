"""Decide which groups of a recording's windows belong to each speaker, and which to neither.

Distances are relative: 0 for one speaker in one condition, and about 1 for two speakers.
"""

from dataclasses import dataclass, field

import numpy as np

from embedstore.diarization.bisection import Split, WindowSimilarities
from embedstore.diarization.speaker_embedding import SpeechWindowEmbeddings, compute_centroid
from embedstore.errors import AudioError
from embedstore.option_names import format_command

_MIN_SPEAKER_DISTANCE = 0.27  # below it, two groups are always one voice
_ONE_VOICE_DISTANCE = 0.38  # below it, they are one voice unless the seed separates them
_TWO_VOICE_DISTANCE = 0.55  # above it, they are two unless the microphone or vocal effort changed
_MAX_CONDITION_DISTANCE = 0.75  # above it, they are always two
# A distance is small if it is under this fraction of that between the recording's two speakers.
_SMALL_DISTANCE_RATIO = 0.7
_MAX_SUBSPLIT_DISTANCE_RATIO = 0.45  # for a suspect split, whose groups must each be compact
_EFFORT_TILT_DIFFERENCE_DB = 6  # a larger difference in spectral tilt indicates vocal effort
_MAX_INTERLEAVED_FRACTION = 0.2  # of the smaller of two consecutive groups
_MAX_UNASSIGNED_FRACTION = 1 / 3  # of the windows that are not the interviewer's
_MAX_SPLIT_DEPTH = 2


@dataclass
class SpeakerGroups:
    """Arrays of window indices. A speaker has one for each condition, such as a microphone."""

    speakers: list[list[np.ndarray]]
    doubtful: list[np.ndarray] = field(default_factory=list)  # could be anybody's
    third_voice: list[np.ndarray] = field(default_factory=list)


class SpeakerGrouper:
    """Groups the windows of `speech`. `seed` is the embedding of the interviewer's enrollment."""

    def __init__(self, speech: SpeechWindowEmbeddings, seed: np.ndarray | None) -> None:
        self._speech = speech
        self._seed = seed
        self._similarities = WindowSimilarities(
            speech.windows, speech.embeddings, speech.speaker_distance
        )
        self._all_indices = np.arange(len(speech.windows))

    def validate_one_speaker(self) -> None:
        """Raise AudioError if the windows seem to be of more than one speaker."""
        split = self._similarities.split_windows(self._all_indices, min_group_fraction=0.02)
        if split and self._has_two_voices(split) and not self._is_explained_by_effort(split):
            raise AudioError(
                "it seems to contain two voices; if it contains one, use "
                f"{format_command('extract', speech=True)}"
            )

    def group_two_speakers(self) -> SpeakerGroups:
        """Return two speakers' groups; with a seed, the speaker who is nearer to it comes first.

        Raises AudioError if there seems to be one speaker, or a third who says much.
        """
        split = self._similarities.split_windows(self._all_indices, 0.02, self._seed)
        if not split or not self._has_two_voices(split):
            raise AudioError("it seems to contain one voice, or two that cannot be distinguished")
        if self._is_split_unreliable(split):
            raise AudioError("its voices vary too much, or are too similar, to be distinguished")
        max_distance = min(_ONE_VOICE_DISTANCE, _SMALL_DISTANCE_RATIO * split.distance)
        sides = [self._subdivide_group(side, max_distance) for side in split.groups]
        if self._seed is not None:
            sides.sort(key=lambda side: min(map(self._compute_seed_distance, side)))
            sides[0].sort(key=self._compute_seed_distance)
        groups = self._assign_groups(sides)
        self._validate_unassigned_fraction(groups)
        return groups

    def _has_two_voices(self, split: Split) -> bool:
        if self._are_consecutive(*split.groups):
            return split.distance > (
                _TWO_VOICE_DISTANCE if self._is_confirmed(split) else _MAX_CONDITION_DISTANCE
            )
        if self._is_confirmed(split):
            return split.distance > _MIN_SPEAKER_DISTANCE
        return split.distance > _ONE_VOICE_DISTANCE

    def _is_confirmed(self, split: Split) -> bool:
        """Return whether one group is much nearer to the seed than it is to the other group."""
        if self._seed is None:
            return False
        seed_distance = min(map(self._compute_seed_distance, split.groups))
        return seed_distance < _SMALL_DISTANCE_RATIO * split.distance

    def _is_explained_by_effort(self, split: Split) -> bool:
        """Return whether `split` may separate raised from calm speech."""
        first_tilt_db, second_tilt_db = (
            self._speech.spectral_tilt_db[group].mean() for group in split.groups
        )
        is_tilted = abs(first_tilt_db - second_tilt_db) > _EFFORT_TILT_DIFFERENCE_DB
        return is_tilted and split.distance < _MAX_CONDITION_DISTANCE

    def _is_split_unreliable(self, split: Split) -> bool:
        """Return whether `split` may follow the manner of speaking, with both people in a group."""
        seed_distance = np.inf
        if self._seed is not None:
            seed_distance = min(map(self._compute_seed_distance, split.groups))
        # Both groups are further from the seed than from each other, so it is no evidence.
        is_unsupported = split.distance < min(_TWO_VOICE_DISTANCE, seed_distance)
        is_suspect = is_unsupported or (
            seed_distance > _MIN_SPEAKER_DISTANCE and self._is_explained_by_effort(split)
        )
        subsplits = (self._similarities.split_windows(group, 0.1) for group in split.groups)
        return is_suspect and any(
            subsplit.distance > _MAX_SUBSPLIT_DISTANCE_RATIO * split.distance
            and not self._are_consecutive(*subsplit.groups)
            for subsplit in filter(None, subsplits)
        )

    def _subdivide_group(
        self, group: np.ndarray, max_distance: float, depth: int = _MAX_SPLIT_DEPTH
    ) -> list[np.ndarray]:
        """Split `group` while its halves are over `max_distance` apart. The largest is first."""
        split = self._similarities.split_windows(group, min_group_fraction=0.05) if depth else None
        if not split or split.distance <= max_distance:
            return [group]
        parts = [
            part
            for half in split.groups
            for part in self._subdivide_group(half, max_distance, depth - 1)
        ]
        return sorted(parts, key=len, reverse=True)

    def _assign_groups(self, sides: list[list[np.ndarray]]) -> SpeakerGroups:
        """Take the first group of each of two `sides` as a speaker, and assign the others."""
        groups = SpeakerGroups([side[:1] for side in sides])
        for index, (core, *other_groups) in enumerate(sides):
            other_core = sides[1 - index][0]
            for group in other_groups:
                distances = [
                    self._similarities.compute_distance(group, voice)
                    for voice in (core, other_core)
                ]
                if min(distances) > _MAX_CONDITION_DISTANCE:
                    groups.third_voice.append(group)
                elif distances[0] < distances[1] and (
                    self._are_consecutive(group, core)
                    or (
                        distances[0] < _TWO_VOICE_DISTANCE
                        and self._does_seed_agree(group, core, other_core)
                    )
                ):
                    groups.speakers[index].append(group)
                else:
                    groups.doubtful.append(group)
        return groups

    def _does_seed_agree(self, group: np.ndarray, core: np.ndarray, other_core: np.ndarray) -> bool:
        """Return whether the distance of `group` to any seed is more like that of `core`."""
        if self._seed is None:
            return True
        distance, core_distance, other_distance = map(
            self._compute_seed_distance, (group, core, other_core)
        )
        return abs(distance - core_distance) < abs(distance - other_distance)

    def _validate_unassigned_fraction(self, groups: SpeakerGroups) -> None:
        """Raise AudioError if so much is neither speaker's that it could be the participant."""
        window_counts = [sum(map(len, speaker)) for speaker in groups.speakers]
        participant_count = min(window_counts) if self._seed is None else window_counts[1]
        unassigned_count = sum(map(len, groups.third_voice + groups.doubtful))
        if unassigned_count > _MAX_UNASSIGNED_FRACTION * (unassigned_count + participant_count):
            raise AudioError(
                "it seems to contain three voices or more"
                if groups.third_voice
                else "it seems to contain three voices, or two that vary too much"
            )

    @staticmethod
    def _are_consecutive(first: np.ndarray, second: np.ndarray) -> bool:
        """Return whether one group fills a period from which the other is absent.

        People in a conversation alternate, whereas a level or a microphone changes for a period.
        """
        max_count = _MAX_INTERLEAVED_FRACTION * min(len(first), len(second))
        for group, other in ((first, second), (second, first)):
            start, end = np.quantile(group, [0.1, 0.9])
            if np.count_nonzero((start < other) & (other < end)) <= max_count:
                return True
        return False

    def _compute_seed_distance(self, group: np.ndarray) -> float:
        cosine = compute_centroid(self._speech.embeddings[group]) @ self._seed
        return float(1 - cosine) / self._speech.speaker_distance
