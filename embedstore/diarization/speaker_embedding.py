"""Compute speaker embeddings for sliding windows over a recording's speech."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import batched, cycle
from typing import Self

import numpy as np

from embedstore import parallel
from embedstore.audio import SAMPLE_RATE
from embedstore.audio.intervals import Interval, subtract_intervals
from embedstore.audio.vad.detection import detect_speech
from embedstore.audio.waveform import Waveform
from embedstore.diarization.speaker_models import SpeakerModel
from embedstore.embedding.arrays import normalize_l2
from embedstore.encoders.runtime.threads import use_single_thread
from embedstore.errors import AudioError
from embedstore.segmentation.speech_regions import NO_SPEECH_MESSAGE

SPEAKER_WINDOW_LENGTH = round(1.44 * SAMPLE_RATE)
_SAMPLING_HOP_LENGTH = round(0.36 * SAMPLE_RATE)
_MIN_SPEECH_SAMPLES = SAMPLE_RATE // 4  # shorter speech does not identify its speaker
_MAX_NOISE_MATCHED_ENROLLMENTS = 3
_MAX_POOLED_DISTANCE = 0.55  # in units of the model's `speaker_distance`
_MAX_SAMPLED_WINDOWS = 24
_SPEECH_DECAY_SAMPLES = SAMPLE_RATE // 10  # trimmed from both ends of a pause


@dataclass(frozen=True)
class Enrollment:
    """A sample of one speaker."""

    windows: list[np.ndarray]  # each with unit standard deviation
    _centroids_by_digest: dict[str, np.ndarray] = field(default_factory=dict)

    def compute_centroid(self, model: SpeakerModel) -> np.ndarray:
        """Return the centroid of the windows' embeddings, which is cached for each model."""
        if model.weights_digest not in self._centroids_by_digest:
            centroid = compute_centroid(model.embed_windows(self.windows))
            self._centroids_by_digest[model.weights_digest] = centroid
        return self._centroids_by_digest[model.weights_digest]


@dataclass(frozen=True)
class SpeechWindowEmbeddings:
    """A recording's speech, and the speaker features of its windows."""

    sample_count: int  # of the recording
    speech_intervals: list[Interval]
    windows: np.ndarray  # (windows, 2): start and end. No window crosses a pause
    embeddings: np.ndarray  # (windows, dim), with unit length
    spectral_tilt_db: np.ndarray  # (windows,)
    speaker_distance: float  # this and `min_vote` are the speaker model's
    min_vote: float

    def select_windows(self, indices: np.ndarray) -> Self:
        return replace(
            self,
            windows=self.windows[indices],
            embeddings=self.embeddings[indices],
            spectral_tilt_db=self.spectral_tilt_db[indices],
        )


def compute_centroid(embeddings: np.ndarray) -> np.ndarray:
    """Return the mean of the rows of `embeddings`, normalized to unit length."""
    return normalize_l2(embeddings.mean(0))


def embed_speech_windows(waveform: Waveform, model: SpeakerModel) -> SpeechWindowEmbeddings:
    """Detect the speech in `waveform`, and encode its windows. Raises AudioError if none."""
    speech_intervals = detect_speech(waveform).intervals
    windows = list_windows(speech_intervals, SPEAKER_WINDOW_LENGTH, model.hop_length)
    if not windows:
        raise AudioError(NO_SPEECH_MESSAGE)
    return SpeechWindowEmbeddings(
        sample_count=waveform.sample_count,
        speech_intervals=speech_intervals,
        windows=np.array(windows, int).reshape(-1, 2),
        embeddings=embed_intervals(waveform, model, windows),
        spectral_tilt_db=np.array([_compute_tilt_db(waveform.read([span])) for span in windows]),
        speaker_distance=model.speaker_distance,
        min_vote=model.min_vote,
    )


def embed_intervals(
    waveform: Waveform, model: SpeakerModel, intervals: Sequence[Interval]
) -> np.ndarray:
    """Return the embedding of each of `intervals`. All are looped to the length of the longest."""
    length = max(end - start for start, end in intervals)
    batches = (
        _read_windows(waveform, batch, length) for batch in batched(intervals, model.batch_size)
    )
    with use_single_thread():  # batches run in parallel instead
        thread_count = parallel.get_reader_thread_count()
        return np.concatenate(
            list(parallel.map_with_prefetch(model.embed_windows, batches, thread_count))
        )


def _compute_tilt_db(samples: np.ndarray) -> float:
    """Return the power above 600 Hz over that below, which is higher in a raised voice."""
    power = np.abs(np.fft.rfft(samples)) ** 2
    low, middle, high = (len(samples) * hertz // SAMPLE_RATE for hertz in (60, 580, 3980))
    return 10 * np.log10((power[middle:high].sum() + 1e-12) / (power[low:middle].sum() + 1e-12))


def extract_enrollment_windows(waveform: Waveform) -> Enrollment:
    """Sample windows from one speaker's `waveform`. Raises AudioError if it has no speech."""
    windows = _sample_speech_windows(waveform, detect_speech(waveform).intervals)
    if not windows:
        raise AudioError(NO_SPEECH_MESSAGE)
    return Enrollment([window / window.std() for window in windows])


def embed_enrollments(
    enrollments: Sequence[Enrollment],
    waveform: Waveform,
    speech: SpeechWindowEmbeddings,
    model: SpeakerModel,
) -> np.ndarray:
    """Return a centroid for each of `enrollments`, to compare with `speech`, from `waveform`.

    For a model that is sensitive to noise, the best matches are mixed with the recording's own.
    A last row pools the best match with any other samples of the same person.
    """
    centroids = np.stack([enrollment.compute_centroid(model) for enrollment in enrollments])
    ranking = rank_enrollments(centroids, speech)
    if model.is_noise_sensitive:
        noise_windows = _sample_background_noise(waveform, speech.speech_intervals)
        for index in ranking[:_MAX_NOISE_MATCHED_ENROLLMENTS]:
            pairs = zip(enrollments[index].windows, cycle(noise_windows))
            noisy_windows = [window + noise for window, noise in pairs]
            centroids[index] = compute_centroid(model.embed_windows(noisy_windows))
    distances = (1 - centroids @ centroids[ranking[0]]) / model.speaker_distance
    is_same_speaker = distances < _MAX_POOLED_DISTANCE
    return np.vstack([centroids, compute_centroid(centroids[is_same_speaker])])


def rank_enrollments(centroids: np.ndarray, speech: SpeechWindowEmbeddings) -> np.ndarray:
    """Return the indices of `centroids`, from the one that some of `speech` matches best."""
    return np.argsort(-np.quantile(speech.embeddings @ centroids.T, 0.95, axis=0), kind="stable")


def _sample_background_noise(
    waveform: Waveform, speech_intervals: list[Interval]
) -> list[np.ndarray]:
    """Return windows from the quieter pauses, scaled as if the speech had unit level."""
    pauses = [
        (start + _SPEECH_DECAY_SAMPLES, end - _SPEECH_DECAY_SAMPLES)
        for start, end in subtract_intervals((0, waveform.sample_count), speech_intervals)
        if end - start > 3 * _SPEECH_DECAY_SAMPLES
    ]
    if not pauses:
        return [np.zeros(1, np.float32)]
    sampled_pauses = _subsample_intervals(pauses, 2 * _MAX_SAMPLED_WINDOWS)
    noise_windows = sorted(_read_windows(waveform, sampled_pauses), key=np.std)
    speech_windows = _sample_speech_windows(waveform, speech_intervals)
    speech_level = np.median([window.std() for window in speech_windows])
    return [window / speech_level for window in noise_windows[: len(noise_windows) * 3 // 4 + 1]]


def _sample_speech_windows(
    waveform: Waveform, speech_intervals: Sequence[Interval]
) -> list[np.ndarray]:
    windows = list_windows(speech_intervals, SPEAKER_WINDOW_LENGTH, _SAMPLING_HOP_LENGTH)
    return _read_windows(waveform, _subsample_intervals(windows, _MAX_SAMPLED_WINDOWS))


def list_windows(
    speech_intervals: Sequence[Interval], length: int, hop_length: int
) -> list[Interval]:
    """Cover each of `speech_intervals` with evenly spaced windows."""
    windows = []
    for speech_start, speech_end in speech_intervals:
        if speech_end - speech_start < _MIN_SPEECH_SAMPLES:
            continue
        last_start = max(speech_end - length, speech_start)
        window_count = round((last_start - speech_start) / hop_length) + 1
        for start in np.linspace(speech_start, last_start, window_count).astype(int).tolist():
            windows.append((start, min(start + length, speech_end)))
    return windows


def _subsample_intervals(intervals: list[Interval], max_count: int) -> list[Interval]:
    return intervals[:: 1 + len(intervals) // (max_count + 1)]


def _read_windows(
    waveform: Waveform, intervals: Sequence[Interval], length: int = SPEAKER_WINDOW_LENGTH
) -> list[np.ndarray]:
    """Read one window from the start of each of `intervals`, looping any that is too short."""
    return [
        np.resize(waveform.read([(start, min(end, start + length))]), length)
        for start, end in intervals
    ]
