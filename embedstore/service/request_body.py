"""Receive the file in a request's body, within the limits on its size and speed."""

import asyncio
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import AsyncExitStack
from typing import IO, NamedTuple

from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from embedstore.audio.spooling import create_spooled_file
from embedstore.errors import AudioError
from embedstore.message_log import format_bytes
from embedstore.service.engine import ServiceLimits

_MAX_IN_MEMORY_BYTES = 1 << 20
_MAX_FORM_FILES = 42  # the audio, its turns, and as many samples of interviewers as `segment` takes
_INVALID_FORM_MESSAGE = (
    "A form must contain one file and no fields but `transcript`; options go in the URL. "
    "/predict also takes files in `interviewer`, or one in `turns`."
)


class RequestBody(NamedTuple):
    file: IO[bytes]
    filename: str = ""
    transcript: str | None = None  # a form field, since a URL could be logged
    interviewer_files: Sequence[IO[bytes]] = ()
    turn_file: UploadFile | None = None


async def receive_body(
    request: Request, limits: ServiceLimits, stack: AsyncExitStack, accepts_interview: bool
) -> RequestBody:
    """Return the body of `request`, or the parts of its form. `stack` closes the files.

    A large upload is spooled to an anonymous temporary file.
    """
    blocks = _iter_body_blocks(request, limits)
    if not request.headers.get("content-type", "").lower().startswith("multipart/"):
        file = stack.enter_context(create_spooled_file(None, _MAX_IN_MEMORY_BYTES))
        async for block in blocks:
            file.write(block)
        return RequestBody(file)
    max_files = _MAX_FORM_FILES if accepts_interview else 1
    parser = MultiPartParser(request.headers, blocks, max_files=max_files, max_fields=1)
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError) as error:
        raise HTTPException(400, _INVALID_FORM_MESSAGE) from error
    stack.push_async_callback(form.close)
    transcript = None
    audio_files: list[UploadFile] = []
    named_files: dict[str, list[UploadFile]] = {"interviewer": [], "turns": []}
    for name, part in form.multi_items():
        if isinstance(part, UploadFile):
            named_files.get(name, audio_files).append(part)
        elif name == "transcript":
            transcript = part
        else:
            raise HTTPException(400, _INVALID_FORM_MESSAGE)
    if not audio_files:
        raise AudioError("the form contains no file")
    if len(audio_files) > 1 or len(named_files["turns"]) > 1:
        raise HTTPException(400, _INVALID_FORM_MESSAGE)
    return RequestBody(
        file=audio_files[0].file,
        filename=audio_files[0].filename or "",
        transcript=transcript,
        interviewer_files=[part.file for part in named_files["interviewer"]],
        turn_file=next(iter(named_files["turns"]), None),
    )


async def _iter_body_blocks(request: Request, limits: ServiceLimits) -> AsyncGenerator[bytes, None]:
    """Yield the body of `request`. Raises status 413 if it is too large, and 408 if too slow."""
    _validate_upload_size(int(request.headers.get("content-length", 0)), limits)
    blocks = request.stream()
    received_bytes = 0
    start_time = time.monotonic()
    while True:
        allowed_seconds = received_bytes / limits.min_upload_bytes_per_second
        lag_seconds = max(time.monotonic() - start_time - allowed_seconds, 0)
        try:
            async with asyncio.timeout(limits.upload_timeout_seconds - lag_seconds):
                block = await anext(blocks, None)
        except TimeoutError:
            raise HTTPException(408, "The upload stalled, or is too slow.") from None
        if block is None:
            return
        received_bytes += len(block)
        _validate_upload_size(received_bytes, limits)
        yield block


def _validate_upload_size(byte_count: int, limits: ServiceLimits) -> None:
    if byte_count > limits.max_upload_bytes:
        limit = format_bytes(limits.max_upload_bytes)
        raise HTTPException(413, f"An upload may be at most {limit}.")
