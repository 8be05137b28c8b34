"""Sentence-embedding models, which sentence-transformers runs on transcripts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from embedstore import defaults
from embedstore.encoders.checkpoint import find_weight_files
from embedstore.errors import ModelError

if TYPE_CHECKING:
    from sentence_transformers import SentenceTransformer

TEXT_MODEL_NAME = "text"
TEXT_MODEL_PREFIX = f"{TEXT_MODEL_NAME}:"  # followed by a hub name or a directory

_MODEL_NAME_HINT = (
    f"Pass {TEXT_MODEL_NAME}, or {TEXT_MODEL_PREFIX} followed by the hub name or the directory of "
    "a sentence-transformers model."
)
_MAX_REASON_LENGTH = 300


class TextCheckpoint(NamedTuple):
    location: str  # a hub name or an absolute path
    revision: str | None  # the commit hash on the Hugging Face hub
    weights: tuple[Path, ...]

    @property
    def name(self) -> str:
        """The short name that labels a feature set."""
        if self.location == defaults.TEXT_MODEL:
            return TEXT_MODEL_NAME
        return TEXT_MODEL_PREFIX + Path(self.location).name


class TextEmbeddings(NamedTuple):
    vectors: np.ndarray  # float32 (texts, dim)
    split_count: int  # of the texts that exceeded the model's maximum sequence length


def is_text_model(model: str) -> bool:
    return model == TEXT_MODEL_NAME or model.startswith(TEXT_MODEL_PREFIX)


def find_text_checkpoint(model: str, revision: str | None = None) -> TextCheckpoint:
    """Resolve `text`, `text:NAME` or a bare NAME, without importing torch. Raises ModelError."""
    name = model.removeprefix(TEXT_MODEL_PREFIX)
    name = defaults.TEXT_MODEL if model == TEXT_MODEL_NAME else name
    if not name:
        raise ModelError(f"{model!r} names no model. {_MODEL_NAME_HINT}")
    return TextCheckpoint(*find_weight_files(name, revision, _MODEL_NAME_HINT))


class SentenceEncoder:
    """A loaded model. It never runs code from the model's repository, and never truncates."""

    def __init__(self, checkpoint: TextCheckpoint, device_name: str) -> None:
        self._model = _load_model(checkpoint, device_name)
        self.dim = int(self._model.get_embedding_dimension() or 0)
        prompt = self._model.prompts.get(self._model.default_prompt_name or "") or ""
        overhead = len(self._model.tokenizer(prompt)["input_ids"])  # with the special tokens
        self._max_tokens = (self._model.max_seq_length or 0) - overhead

    def encode_texts(self, texts: Sequence[str]) -> TextEmbeddings:
        """Embed each text. That of a long one is the token-weighted mean of its equal chunks."""
        from embedstore.encoders.runtime.precision import use_full_precision

        chunks_by_text = list(map(self._split_text, texts, self._count_tokens(texts)))
        chunks, token_counts = zip(*(item for text in chunks_by_text for item in text), strict=True)
        with use_full_precision(self._model.device):
            chunk_vectors = self._model.encode(list(chunks), show_progress_bar=False)
        chunk_counts = np.array(list(map(len, chunks_by_text)))
        offsets = np.cumsum(chunk_counts) - chunk_counts
        weights = np.maximum(token_counts, 1)[:, None]
        sums = np.add.reduceat(np.asarray(chunk_vectors) * weights, offsets)
        vectors = (sums / np.add.reduceat(weights, offsets)).astype(np.float32)
        return TextEmbeddings(vectors, int((chunk_counts > 1).sum()))

    def _count_tokens(self, texts: Sequence[str]) -> list[int]:
        encoded = self._model.tokenizer(
            list(texts), add_special_tokens=False, truncation=False, verbose=False
        )
        return list(map(len, encoded["input_ids"]))

    def _split_text(self, text: str, token_count: int) -> list[tuple[str, int]]:
        """Return chunks of `text` that fit the model, each with its token count."""
        from embedstore.text import split_words  # imports pandas, which part writers must not load

        if token_count <= self._max_tokens or len(text) == 1:
            return [(text, token_count)]
        words = split_words(text)
        if len(words) == 1:
            words = list(text)
        chunk_count = min(-(-token_count // self._max_tokens), len(words))
        bounds = np.linspace(0, len(words), chunk_count + 1).round().astype(int)
        chunks = ["".join(words[start:end]) for start, end in pairwise(bounds)]
        parts = map(self._split_text, chunks, self._count_tokens(chunks))
        return [item for part in parts for item in part]


def _load_model(checkpoint: TextCheckpoint, device_name: str) -> "SentenceTransformer":
    try:
        from sentence_transformers import SentenceTransformer
    except ModuleNotFoundError as error:
        raise ModelError(
            "Text models need sentence-transformers. In the checkout, run: pip install '.[text]'"
        ) from error
    from embedstore.encoders.runtime.device import ComputeDevice

    device = ComputeDevice("cuda" if device_name == "cuda:all" else device_name)
    load = partial(
        SentenceTransformer,
        checkpoint.location,
        revision=checkpoint.revision,
        device=str(device.torch_device),
        trust_remote_code=False,
        model_kwargs={"dtype": "float32"},
    )
    with _disable_progress_bars():
        # The library would replace missing modules by defaults, so a partial cache is not used.
        if checkpoint.revision and _has_cached_modules(checkpoint):
            with suppress(Exception):
                return load(local_files_only=True)
        try:
            return load()
        except Exception as error:  # a repository's files can fail in any of three libraries
            reason = str(error).partition("\n")[0][:_MAX_REASON_LENGTH].rstrip(".")
            if "trust_remote_code" in str(error):
                reason = "it needs code from its repository, which is never run"
            raise ModelError(
                f"Cannot use the text model {checkpoint.location!r}: {reason}. {_MODEL_NAME_HINT}"
            ) from error


def _has_cached_modules(checkpoint: TextCheckpoint) -> bool:
    """Return whether the pooling module, which is downloaded after the tokenizer, is cached."""
    return any(checkpoint.weights[0].parent.glob("*_Pooling/config.json"))


@contextmanager
def _disable_progress_bars() -> Iterator[None]:
    from transformers.utils import logging

    was_enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            logging.enable_progress_bar()
