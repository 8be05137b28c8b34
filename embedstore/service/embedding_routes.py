"""Routes that return vectors or accept audio. Their docstrings are the OpenAPI descriptions."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Request, Response
from starlette.concurrency import run_in_threadpool

from embedstore import corpora, defaults
from embedstore.audio import SAMPLE_RATE
from embedstore.corpora.listing import ReadOptions
from embedstore.errors import UsageError
from embedstore.message_log import RESEARCH_DISCLAIMER
from embedstore.option_names import format_command, format_option
from embedstore.service import ingest
from embedstore.service.engine import ServiceEngine
from embedstore.service.parameters import (
    ChannelParameter,
    EngineDependency,
    FormatParameter,
    HopParameter,
    LayersParameter,
    PoolingParameter,
    PrevalenceParameter,
    SegmentIdParameter,
    SingleSpeakerParameter,
    TaskParameter,
    TrackParameter,
    WhereParameter,
    WindowParameter,
    build_openapi_extra,
    build_predict_openapi_extra,
    make_query_parameter,
)
from embedstore.service.responses import VectorSelection, make_json_response, make_npy_response
from embedstore.service.speaker_selection import AUDIO_NAME, SpeakerSelector
from embedstore.service.uploads import UploadOptions, encode_upload, make_store_channel_chooser

router = APIRouter()

NeighbourCountParameter = Annotated[
    int, make_query_parameter("The number of neighbours to return, up to 1,000.")
]
BySegmentParameter = Annotated[
    bool, make_query_parameter("If true, list segments instead of speakers.")
]
SearchLayerParameter = Annotated[
    int | None, make_query_parameter("Compare this layer's means instead of the voiceprints.")
]


@router.get(
    "/features",
    operation_id="features_features_get",
    openapi_extra=build_openapi_extra("/features?id=$ID&layers=1"),
)
def get_features(
    engine: EngineDependency,
    id: Annotated[list[str], make_query_parameter("A segment's id. Repeat it for several.")],
    layers: LayersParameter = defaults.LAYERS,
    pooling: PoolingParameter = defaults.POOLING,
    format: FormatParameter = "json",
) -> Response:
    """Stored vectors: `embeddings`, of shape (segments, layers, width)."""
    features = engine.snapshot_provider.get_snapshot().features
    selection = VectorSelection.from_parameters(engine.spec, layers, pooling)
    _validate_response_size(engine, len(id) * selection.values_per_segment)
    vectors = selection.read_vectors(features, features.resolve_rows(id))
    if format == "npy":
        return make_npy_response(vectors)
    return make_json_response({"ids": id, "layers": selection.layers, "embeddings": vectors})


@router.get(
    "/frames",
    operation_id="frames_frames_get",
    openapi_extra=build_openapi_extra("/frames?id=$ID&layer=1", output_filename="frames.npy"),
)
def get_frames(
    engine: EngineDependency,
    id: SegmentIdParameter,
    layer: Annotated[int, make_query_parameter("A layer that `extract --frames` has stored.")],
) -> Response:
    """One segment's vector for every 20 ms, as a float16 .npy file of shape (frames, width)."""
    snapshot = engine.snapshot_provider.get_snapshot()
    hop_length = engine.served_model.architecture.hop_length
    frame_count = snapshot.get_duration(id) * SAMPLE_RATE / hop_length
    _validate_response_size(engine, frame_count * engine.spec.dim)
    return make_npy_response(snapshot.features.frames(id, layer))


def _validate_response_size(engine: ServiceEngine, value_count: float) -> None:
    limit = engine.limits.max_response_values
    if value_count > limit:
        raise HTTPException(
            413, f"The response would contain {value_count:,.0f} numbers; the limit is {limit:,}."
        )


@router.post(
    "/embed",
    operation_id="embed_embed_post",
    openapi_extra=build_openapi_extra("/embed?layers=1", sends_audio=True),
)
async def embed_audio(
    request: Request,
    engine: EngineDependency,
    layers: LayersParameter = defaults.LAYERS,
    pooling: PoolingParameter = defaults.POOLING,
    window: WindowParameter = None,
    hop: HopParameter = None,
    channel: ChannelParameter = None,
    track: TrackParameter = None,
    format: FormatParameter = "json",
) -> Response:
    """Embed an audio file, whole or in windows: `embeddings`, (segments, layers, width)."""
    selection = VectorSelection.from_parameters(engine.spec, layers, pooling)
    options = UploadOptions(
        window=window,
        hop=hop,
        track=track,
        channel=channel,
        response_values_per_segment=selection.values_per_segment,
    )
    encode_requests = engine.build_encode_requests(selection.layers)
    upload = await encode_upload(request, engine, encode_requests, options)
    (embeddings,) = upload.embeddings
    vectors = selection.read_vectors(embeddings.reader, embeddings.rows)
    if format == "npy":
        if upload.skipped_segments:  # an array cannot indicate which windows are missing
            skipped = upload.skipped_segments[0]
            raise UsageError(
                f"The window at {skipped['start']} s is {skipped['reason']}. "
                f"Use {format_option('format', 'json')}, which lists skipped windows."
            )
        return make_npy_response(vectors)
    return make_json_response(
        {
            "segments": upload.get_segment_times(),
            "skipped": upload.skipped_segments,
            "stored": upload.is_stored,
            "layers": selection.layers,
            "embeddings": vectors,
        }
    )


@router.get(
    "/similar",
    operation_id="similar_similar_get",
    openapi_extra=build_openapi_extra("/similar?speaker=$SPEAKER&k=3"),
)
def search_by_id(
    engine: EngineDependency,
    speaker: Annotated[str | None, make_query_parameter("The id of the query speaker.")] = None,
    segment: Annotated[str | None, make_query_parameter("Or the id of the query segment.")] = None,
    k: NeighbourCountParameter = defaults.NEIGHBOUR_COUNT,
    segments: BySegmentParameter = False,
    where: WhereParameter = None,
    layer: SearchLayerParameter = None,
) -> Response:
    """The speakers, or with `segments` the segments, nearest to a stored speaker or segment."""
    if (speaker is None) == (segment is None):
        raise UsageError("Pass exactly one of `speaker` and `segment`.")
    index = engine.snapshot_provider.get_snapshot().get_neighbours(layer)
    search = index.search_by_segment if speaker is None else index.of_speaker
    neighbours = search(speaker or segment or "", k=k, segments=segments, where=where)
    return make_json_response({"neighbours": neighbours})


@router.post(
    "/similar",
    operation_id="similar_to_audio_similar_post",
    openapi_extra=build_openapi_extra("/similar?k=3", sends_audio=True),
)
async def search_by_audio(
    request: Request,
    engine: EngineDependency,
    k: NeighbourCountParameter = defaults.NEIGHBOUR_COUNT,
    segments: BySegmentParameter = False,
    where: WhereParameter = None,
    layer: SearchLayerParameter = None,
    channel: ChannelParameter = None,
    track: TrackParameter = None,
) -> Response:
    """The speakers or segments nearest to an audio file."""
    encode_requests = engine.build_search_requests(layer)
    options = UploadOptions(
        track=track, channel=channel, choose_default_channel=make_store_channel_chooser(engine)
    )
    upload = await encode_upload(request, engine, encode_requests, options)
    ((reader, rows),) = upload.embeddings
    index = await run_in_threadpool(upload.snapshot.get_neighbours, layer)
    neighbours = await run_in_threadpool(
        index.search_by_audio, reader, rows, k=k, segments=segments, where=where
    )
    return make_json_response({"neighbours": neighbours})


@router.post(
    "/predict", operation_id="predict_predict_post", openapi_extra=build_predict_openapi_extra()
)
async def predict_audio(
    request: Request,
    engine: EngineDependency,
    run: Annotated[
        str, make_query_parameter("The name of a run that has a model, as /runs lists it.")
    ],
    task: TaskParameter = None,
    single_speaker: SingleSpeakerParameter = False,
    speaker: Annotated[
        str | None,
        make_query_parameter("Whose turns to score. For those of `segment`, as in training."),
    ] = None,
    keep_overlap: Annotated[
        bool, make_query_parameter("If true, keep speech during which someone else speaks too.")
    ] = False,
    times: Annotated[
        str | None, make_query_parameter("The unit in a table of turns: seconds, ms or samples.")
    ] = None,
    prevalence: PrevalenceParameter = None,
    channel: ChannelParameter = None,
    track: TrackParameter = None,
) -> Response:
    """Segment an audio file like the run's training audio, and apply the run's model.

    The first example scores a recording of one person. The second scores an interview, which the
    server diarizes with the form's `interviewer`: one or more samples of the interviewer alone. If
    you know who speaks when, send a turn file in their place, as `-F turns=@interview.rttm` does.

    `unfamiliar` lists the ways in which the audio lies far outside the training distribution.
    `skipped` and `notes` say which audio was not scored.
    A model that reads text needs a form with the file and the field `transcript`.
    """
    predictor = await run_in_threadpool(
        engine.run_repository.load_predictor, run, engine.models, prevalence
    )
    recipe = predictor.recipe
    window, hop = recipe.resolve_window(AUDIO_NAME, has_tasks=False, task=task)
    read_options = ReadOptions(
        join=recipe.join,
        keep_overlap=keep_overlap,
        channel=channel,
        track=track or recipe.track,
        times=times,
    )
    corpora.validate_read_options(read_options)
    options = UploadOptions(
        window=window,
        hop=hop,
        track=read_options.track,
        speaker_selector=SpeakerSelector(
            recipe, single_speaker, speaker, read_options, predictor.load_speaker_model
        ),
        measure_conditions=True,
        needs_transcript=predictor.embed_texts is not None,
    )
    upload = await encode_upload(request, engine, predictor.encode_requests, options)
    embeddings = upload.embeddings
    if predictor.embed_texts:
        embeddings = embeddings + await run_in_threadpool(predictor.embed_texts, upload.texts)
    predictions = await run_in_threadpool(predictor.predict_segments, embeddings, upload.conditions)
    segments = [
        {**position, **prediction}
        for position, prediction in zip(
            upload.get_segment_times(), predictions.segments, strict=True
        )
    ]
    return make_json_response(
        {
            **predictions.overall,
            "segments": segments,
            "skipped": upload.skipped_segments,
            "notes": upload.notes,
            "note": RESEARCH_DISCLAIMER,
        }
    )


@router.post(
    "/segments",
    operation_id="add_segments_post",
    openapi_extra=build_openapi_extra("/segments?speaker=new&label=site=B", sends_audio=True),
    status_code=201,
)
async def add_segments(
    request: Request,
    engine: EngineDependency,
    speaker: Annotated[
        str, make_query_parameter("The speaker's id. A stored id means that person.", min_length=1)
    ],
    label: Annotated[
        list[str] | None, make_query_parameter("NAME=VALUE. Repeat it for several.")
    ] = None,
    window: WindowParameter = None,
    hop: HopParameter = None,
    channel: ChannelParameter = None,
    track: TrackParameter = None,
    keep_audio: Annotated[bool, make_query_parameter("If true, store the audio too.")] = False,
) -> Response:
    """Add labelled audio to the store. Requires `serve --writable`. Responds once it is on disk."""
    if not request.app.state.is_writable:
        command = format_command("serve", writable=True)
        raise HTTPException(403, f"The store is served read-only. Start the server with {command}.")
    options = UploadOptions(
        window=window,
        hop=hop,
        track=track,
        channel=channel,
        choose_default_channel=make_store_channel_chooser(engine),
        measure_conditions=True,
    )
    labels = ingest.parse_labels(label or ())
    result = await ingest.append_upload(request, engine, options, speaker, labels, keep_audio)
    return make_json_response(result, 201)
