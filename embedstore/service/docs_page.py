"""Render the page at /docs. FastAPI's default page would load its scripts from a CDN."""

from collections.abc import Iterator, Mapping, Sequence
from html import escape
from inspect import getdoc, signature
from typing import Any, NamedTuple, get_args

from embedstore.service import stream
from embedstore.service.parameters import (
    OPENAPI_EXAMPLE_KEY,
    OPENAPI_INTERVIEW_EXAMPLE_KEY,
    get_parameter_names,
)

_INTRODUCTION = """
<h2>Sending audio</h2>
<p>Send an audio file's bytes as the body of a POST request, as curl's <code>--data-binary</code>
does, or send a form that contains one file, as <code>-F file=@clip.wav</code> does. All common
formats are accepted. Options always go in the URL.</p>
<h2>Running the examples</h2>
<p>Set <code>URL</code> to this server's address without a path, <code>TOKEN</code> to the token in
the URL that it printed or in its <code>EMBEDSTORE_TOKEN</code>, <code>SPEAKER</code> to a
speaker's id, <code>ID</code> to a segment's id, and <code>RUN</code> to a run's name.
In a URL, write an id's
<code>#</code> as <code>%23</code>, and a space as <code>%20</code>. Put a recording of one person,
called <code>clip.wav</code>, in the working directory. To score an interview, add it as
<code>interview.wav</code>, and a sample of its interviewer as <code>interviewer.wav</code>.</p>
<h2>Errors</h2>
<p>An error response is <code>{"error": CAUSE}</code>. Its status is 422 for invalid audio or
options, 404 for an unknown id, 413 when a limit is exceeded, and 429 when the server is busy.</p>
"""


class _ParameterRow(NamedTuple):
    name: str
    default: object
    description: str


def render_docs_page(schema: Mapping[str, Any]) -> str:
    """Return HTML that documents each operation of the OpenAPI `schema`, and the WebSocket."""
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>embedstore</title>',
        '<meta name="viewport" content="width=device-width">',
        '<link rel="stylesheet" href="page.css"><main class="docs"><h1>HTTP interface</h1>',
        f'<p>{escape(schema["info"]["summary"])} Programs can read <a href="openapi.json">',
        f"openapi.json</a>.</p><section>{_INTRODUCTION}</section>",
    ]
    for path, operations in schema["paths"].items():
        for method, operation in operations.items():
            example_keys = (OPENAPI_EXAMPLE_KEY, OPENAPI_INTERVIEW_EXAMPLE_KEY)
            parts += _render_section(
                f"{method.upper()} {path}",
                operation["description"],
                _list_operation_parameters(operation),
                [operation[key] for key in example_keys if key in operation],
            )
    parts += _render_section(
        "WebSocket /stream",
        getdoc(stream.stream_audio) or "",
        _list_stream_parameters(),
        [stream.EXAMPLE_CLIENT_CODE],
    )
    return "".join(parts)


def _list_operation_parameters(operation: Mapping[str, Any]) -> list[_ParameterRow]:
    rows = []
    for parameter in operation.get("parameters", ()):
        default = "required" if parameter["required"] else parameter["schema"].get("default")
        rows.append(_ParameterRow(parameter["name"], default, parameter["description"]))
    return rows


def _list_stream_parameters() -> list[_ParameterRow]:
    """Read the parameters from the endpoint's signature, because OpenAPI omits WebSockets."""
    parameters = signature(stream.stream_audio).parameters
    rows = []
    for name in get_parameter_names(stream.stream_audio):
        _, query = get_args(parameters[name].annotation)
        rows.append(_ParameterRow(name, parameters[name].default, query.description))
    return rows


def _render_section(
    title: str, description: str, parameters: Sequence[_ParameterRow], examples: Sequence[str]
) -> Iterator[str]:
    yield f"<section><h2><code>{escape(title)}</code></h2>"
    for paragraph in description.split("\n\n"):
        yield f"<p>{_render_inline_code(paragraph)}"
    for example in examples:
        yield f'<pre tabindex="0">{escape(example)}</pre>'
    if parameters:
        yield "<table><tr><th>Parameter<th>Default<th>Meaning"
        for parameter in parameters:
            default_text = "" if parameter.default is None else str(parameter.default).lower()
            yield f"<tr><td><code>{parameter.name}</code><td>{escape(default_text)}"
            yield f"<td>{_render_inline_code(parameter.description)}"
        yield "</table>"
    yield "</section>"


def _render_inline_code(text: str) -> str:
    """Escape `text`, and turn each span in backticks into a `code` element."""
    parts = escape(text).split("`")
    return "".join(
        f"<code>{part}</code>" if index % 2 else part for index, part in enumerate(parts)
    )
