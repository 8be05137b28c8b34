"""The text feature sets of an experiment, and the segments that it can use with them."""

import hashlib
from collections.abc import Sequence

import numpy as np

from embedstore.errors import UsageError
from embedstore.heads.evaluation.options import parse_list_option
from embedstore.message_log import MessageLog, format_count
from embedstore.option_names import format_command, format_option
from embedstore.store.features import Features
from embedstore.store.reader import Store

# By default, text is not used if that would drop more of the speakers, or of the segments.
_MAX_DROPPED_SPEAKER_FRACTION = 0.1
_MAX_DROPPED_SEGMENT_FRACTION = 0.5


class TextSelector:
    """Decides which text sets a sweep uses. After `select_rows`, `default_sets` has those to add.

    `model` and `robustness` are the sweep's options.
    """

    def __init__(
        self, store: Store, model: str | Sequence[str] | None, robustness: bool, notes: MessageLog
    ) -> None:
        self._store = store
        self._names = parse_list_option(model)
        self._robustness = robustness
        self._notes = notes
        self.default_sets: list[Features] = []

    def select_rows(self, store_indices: np.ndarray) -> np.ndarray:
        """Return `store_indices`, without the segments that have no words if text is used."""
        store = self._store
        text_sets = [store.features(spec.id) for spec in store.specs if spec.is_text]
        if not text_sets:
            return store_indices
        kept_indices = store_indices[(store.text_keys.iloc[store_indices] != "").to_numpy()]
        if self._names or len(text_sets) == len(store.specs):
            named_sets = list(map(store.features, self._names)) or text_sets
            uses_text = any(features.spec.is_text for features in named_sets)
            self.default_sets = [] if self._names else text_sets
        else:
            self.default_sets = self._select_default_sets(text_sets, store_indices, kept_indices)
            uses_text = bool(self.default_sets)
        if not uses_text:
            return store_indices
        if not len(kept_indices):
            raise UsageError(
                "No selected segment has a transcript. Give their source one, and repeat "
                f"{format_command('extract')}."
            )
        if dropped_count := len(store_indices) - len(kept_indices):
            self._notes.warn(
                f"Leaving out {format_count(dropped_count, 'segment')} with no words, so that "
                "every feature set is scored on the same segments."
            )
        return kept_indices

    def _select_default_sets(
        self, text_sets: list[Features], store_indices: np.ndarray, kept_indices: np.ndarray
    ) -> list[Features]:
        speakers = self._store.segments["speaker"]
        speaker_count = speakers.iloc[store_indices].nunique()
        dropped_speakers = speaker_count - speakers.iloc[kept_indices].nunique()
        dropped_segments = len(store_indices) - len(kept_indices)
        reason = None
        if self._robustness:
            reason = "degrading the audio does not change"
        elif (
            dropped_speakers > _MAX_DROPPED_SPEAKER_FRACTION * speaker_count
            or dropped_segments > _MAX_DROPPED_SEGMENT_FRACTION * len(store_indices)
        ):
            reason = (
                f"has no words for {format_count(dropped_segments, 'segment')} and for "
                f"{format_count(dropped_speakers, 'whole speaker')}"
            )
        selected_sets = []
        for features in text_sets:
            if reason:
                self._notes.warn(
                    f"Leaving out the feature set {features.name}, which {reason}. To include it, "
                    f"name it and the voice's set in {format_option('model')}."
                )
            elif features.covered()[kept_indices].all():
                selected_sets.append(features)
            else:
                self._notes.warn(
                    f"Leaving out the feature set {features.name}, which is missing for some "
                    f"transcripts. Repeat {format_command('extract')} to embed them."
                )
        return selected_sets


def compute_transcripts_digest(store: Store, store_indices: np.ndarray) -> str:
    """Return a hash of the segments' words, so that an edit gives a run another name."""
    return hashlib.sha256("".join(store.text_keys.iloc[store_indices]).encode()).hexdigest()[:16]
