"""The HTTP routes of `review`. Every response describes the turn files as they are on disk."""

import json
from functools import lru_cache
from pathlib import Path

import uvicorn
from fastapi import FastAPI, HTTPException, Request, Response

from embedstore.audio.intervals import Interval
from embedstore.corpora import turn_provenance
from embedstore.corpora.turn_provenance import DiarizationBaseline
from embedstore.diarization import previews, review_page
from embedstore.errors import AudioError, EmbedstoreError
from embedstore.extraction import review_listing
from embedstore.extraction.turn_decisions import ReviewAction, TurnFileState, apply_review_action
from embedstore.option_names import format_command
from embedstore.service.auth import AuthMiddleware

_CACHED_RECORDING_COUNT = 16
_SHUTDOWN_TIMEOUT_SECONDS = 5

type _Excerpts = tuple[Interval, ...]


def create_review_server(directory: Path, token: str) -> uvicorn.Server:
    config = uvicorn.Config(
        _create_app(directory, token),
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        lifespan="off",
        timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS,
    )
    return uvicorn.Server(config)


def _create_app(directory: Path, token: str) -> FastAPI:
    app = FastAPI(openapi_url=None)
    paths_by_id: dict[str, Path] = {}
    script_path = f"/{review_page.SCRIPT_FILENAME}"

    def read_state(entry_id: str) -> tuple[TurnFileState, DiarizationBaseline]:
        if entry_id not in paths_by_id:
            paths = turn_provenance.list_diarized_turn_paths(directory)
            paths_by_id.update({review_listing.compute_entry_id(path): path for path in paths})
        state = TurnFileState.from_path(paths_by_id[entry_id]) if entry_id in paths_by_id else None
        if state is None or state.baseline is None:
            raise HTTPException(404, "There is no such turn file. Reload the page.")
        return state, state.baseline

    @lru_cache(_CACHED_RECORDING_COUNT)
    def encode_previews(
        path: Path, track: int | None, speakers: frozenset[_Excerpts]
    ) -> dict[_Excerpts, bytes]:
        """Decode the recording once for all `speakers`, whichever roles they have."""
        with previews.open_mixed_waveform(path, directory, track) as waveform:
            return {excerpts: previews.encode_preview(waveform, excerpts) for excerpts in speakers}

    @app.get("/")
    def get_page() -> Response:
        return Response(review_page.read_page_file(), media_type="text/html")

    @app.get(script_path)
    def get_script() -> Response:
        script = review_page.read_page_file(review_page.SCRIPT_FILENAME)
        return Response(script, media_type="text/javascript")

    @app.get("/recordings")
    def list_recordings() -> Response:
        return _make_ascii_response(review_listing.read_review_listing(directory))

    @app.get("/recordings/{entry_id}")
    def get_recording(entry_id: str) -> Response:
        entry = review_listing.describe_turn_file(directory, *read_state(entry_id))
        return _make_ascii_response(entry)

    @app.post("/recordings/{entry_id}/{action}")
    def save_action(entry_id: str, action: ReviewAction, version: str) -> Response:
        state, _ = read_state(entry_id)
        apply_review_action(state.path, action, version)
        return get_recording(entry_id)

    @app.get("/recordings/{entry_id}/preview")
    def get_preview(entry_id: str, role: str, version: str) -> Response:
        state, baseline = read_state(entry_id)
        turns_by_role, _ = review_listing.read_turns_by_role(state, baseline)
        if state.version != version or role not in turns_by_role:
            raise HTTPException(409, "The turn file has changed. Reload the page.")
        excerpts_by_role = {
            name: tuple(previews.select_excerpts(turns)) for name, turns in turns_by_role.items()
        }
        path = Path(baseline["recording_path"])
        try:
            wavs = encode_previews(path, baseline["track"], frozenset(excerpts_by_role.values()))
        except (AudioError, OSError) as error:
            hint = f"If it has moved, run {format_command('segment')} again."
            raise AudioError(f"Cannot play {path}: {error}. {hint}") from error
        return Response(wavs[excerpts_by_role[role]], media_type="audio/wav")

    app.add_exception_handler(EmbedstoreError, _handle_error)
    app.add_exception_handler(OSError, _handle_error)
    app.add_middleware(
        AuthMiddleware,
        token=token,
        allowed_hosts=(),
        public_paths={"/", script_path},
        on_response=lambda *_: None,
    )
    return app


def _make_ascii_response(content: object, status_code: int = 200) -> Response:
    """Return escaped JSON, since a file name need not be valid UTF-8."""
    return Response(json.dumps(content), status_code, media_type="application/json")


def _handle_error(_request: Request, error: Exception) -> Response:
    return _make_ascii_response({"detail": str(error)}, 500 if isinstance(error, OSError) else 409)
