"""The encoder's input in a full phase: each segment's audio, or the output of the frozen part.

A segment longer than the feature set's context is read in chunks, as in extraction.
"""

import numpy as np

from embedstore.audio import SAMPLE_RATE, spans
from embedstore.audio.waveform import Waveform
from embedstore.errors import AudioError
from embedstore.extraction import backfill
from embedstore.extraction.feature_set_target import FeatureSetTarget
from embedstore.heads.evaluation.dataset import LabeledDataset
from embedstore.progress import track_progress
from embedstore.store import segment_audio
from embedstore.store.reader import Store


class CachedActivations:
    """The frozen part's output, as the one array of `target`. Missing rows are encoded first."""

    def __init__(
        self, store: Store, dataset: LabeledDataset, target: FeatureSetTarget, device: str
    ) -> None:
        backfill.fill_missing_features(store, dataset.segments["key"], target, device)
        (self._array_name,) = target.arrays
        self._store_indices = dataset.store_indices
        self._features = store.features(target.resolved_spec.id)

    def count_chunks(self, row: int) -> int:
        return self._features.count_chunks(self._store_indices[row], self._array_name)

    def read_chunk(self, row: int, chunk_index: int) -> np.ndarray:
        return self._features.read_array(self._store_indices[row], self._array_name, chunk_index)


class DecodedWaveforms:
    """Audio decoded once into an unlinked file, so that a killed process leaves none on disk."""

    def __init__(self, store: Store, dataset: LabeledDataset, context_samples: int) -> None:
        self._key_indices, keys = dataset.segments["key"].factorize()  # rows may share their audio
        self._buffer = Waveform(store.path)
        self._chunks_by_key_index = {}  # each chunk's spans in the buffer
        total_seconds = dataset.segments.drop_duplicates("key")["duration"].sum()
        segments = segment_audio.iter_segment_audio(store, keys.to_series(), np.arange(len(keys)))
        with track_progress("Decoding", total_seconds) as advance_progress:
            for location, waveform in segments:
                if isinstance(waveform, AudioError):
                    raise segment_audio.make_unusable_audio_error(store, location.key, waveform)
                start = self._buffer.sample_count
                source_spans = waveform.clamp_spans(spans.parse_spans(location.spans))
                for chunk_spans in spans.split_spans_evenly(source_spans, context_samples):
                    self._buffer.append_samples(waveform.read(chunk_spans))
                end = self._buffer.sample_count
                chunks = spans.split_spans_evenly([(start, end)], context_samples)
                self._chunks_by_key_index[location.row_index] = chunks
                advance_progress((end - start) / SAMPLE_RATE)

    def count_chunks(self, row: int) -> int:
        return len(self._chunks_by_key_index[self._key_indices[row]])

    def read_chunk(self, row: int, chunk_index: int) -> np.ndarray:
        return self._buffer.read(self._chunks_by_key_index[self._key_indices[row]][chunk_index])

    def close(self) -> None:
        self._buffer.close()


TrainingInputs = CachedActivations | DecodedWaveforms
