"""Routes for browsing a store and its runs. Their docstrings are the OpenAPI descriptions."""

from typing import Annotated

import numpy as np
from fastapi import APIRouter, HTTPException, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.concurrency import run_in_threadpool

from embedstore.audio.conversion import encode_wav
from embedstore.errors import SourceError
from embedstore.option_names import format_command
from embedstore.service.engine import ServiceEngine
from embedstore.service.parameters import (
    EngineDependency,
    RunNameParameter,
    SegmentIdParameter,
    WhereParameter,
    build_openapi_extra,
    make_query_parameter,
)
from embedstore.service.responses import make_json_response
from embedstore.text import normalize_text

router = APIRouter()

LimitParameter = Annotated[
    int, make_query_parameter("The maximum number of items to return.", ge=1, le=10_000)
]


@router.get(
    "/health", operation_id="health_health_get", openapi_extra=build_openapi_extra("/health")
)
async def get_health() -> dict[str, str]:
    """Responds once the encoder is loaded."""
    return {"status": "ok"}


@router.get(
    "/metrics", operation_id="metrics_metrics_get", openapi_extra=build_openapi_extra("/metrics")
)
def get_metrics(engine: EngineDependency) -> Response:
    """Request counts and latencies, in the Prometheus text format."""
    return Response(generate_latest(engine.metrics.registry), media_type=CONTENT_TYPE_LATEST)


@router.get("/store", operation_id="store_store_get", openapi_extra=build_openapi_extra("/store"))
def get_store_summary(request: Request, engine: EngineDependency) -> Response:
    """The store's counts, labels, sources and feature sets."""
    summary = engine.snapshot_provider.get_snapshot().summary
    return make_json_response({**summary, "audio": request.app.state.serves_audio})


@router.get(
    "/speakers",
    operation_id="speakers_speakers_get",
    openapi_extra=build_openapi_extra("/speakers?find=$SPEAKER"),
)
def list_speakers(
    engine: EngineDependency,
    find: Annotated[
        str, make_query_parameter("Only ids that contain this text, ignoring case.")
    ] = "",
    where: WhereParameter = None,
    limit: LimitParameter = 100,
) -> Response:
    """Speakers in order of id, each with the number of their segments that match the filter."""
    snapshot = engine.snapshot_provider.get_snapshot()
    segment_counts = snapshot.segments["speaker"][snapshot.match_filter(where)].value_counts()
    id_mask = segment_counts.index.str.contains(normalize_text(find), case=False, regex=False)
    segment_counts = segment_counts[id_mask].sort_index()
    speakers = [
        {"speaker": speaker, "segments": count}
        for speaker, count in segment_counts.iloc[:limit].items()
    ]
    return make_json_response({"total": len(segment_counts), "speakers": speakers})


@router.get(
    "/segments",
    operation_id="segments_segments_get",
    openapi_extra=build_openapi_extra("/segments?speaker=$SPEAKER&limit=2"),
)
def list_segments(
    engine: EngineDependency,
    speaker: Annotated[str | None, make_query_parameter("Only this speaker's segments.")] = None,
    where: WhereParameter = None,
    offset: Annotated[int, make_query_parameter("The number of segments to skip.", ge=0)] = 0,
    limit: LimitParameter = 100,
) -> Response:
    """A page of segments, with their labels. Segments of one recording have equal `recording`."""
    snapshot = engine.snapshot_provider.get_snapshot()
    mask = snapshot.match_filter(where)
    if speaker is not None:
        mask = mask & (snapshot.segments["speaker"] == normalize_text(speaker)).to_numpy()
    rows = np.flatnonzero(mask)
    records = snapshot.get_segment_records(rows[offset:][:limit])
    return make_json_response({"total": len(rows), "segments": records})


@router.get(
    "/audio",
    operation_id="audio_audio_get",
    openapi_extra=build_openapi_extra("/audio?id=$ID", output_filename="segment.wav"),
)
async def get_audio(request: Request, engine: EngineDependency, id: SegmentIdParameter) -> Response:
    """A segment's audio as it was encoded, in a WAV file. Requires `serve --audio`."""
    if not request.app.state.serves_audio:
        command = format_command("serve", audio=True)
        raise HTTPException(403, f"This server does not serve audio. Start it with {command}.")
    with engine.acquire_slot("playbacks"):
        content = await run_in_threadpool(_read_segment_as_wav, engine, id)
    return Response(content, media_type="audio/wav")


def _read_segment_as_wav(engine: ServiceEngine, segment_id: str) -> bytes:
    snapshot = engine.snapshot_provider.get_snapshot()
    seconds = snapshot.get_duration(segment_id)
    max_seconds = engine.limits.max_audio_seconds
    if seconds > max_seconds:
        raise HTTPException(
            413, f"The segment lasts {seconds:,g} s, and playback is limited to {max_seconds:,g} s."
        )
    try:
        return encode_wav(snapshot.store.audio(segment_id))
    except SourceError:  # its message contains paths on the server
        raise HTTPException(
            409, "This segment's audio is missing, has changed or was not kept."
        ) from None


@router.get("/map", operation_id="speaker_map_map_get", openapi_extra=build_openapi_extra("/map"))
def get_speaker_map(engine: EngineDependency) -> Response:
    """A two-dimensional projection of up to 5,000 speakers' voices, with their labels."""
    neighbours = engine.snapshot_provider.get_snapshot().get_neighbours(None)
    return make_json_response({"speakers": neighbours.speaker_projection})


@router.get(
    "/similar/guide",
    operation_id="guide_similar_guide_get",
    openapi_extra=build_openapi_extra("/similar/guide"),
)
def get_score_distribution(engine: EngineDependency) -> Response:
    """The distribution of /similar's scores in this store.

    It gives the percentiles 0 to 100 of `same`-speaker and `different`-speaker pairs: under `clip`
    for a search by audio, and under `speaker` for a search by speaker.
    """
    return make_json_response(engine.snapshot_provider.get_snapshot().get_score_distribution())


@router.get("/runs", operation_id="runs_runs_get", openapi_extra=build_openapi_extra("/runs"))
def list_runs(engine: EngineDependency) -> Response:
    """Finished runs. Those with `predicts` can be named in /predict and /stream."""
    return make_json_response({"runs": engine.run_repository.list_runs(engine.models)})


@router.get(
    "/runs/{name}/report",
    operation_id="report_runs__name__report_get",
    openapi_extra=build_openapi_extra("/runs/$RUN/report", output_filename="report.html"),
)
def get_report(engine: EngineDependency, name: RunNameParameter) -> Response:
    """A run's report, as one HTML page."""
    report = engine.run_repository.read_report(name)
    return Response(report, headers={"Content-Security-Policy": "sandbox"}, media_type="text/html")


@router.get(
    "/runs/{name}/errors",
    operation_id="errors_runs__name__errors_get",
    openapi_extra=build_openapi_extra("/runs/$RUN/errors?limit=3"),
)
def list_worst_errors(
    engine: EngineDependency, name: RunNameParameter, limit: LimitParameter = 10
) -> Response:
    """The speakers, visits or segments with the largest errors, each with its worst `segment`."""
    return make_json_response({"errors": engine.run_repository.list_worst_errors(name, limit)})


@router.get(
    "/runs/{name}/predictions",
    operation_id="predictions_runs__name__predictions_get",
    openapi_extra=build_openapi_extra("/runs/$RUN/predictions?speaker=$SPEAKER"),
)
def list_speaker_predictions(
    engine: EngineDependency,
    name: RunNameParameter,
    speaker: Annotated[str, make_query_parameter("The speaker's id.")],
) -> Response:
    """A run's out-of-fold prediction for each of a speaker's segments."""
    predictions = engine.run_repository.list_speaker_predictions(name, normalize_text(speaker))
    return make_json_response({"predictions": predictions})
