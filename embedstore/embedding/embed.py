"""`embed`: compute embeddings of arrays or files, without a store."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import chain
from numbers import Number
from typing import Any, NamedTuple, overload

import numpy as np

from embedstore import defaults, parallel
from embedstore.audio import SAMPLE_RATE, conversion, spans
from embedstore.audio.recordings import Recording
from embedstore.audio.waveform import Waveform
from embedstore.embedding.arrays import (
    EncodedChunk,
    LayerSelection,
    format_frames_array_name,
    parse_statistics,
    resolve_layer_order,
)
from embedstore.embedding.encoding import (
    AudioChunk,
    EncodeRequest,
    InMemoryEmbeddings,
    collect_encoded_chunks,
    encode_segments,
    split_into_chunks,
)
from embedstore.embedding.model import EmbeddingModel, validate_encoder_settings
from embedstore.encoders.checkpoint import find_checkpoint
from embedstore.encoders.runtime.device import ComputeDevice
from embedstore.errors import AudioError, UsageError
from embedstore.paths import PathLike, resolve_local_path


class FrameEmbeddings(NamedTuple):
    """The unpooled hidden states of one clip."""

    values: np.ndarray
    """float32, of shape (layers, frames, dim)."""
    times: np.ndarray
    """The center of each frame, in seconds from the start of the clip."""


@overload
def embed(
    audio: Any,
    rate: int = ...,
    *,
    model: PathLike = ...,
    layers: LayerSelection = ...,
    pooling: str = ...,
    channel: str | int | None = ...,
    track: int | None = ...,
    context: float | None = ...,
    precision: str | None = ...,
    device: str = ...,
) -> np.ndarray: ...
@overload
def embed(
    audio: Any,
    rate: int = ...,
    *,
    model: PathLike = ...,
    layers: LayerSelection = ...,
    pooling: None,
    channel: str | int | None = ...,
    track: int | None = ...,
    context: float | None = ...,
    precision: str | None = ...,
    device: str = ...,
) -> list[FrameEmbeddings]: ...
def embed(
    audio: Any,
    rate: int = SAMPLE_RATE,
    *,
    model: PathLike = defaults.MODEL,
    layers: LayerSelection = defaults.LAYERS,
    pooling: str | None = defaults.POOLING,
    channel: str | int | None = None,
    track: int | None = None,
    context: float | None = None,
    precision: str | None = None,
    device: str = defaults.DEVICE,
) -> np.ndarray | list[FrameEmbeddings]:
    """Compute the embeddings that `extract` would store for the same audio, without a store.

    The encoder stays in memory for the next call. `unload` frees it.

    Parameters
    ----------
    audio : array, tensor, path, or an iterable of these
        One clip or several. A matrix has one clip in each row, unless its shape is that of
        (samples, channels), or `channel` is set. Floats range from -1 to 1, and 16- or 32-bit
        integers are scaled to that range.
    rate : int
        The sample rate in hertz of clips that are arrays or tensors.
    model : str or path
        The encoder: an alias, a Hugging Face name or a checkpoint directory.
    layers : str, int or list of int
        The hidden states to return, such as "all", "6,8", "0-3" or `[-1, 0]`. Layer 0 is the input
        of the first block. A list keeps its order.
    pooling : str or None
        The statistic over time: "mean", "std" or "max", or several joined by "+". With None, the
        frames are returned.
    channel : str or int, optional
        "left", "right", "mix" or a channel number. By default, the channels are mixed.
    track : int, optional
        The audio track to decode, counting from 1, in files that have several.
    context : float, optional
        The maximum seconds that are encoded at once, from 1 to 120. A longer clip is split into
        equal chunks. The default is 30.
    precision : str, optional
        "float32", "float16", "bfloat16" or "int8". The default is float16 on a GPU, and float32 on
        a CPU.
    device : str
        "auto", "cpu", "cuda" or "cuda:N". "auto" uses a GPU if there is one that works.

    Returns
    -------
    numpy.ndarray or list of FrameEmbeddings
        float32, of shape (clips, layers, statistics * dim). With `pooling=None`, a named tuple for
        each clip: `values` of shape (layers, frames, dim), and the frames' `times` in seconds.

    Raises
    ------
    UsageError
        If an argument is invalid, or the shape of `audio` is ambiguous.
    ModelError
        If the model cannot be loaded, or the device does not support `precision`.
    AudioError
        If a clip is unreadable, silent or too short.
    """
    validate_encoder_settings(context, precision)
    spans.validate_track(track)
    _validate_sample_rate(rate)
    channel_index = spans.MIX_CHANNEL if channel is None else spans.parse_channel(channel)
    clips = _split_into_clips(audio, has_channel_axis=channel is not None)
    statistics = parse_statistics(pooling or "mean")

    checkpoint = find_checkpoint(os.fspath(model))
    context_samples = spans.to_samples(context or defaults.CONTEXT_SECONDS)
    embedding_model = EmbeddingModel(checkpoint, context_samples, precision)
    layer_indices = resolve_layer_order(
        layers, embedding_model.architecture.layer_count, embedding_model.checkpoint.name
    )
    request = _build_request(embedding_model, layer_indices, pooling)

    compute_device = ComputeDevice(device)
    if precision and embedding_model.precision == precision:
        embedding_model.require_precision(compute_device, precision)
    embedding_model.load_for_queries(compute_device)

    chunks = _iter_chunks(clips, rate, channel_index, track, request)
    encoded_clips = _encode_clips(chunks, embedding_model, compute_device)
    if not pooling:
        return [_collect_frames(clip, embedding_model, layer_indices) for clip in encoded_clips]
    embeddings = [_pool_layers(clip, layer_indices, pooling) for clip in encoded_clips]
    dim = embedding_model.architecture.embedding_dim * len(statistics)
    return np.array(embeddings, np.float32).reshape(-1, len(layer_indices), dim)


def _validate_sample_rate(rate: int) -> None:
    min_rate, max_rate = conversion.SAMPLE_RATE_RANGE
    if not min_rate <= rate <= max_rate:
        raise UsageError(
            f"`rate` must be from {min_rate:,} to {max_rate:,} samples per second, not {rate}."
        )


def _is_path(clip: object) -> bool:
    return isinstance(clip, str | os.PathLike)


def _split_into_clips(audio: Any, has_channel_axis: bool) -> Iterable[Any]:
    """Decide whether `audio` is one clip or several, and return the clips."""
    if _is_path(audio) or isinstance(audio, bytes | Mapping) or not isinstance(audio, Iterable):
        return [audio]
    if hasattr(audio, "columns"):
        raise UsageError("`audio` is a DataFrame. Pass its column of paths or arrays.")
    shape = getattr(audio, "shape", None)
    dtype_kind = getattr(getattr(audio, "dtype", None), "kind", "f")  # torch dtypes have no kind
    if shape is None or dtype_kind not in "fiu":
        is_sample_list = isinstance(audio, list | tuple) and audio and isinstance(audio[0], Number)
        return [audio] if is_sample_list else audio
    if len(shape) < 2:
        return [audio]
    if len(shape) == 2 and (has_channel_axis or shape[1] <= conversion.MAX_CHANNEL_COUNT):
        return [audio]
    if len(shape) == 2 and shape[0] == 2:
        raise UsageError(
            f"An array of shape {tuple(shape)} could be two clips, or one in stereo. For two "
            "clips, pass list(audio). For stereo, pass channel='mix', 'left' or 'right'."
        )
    return list(audio)


def _build_request(model: EmbeddingModel, layers: list[int], pooling: str | None) -> EncodeRequest:
    if not model.architecture.has_frames and pooling != "mean":
        raise UsageError(
            f"{model.checkpoint.name} returns one row of features per clip, so `pooling="
            f"{pooling!r}` does not apply. Omit it."
        )
    array_names = ["pooled"]
    if not pooling:
        array_names += map(format_frames_array_name, layers)
    return EncodeRequest.from_arrays(model, array_names, layers)


def _iter_chunks(
    clips: Iterable[Any], rate: int, channel: int, track: int | None, request: EncodeRequest
) -> Iterator[AudioChunk]:
    """Decode and split `clips` on reader threads. Each chunk's key names its clip for messages."""

    def load_chunks(indexed_clip: tuple[int, Any]) -> Iterator[AudioChunk]:
        index, clip = indexed_clip
        clip_name = f"clip {index} ({clip})" if _is_path(clip) else f"clip {index}"
        try:
            waveform = _load_waveform(clip, rate, channel, track)
            return split_into_chunks(waveform, [(0, None)], clip_name, [request])
        except AudioError as error:
            raise AudioError(f"Cannot use {clip_name}: {error}.") from error

    if isinstance(clips, Sized) and len(clips) < 2:  # starting threads would take longer
        return chain.from_iterable(map(load_chunks, enumerate(clips)))
    thread_count = parallel.get_reader_thread_count()
    return chain.from_iterable(
        parallel.map_with_prefetch(load_chunks, enumerate(clips), thread_count)
    )


def _load_waveform(clip: Any, rate: int, channel: int, track: int | None) -> Waveform | AudioError:
    if not _is_path(clip):
        return conversion.convert_to_waveform(conversion.to_float_samples(clip), rate, channel)
    from embedstore.audio.decoding import decode_audio  # arrays do not need PyAV

    with Recording(str(resolve_local_path(clip))).open() as file:
        waveforms_by_channel = decode_audio(file, [channel], track=track)
    return waveforms_by_channel.get(channel) or spans.make_missing_channel_error(channel)


def _encode_clips(
    chunks: Iterable[AudioChunk], model: EmbeddingModel, device: ComputeDevice
) -> Iterator[list[EncodedChunk]]:
    for clip_name, results in encode_segments(chunks, device):
        try:
            encoded_chunks = collect_encoded_chunks(results, model)
        except AudioError as error:
            raise AudioError(f"Cannot use {clip_name}: {error}.") from error
        yield encoded_chunks


def _pool_layers(chunks: list[EncodedChunk], layers: list[int], pooling: str) -> list[np.ndarray]:
    embeddings = InMemoryEmbeddings(chunks)
    return [embeddings.pooled(layer, pooling, [0])[0] for layer in layers]


def _collect_frames(
    chunks: list[EncodedChunk], model: EmbeddingModel, layers: list[int]
) -> FrameEmbeddings:
    centers = []
    chunk_start = 0
    for chunk in chunks:
        offsets = model.architecture.compute_frame_centers(chunk.frame_count, chunk.sample_count)
        centers.append(chunk_start + offsets)
        chunk_start += chunk.sample_count
    embeddings = InMemoryEmbeddings(chunks)
    values = np.stack([embeddings.frames(0, layer) for layer in layers], dtype=np.float32)
    return FrameEmbeddings(values, np.concatenate(centers) / SAMPLE_RATE)
