"""`embed` as a scikit-learn transformer."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags

from embedstore import defaults
from embedstore.arguments import with_argument_validation
from embedstore.audio import SAMPLE_RATE
from embedstore.embedding.arrays import LayerSelection
from embedstore.embedding.embed import embed
from embedstore.errors import UsageError
from embedstore.paths import PathLike


class Embedder(TransformerMixin, BaseEstimator):
    """A scikit-learn transformer from clips to pooled embeddings, computed by `embed`.

    It learns nothing and holds no weights, so it is cheap to clone and to pickle.

    Parameters
    ----------
    model : str or path
        The encoder: an alias, a Hugging Face name or a checkpoint directory.
    layers : str, int or list of int
        The hidden states to concatenate, such as "all", "6,8", "0-3" or `[-1, 0]`.
    pooling : str
        The statistic over time: "mean", "std" or "max", or several joined by "+".
    rate : int
        The sample rate in hertz of clips that are arrays or tensors.
    channel : str or int, optional
        "left", "right", "mix" or a channel number. By default, the channels are mixed.
    context : float, optional
        The maximum seconds that are encoded at once, from 1 to 120. The default is 30.
    precision : str, optional
        "float32", "float16", "bfloat16" or "int8". The default is float16 on a GPU, and float32 on
        a CPU.
    device : str
        "auto", "cpu", "cuda" or "cuda:N". "auto" uses a GPU if there is one that works.
    """

    def __init__(
        self,
        model: PathLike = defaults.MODEL,
        *,
        layers: LayerSelection = defaults.LAYERS,
        pooling: str = defaults.POOLING,
        rate: int = SAMPLE_RATE,
        channel: str | int | None = None,
        context: float | None = None,
        precision: str | None = None,
        device: str = defaults.DEVICE,
    ) -> None:
        self.model = model
        self.layers = layers
        self.pooling = pooling
        self.rate = rate
        self.channel = channel
        self.context = context
        self.precision = precision
        self.device = device

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        return tags

    def fit(self, X: Any, y: Any = None) -> Self:
        """Do nothing, because the encoder is frozen.

        Parameters
        ----------
        X : array-like
            Ignored.
        y : array-like, optional
            Ignored.

        Returns
        -------
        Embedder
            This instance.
        """
        return self

    def transform(self, X: Any) -> np.ndarray:
        """Embed each row of `X`.

        Parameters
        ----------
        X : list, Series, DataFrame or array
            Paths or waveforms, as a sequence or a single column; or a matrix with one clip's
            samples in each row.

        Returns
        -------
        numpy.ndarray
            float32, of shape (clips, layers * statistics * dim).

        Raises
        ------
        UsageError
            If a parameter is invalid, or `pooling` is None.
        ModelError
            If the model cannot be loaded.
        AudioError
            If a clip is unreadable, silent or too short.
        """
        if not self.pooling:
            raise UsageError(
                "A pipeline needs one vector per clip, so `pooling` must name a statistic, not "
                f"{self.pooling!r}."
            )
        embeddings = with_argument_validation(embed)(_split_rows(X), **self.get_params())
        clip_count, layer_count, dim = embeddings.shape
        return embeddings.reshape(clip_count, layer_count * dim)


def _split_rows(table: Any) -> Any:
    """Convert a two-dimensional `table` to a list of clips, and return anything else unchanged."""
    if len(getattr(table, "shape", ())) != 2:
        return table
    rows = table.to_numpy() if hasattr(table, "columns") else table
    return list(rows[:, 0] if table.shape[1] == 1 else rows)
