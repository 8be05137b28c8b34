"""Convert vectors and errors to HTTP responses."""

import io
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import orjson
from starlette.responses import Response

from embedstore import errors
from embedstore.embedding.arrays import EmbeddingReader, parse_layers, parse_statistics
from embedstore.store.feature_sets import FeatureSetSpec

# The status and message template of each error class; the first match applies. The messages of
# store and model errors are replaced, because they contain paths on the server.
ERROR_RESPONSES: dict[type[Exception], tuple[int, str]] = {
    errors.NotFoundError: (404, "{error}"),
    errors.TooLongError: (413, "The audio is {error}."),
    errors.AudioError: (422, "Cannot use this audio: {error}."),
    errors.UsageError: (422, "{error}"),
    errors.SourceError: (422, "{error}"),
    errors.CoverageError: (409, "That array is not stored for some of these segments."),
    errors.EmbedstoreError: (500, "The store or the model failed. Run `embedstore verify`."),
    OSError: (507, "The server could not read or write its disk."),
}


def get_error_status_and_message(error: Exception) -> tuple[int, str]:
    """Return the HTTP status for `error`, and a message that is safe to send to a client."""
    error_class = next(cls for cls in ERROR_RESPONSES if isinstance(error, cls))
    status, template = ERROR_RESPONSES[error_class]
    return status, template.format(error=error)


def serialize_json(value: object) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)


def make_json_response(
    value: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(serialize_json(value), status, headers, "application/json")


def make_npy_response(array: np.ndarray) -> Response:
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return Response(buffer.getvalue(), media_type="application/x-npy")


@dataclass(frozen=True)
class VectorSelection:
    """The layers and pooling statistics that a client requested."""

    layers: list[int]
    pooling: str
    values_per_segment: int

    @classmethod
    def from_parameters(cls, spec: FeatureSetSpec, layers: str, pooling: str) -> Self:
        layer_indices = parse_layers(layers, spec.layers, spec.name)
        # URL decoding turns the + in `mean+std` into a space.
        statistics = dict.fromkeys(parse_statistics(pooling.replace(" ", "+")))
        values_per_segment = len(layer_indices) * spec.dim * len(statistics)
        return cls(layer_indices, "+".join(statistics), values_per_segment)

    def read_vectors(self, reader: EmbeddingReader, rows: np.ndarray) -> np.ndarray:
        """Return the vectors of `rows`, as float32 of shape (segments, layers, width)."""
        return np.stack([reader.pooled(layer, self.pooling, rows) for layer in self.layers], axis=1)
