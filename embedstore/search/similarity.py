"""`similar`: search for similar speakers, evaluate that search, or find duplicate speaker ids."""

from typing import NamedTuple

import numpy as np

from embedstore import defaults
from embedstore.audio import spans
from embedstore.audio.fingerprints import compute_fingerprint
from embedstore.audio.recordings import Recording
from embedstore.embedding.encoding import EncodeRequest, collect_encoded_chunks, encode_segments
from embedstore.errors import AudioError, SourceError, UsageError, validate_seed
from embedstore.extraction.feature_set_target import FeatureSetTarget
from embedstore.message_log import logger
from embedstore.option_names import format_command, format_option
from embedstore.paths import PathLike, resolve_local_path
from embedstore.search.duplicates import find_duplicates
from embedstore.search.evaluation import evaluate_speaker_search
from embedstore.search.neighbours import Neighbours
from embedstore.search.results import SimilarResult
from embedstore.search.voiceprint import find_speaker_features, select_voiceprint_layers
from embedstore.segmentation.preparation import SegmentEmbeddings, prepare_segment
from embedstore.store.features import Features
from embedstore.store.filters import compute_filter_mask
from embedstore.store.missing_codes import MissingCodesArgument
from embedstore.store.reader import Store
from embedstore.store.segments import list_channels


class _QueryAudio(NamedTuple):
    recording: Recording
    track: int | None
    channel: int
    key: str  # of the whole recording as a segment


def similar(
    store: PathLike,
    *,
    speaker: str | None = None,
    segment: str | None = None,
    audio: PathLike | None = None,
    channel: str | int | None = None,
    track: int | None = None,
    evaluate: bool = False,
    duplicates: bool = False,
    k: int = defaults.NEIGHBOUR_COUNT,
    segments: bool = False,
    where: str | None = None,
    layer: int | None = None,
    model: str | None = None,
    encoder: str | None = None,
    missing: MissingCodesArgument = None,
    seed: int = defaults.SEED,
    device: str = defaults.DEVICE,
) -> SimilarResult:
    """List the speakers in a store whose voices are nearest to a query.

    Pass exactly one of `speaker`, `segment`, `audio`, `evaluate` and `duplicates`. Only `audio`
    loads an encoder. For many searches, keep one `embedstore.search.neighbours.Neighbours`.

    Parameters
    ----------
    store : str or PathLike
        The store's directory.
    speaker : str, optional
        Search from the stored speaker with this id, who is excluded from the result.
    segment : str, optional
        Search from the stored segment with this id. It and its speaker are excluded.
    audio : str or PathLike, optional
        Search from this audio file. Every speaker is a candidate.
    channel : str or int, optional
        The channel of `audio`: `left`, `right`, a number from 0, or `mix`. By default, the one
        that the store's segments use.
    track : int, optional
        The audio track of `audio`, from 1, if it has several.
    evaluate : bool
        Measure how well the search distinguishes the store's speakers.
    duplicates : bool
        List pairs of speaker ids that are probably one person.
    k : int
        The number of neighbours to return, from 1 to 1,000.
    segments : bool
        Return segments instead of speakers.
    where : str, optional
        Use only the segments that match this filter, such as `gender == f and age >= 30`.
    layer : int, optional
        Compare this layer's mean-pooled vectors instead of the default voiceprints.
    model : str, optional
        The feature set to use. By default, that of a speaker model if one covers the store and
        `layer` is not given, and otherwise that of the only encoder.
    encoder : str, optional
        The current location of that feature set's checkpoint, if it has moved.
    missing : str, float or list of them, optional
        Codes that denote a missing label, for all labels (`-999`) or for one (`"phq9=99"`).
        `"none"` declares that suspected codes are real values.
    seed : int
        The seed for the speaker groups of `evaluate` and `duplicates`.
    device : str
        The device on which to encode `audio`, such as `auto`, `cpu` or `cuda`.

    Returns
    -------
    NeighboursResult or SearchEvaluationResult or DuplicatesResult
        The second with `evaluate`, the third with `duplicates`, and otherwise the first.

    Raises
    ------
    UsageError
        If an option is invalid, or the speaker or segment is unknown.
    SourceError
        If `audio` cannot be used.
    ModelError
        If the encoder for `audio` cannot be loaded.
    StoreError
        If the store is missing, corrupt or empty.
    """
    _validate_one_mode(
        speaker=speaker is not None,
        segment=segment is not None,
        audio=audio is not None,
        evaluate=evaluate,
        duplicates=duplicates,
    )
    validate_seed(seed)
    spans.validate_track(track)
    snapshot = Store(store, missing)
    features = _select_features(snapshot, model, layer)
    if layer is not None:
        layer = features.spec.resolve_layer(layer)

    if evaluate or duplicates:
        mask = compute_filter_mask(snapshot.segments, where, snapshot.suspected_codes)
        if evaluate:
            extents = snapshot.get_audio_extents()[mask]
            return evaluate_speaker_search(features, snapshot.segments[mask], extents, layer, seed)
        return find_duplicates(snapshot, features, mask, layer, seed)

    searcher = Neighbours(snapshot, features, layer)
    if speaker is not None:
        neighbours = searcher.of_speaker(str(speaker), k=k, segments=segments, where=where)
    elif segment is not None:
        neighbours = searcher.search_by_segment(segment, k=k, segments=segments, where=where)
    else:
        try:
            query = _identify_query_audio(snapshot, str(audio), channel, track)
            reader, rows = _embed_query_audio(query, snapshot, features, layer, encoder, device)
        except AudioError as error:
            raise SourceError(f"Cannot use {audio}: {error}.") from error
        neighbours = searcher.search_by_audio(reader, rows, k=k, segments=segments, where=where)
    return {"neighbours": neighbours}


def _select_features(snapshot: Store, model: str | None, layer: int | None) -> Features:
    """Prefer a speaker model's feature set, unless `model` or `layer` selects an encoder's."""
    if model is not None or layer is not None:
        return snapshot.features(model)
    speaker_features = find_speaker_features(snapshot)
    if speaker_features is not None:
        return speaker_features
    features = snapshot.features()
    logger.info(
        "Comparing voices with %s. A speaker model makes far fewer errors: repeat %s with %s.",
        features.name,
        format_command("extract"),
        format_option("model", "campplus"),
    )
    return features


def _validate_one_mode(**is_selected_by_option: bool) -> None:
    if sum(is_selected_by_option.values()) != 1:
        *options, last_option = map(format_option, is_selected_by_option)
        raise UsageError(f"Pass exactly one of {', '.join(options)} and {last_option}.")


def _identify_query_audio(
    snapshot: Store, path: str, channel: str | int | None, track: int | None
) -> _QueryAudio:
    """Resolve the channel of the file at `path`, and compute the key that the store would use."""
    from embedstore.audio import decoding

    recording = Recording(str(resolve_local_path(path)))
    with recording.open() as file:
        _, channel_count = decoding.read_rate_and_channels(file, track)
    if channel is None:
        used_channels = list_channels(snapshot.segments)
        index = spans.infer_channel(used_channels, channel_count, str(recording), "the store")
    else:
        index = spans.parse_channel(channel)
    digest = compute_fingerprint(recording, None, track=track).digest
    key = spans.compute_segment_key(digest, spans.WHOLE_RECORDING_SPANS, index)
    return _QueryAudio(recording, track, index, key)


def _embed_query_audio(
    query: _QueryAudio,
    snapshot: Store,
    features: Features,
    layer: int | None,
    encoder: str | None,
    device: str,
) -> SegmentEmbeddings:
    """Return the stored embeddings of `query` if there are any, and otherwise encode it."""
    stored_rows = np.flatnonzero(snapshot.segments["key"] == query.key)
    if len(stored_rows):
        return SegmentEmbeddings(features, stored_rows[:1])

    from embedstore.audio import decoding

    with query.recording.open() as file:
        waveforms = decoding.decode_audio(file, [query.channel], track=query.track)
    if query.channel not in waveforms:
        raise spans.make_missing_channel_error(query.channel)
    target = FeatureSetTarget.from_spec(snapshot.path, features.spec, [], encoder)
    layers = select_voiceprint_layers(features.spec, layer)
    request = EncodeRequest.from_arrays(target, ["pooled"], layers)
    segment = prepare_segment(waveforms[query.channel], [(0, None)], query.key, [request], None)

    # This imports torch, so it follows the validation of the audio.
    from embedstore.encoders.runtime.device import ComputeDevice

    compute_device = ComputeDevice(device)
    target.load_for_queries(compute_device)
    ((_, results),) = encode_segments(segment.chunks, compute_device)
    return SegmentEmbeddings.from_chunks(collect_encoded_chunks(results, target))
