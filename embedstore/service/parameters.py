"""The engine dependency, query parameters and OpenAPI additions that the routes share."""

from collections.abc import Callable
from functools import cache
from inspect import signature
from typing import Annotated, Any, Literal

from fastapi import Depends, Path, Query
from starlette.requests import HTTPConnection

from embedstore.errors import UsageError
from embedstore.service.engine import ServiceEngine

OPENAPI_EXAMPLE_KEY = "x-example"
OPENAPI_INTERVIEW_EXAMPLE_KEY = "x-interview-example"

_INJECTED_PARAMETERS = ("request", "websocket", "engine")
_BINARY_SCHEMA = {"type": "string", "format": "binary"}


def build_openapi_extra(
    example_path: str, *, sends_audio: bool = False, output_filename: str = ""
) -> dict[str, object]:
    """Return a route's additions to the OpenAPI schema: a curl example, and its request body."""
    example = _format_curl(example_path, "--data-binary @clip.wav" if sends_audio else "")
    if output_filename:
        example += f" -o {output_filename}"
    extra: dict[str, object] = {OPENAPI_EXAMPLE_KEY: example}
    if sends_audio:
        extra["requestBody"] = _describe_audio_body("a form that contains one file", {})
    return extra


def build_predict_openapi_extra() -> dict[str, object]:
    """As `build_openapi_extra`, for the route whose form can also describe an interview."""
    form_fields: dict[str, object] = {
        "interviewer": {"type": "array", "items": _BINARY_SCHEMA},
        "turns": _BINARY_SCHEMA,
        "transcript": {"type": "string"},
    }
    interview_form = "-F file=@interview.wav -F interviewer=@interviewer.wav"
    return build_openapi_extra("/predict?run=$RUN&single_speaker=true", sends_audio=True) | {
        OPENAPI_INTERVIEW_EXAMPLE_KEY: _format_curl("/predict?run=$RUN", interview_form),
        "requestBody": _describe_audio_body("a form with that file and others", form_fields),
    }


def _format_curl(path: str, body_options: str) -> str:
    words = ["curl", '-H "Authorization: Bearer $TOKEN"', body_options, f'"$URL{path}"']
    return " ".join(filter(None, words))


def _describe_audio_body(
    form_description: str, form_fields: dict[str, object]
) -> dict[str, object]:
    form_schema = {"type": "object", "properties": {"file": _BINARY_SCHEMA, **form_fields}}
    return {
        "required": True,
        "description": f"An audio file's bytes, or {form_description}.",
        "content": {
            "audio/*": {"schema": _BINARY_SCHEMA},
            "multipart/form-data": {"schema": form_schema},
        },
    }


def reject_unknown_parameters(connection: HTTPConnection) -> None:
    """Raise UsageError for a misspelt query parameter, which FastAPI would silently ignore."""
    valid_names = get_parameter_names(connection.scope["endpoint"])
    for name in connection.query_params:
        if name not in valid_names:
            raise UsageError(
                f"Unknown parameter {name!r}. Valid parameters: {', '.join(valid_names) or 'none'}."
            )


@cache
def get_parameter_names(endpoint: Callable[..., Any]) -> list[str]:
    """Return the names of the path and query parameters of `endpoint`."""
    return [name for name in signature(endpoint).parameters if name not in _INJECTED_PARAMETERS]


def make_query_parameter(description: str, **constraints: Any) -> Any:
    return Query(description=description, **constraints)


async def _get_engine(connection: HTTPConnection) -> ServiceEngine:
    # A WebSocket validates its parameters after the handshake, when it can send the error.
    if connection.scope["type"] == "http":
        reject_unknown_parameters(connection)
    return connection.app.state.engine


EngineDependency = Annotated[ServiceEngine, Depends(_get_engine)]
SegmentIdParameter = Annotated[str, make_query_parameter("A segment's id, as /segments lists it.")]
RunNameParameter = Annotated[str, Path(description="A run's name, as /runs lists it.")]
LayersParameter = Annotated[
    str, make_query_parameter("The encoder's layers to return, such as 6,8 or 0-3 or all.")
]
PoolingParameter = Annotated[
    str, make_query_parameter("The pooling over time: mean, std, max, or several joined by +.")
]
ChannelParameter = Annotated[
    str | None, make_query_parameter("The channel to use: left, right, a number from 0, or mix.")
]
TrackParameter = Annotated[
    int | None,
    make_query_parameter("The audio track to use, from 1, if the file has several.", ge=1, le=999),
]
FormatParameter = Annotated[
    Literal["json", "npy"], make_query_parameter("json, or npy for only a NumPy array.")
]
WindowParameter = Annotated[
    float | None, make_query_parameter("Split the audio into windows of this many seconds.")
]
HopParameter = Annotated[
    float | None,
    make_query_parameter("Seconds from one window to the next. By default, the window."),
]
WhereParameter = Annotated[
    str | None,
    make_query_parameter("Only segments that match this, such as: age >= 30 and group == a"),
]
TaskParameter = Annotated[
    str | None,
    make_query_parameter("For a model with several tasks, the one that the audio resembles."),
]
SingleSpeakerParameter = Annotated[
    bool, make_query_parameter("Set to true if no interviewer speaks in the audio.")
]
PrevalenceParameter = Annotated[
    float | None,
    make_query_parameter("The fraction of positive cases that the probabilities should assume."),
]
