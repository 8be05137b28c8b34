"""The interface through which the service reads runs. `heads`, a higher layer, implements it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from embedstore.embedding.encoding import EncodeRequest
from embedstore.embedding.model import EmbeddingModel
from embedstore.paths import PathLike
from embedstore.segmentation.preparation import SegmentEmbeddings
from embedstore.segmentation.recipe import SegmentationRecipe
from embedstore.service.results import JsonObject
from embedstore.store.feature_sets import FeatureSetSpec

if TYPE_CHECKING:  # it imports torch
    from embedstore.diarization.speaker_models import SpeakerModel


class RunEncoder(NamedTuple):
    """A feature set that a run's model reads."""

    spec: FeatureSetSpec
    directory: str | None  # of the fine-tuned encoder, if the run contains one


class AudioPredictions(NamedTuple):
    """A model's predictions for one upload or one window of a stream."""

    overall: JsonObject
    segments: Sequence[JsonObject]


@dataclass(frozen=True)
class RunPredictor:
    """A run's model, bound to the loaded encoders."""

    encode_requests: dict[str, EncodeRequest]  # by feature-set id
    recipe: SegmentationRecipe
    load_speaker_model: Callable[[], "SpeakerModel"]  # the one that diarized the training audio
    # Takes the embeddings for each request, and the segments' recording conditions if known.
    predict_segments: Callable[[Sequence[SegmentEmbeddings], np.ndarray | None], AudioPredictions]
    # For a model that reads transcripts: returns the embeddings that follow those of the requests.
    embed_texts: Callable[[Sequence[str]], list[SegmentEmbeddings]] | None = None


class RunRepository(Protocol):
    """A store's runs. `name` comes from a client; `models` are the loaded encoders, by set id."""

    def register_run(self, run: PathLike) -> list[RunEncoder]:
        """Serve `run` even if it is outside the store, and return the encoders that it needs."""

    def find_ensemble_specs(self, spec: FeatureSetSpec) -> list[FeatureSetSpec]:
        """Return the feature sets of every run whose model reads `spec`."""

    def list_runs(self, models: Mapping[str, EmbeddingModel]) -> Sequence[JsonObject]:
        """Describe each finished or registered run, and whether `models` suffice to apply it."""

    def list_worst_errors(self, name: str, limit: int) -> Sequence[JsonObject]:
        """Return up to `limit` evaluation units, largest error first."""

    def list_speaker_predictions(self, name: str, speaker: str) -> Sequence[JsonObject]:
        """Return the out-of-fold prediction for each segment of `speaker`, over all repeats."""

    def read_report(self, name: str) -> bytes:
        """Return the run's HTML report, which contains no path on the server."""

    def load_predictor(
        self, name: str, models: Mapping[str, EmbeddingModel], prevalence: float | None = None
    ) -> RunPredictor:
        """Load the run's model. Raises UsageError if the service cannot apply it."""
