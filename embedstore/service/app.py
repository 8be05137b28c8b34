"""Assemble the ASGI application from the routes, the web page and the middleware."""

import asyncio
from collections.abc import Callable, Collection
from importlib.metadata import version
from importlib.resources import files
from pathlib import PurePath

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from embedstore.message_log import logger
from embedstore.option_names import use_request_interface
from embedstore.service import browse_routes, embedding_routes, stream
from embedstore.service.auth import AuthMiddleware
from embedstore.service.docs_page import render_docs_page
from embedstore.service.engine import ServiceEngine
from embedstore.service.responses import (
    ERROR_RESPONSES,
    get_error_status_and_message,
    make_json_response,
)

_MEDIA_TYPES_BY_SUFFIX = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
_MAX_CONCURRENT_DIARIZATIONS = 2  # each occupies a core; other interviews wait


def create_app(
    engine: ServiceEngine,
    *,
    token: str | None,
    allowed_hosts: Collection[str],
    is_writable: bool,
    serves_audio: bool,
) -> FastAPI:
    """Create the application. Routes read `engine` and the two permissions from `app.state`."""
    app = FastAPI(
        title="embedstore",
        summary="Speech embeddings from a store. A research tool, not a diagnostic device.",
        version=version("embedstore"),
        docs=None,  # the default pages load scripts from a CDN
    )
    app.state.engine = engine
    app.state.diarization_slots = asyncio.Semaphore(_MAX_CONCURRENT_DIARIZATIONS)
    app.state.is_writable = is_writable
    app.state.serves_audio = serves_audio
    for module in (embedding_routes, browse_routes, stream):
        app.include_router(module.router)
    page_paths = _add_page_routes(app)
    app.add_route("/docs", _get_docs_page, include_in_schema=False)
    for error_class in (*ERROR_RESPONSES, HTTPException, RequestValidationError, ClientDisconnect):
        app.add_exception_handler(error_class, _handle_error)
    app.add_middleware(
        AuthMiddleware,
        token=token,
        allowed_hosts=allowed_hosts,
        public_paths={"/health", "/docs", "/openapi.json", *page_paths},
        on_response=engine.metrics.record_request,
    )
    app.add_middleware(_with_http_option_names)  # added last, so that it is the outermost
    return app


def _with_http_option_names(app: ASGIApp) -> ASGIApp:
    """Wrap `app`, so that messages raised within a request name options as query parameters."""

    async def call_app(scope: Scope, receive: Receive, send: Send) -> None:
        with use_request_interface("http"):
            await app(scope, receive, send)

    return call_app


def _add_page_routes(app: FastAPI) -> list[str]:
    """Add a route to `app` for each file of the web page, and return their URL paths."""
    paths = []
    for file in (files(__package__) / "page").iterdir():
        if media_type := _MEDIA_TYPES_BY_SUFFIX.get(PurePath(file.name).suffix):
            path = "/" + file.name.removesuffix("index.html")
            endpoint = _make_static_endpoint(file.read_bytes(), media_type)
            app.add_route(path, endpoint, include_in_schema=False)
            paths.append(path)
    return paths


def _make_static_endpoint(content: bytes, media_type: str) -> Callable[[Request], Response]:
    return lambda _request: Response(content, media_type=media_type)


def _get_docs_page(request: Request) -> Response:
    return HTMLResponse(render_docs_page(request.app.openapi()))


async def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=499)
    if isinstance(error, HTTPException):
        return make_json_response({"error": error.detail}, error.status_code, error.headers)
    if isinstance(error, RequestValidationError):
        problems = (f"{problem['loc'][-1]}: {problem['msg']}." for problem in error.errors())
        return make_json_response({"error": " ".join(problems)}, 422)
    status, message = get_error_status_and_message(error)
    if status >= 500:
        logger.error("%s", error)
    return make_json_response({"error": message}, status)
