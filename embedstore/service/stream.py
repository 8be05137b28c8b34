"""The WebSocket route, which receives live PCM and sends one message for each window."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import suppress
from functools import partial
from typing import Annotated

from fastapi import APIRouter, WebSocket, WebSocketDisconnect, status
from starlette.concurrency import iterate_in_threadpool, run_in_threadpool
from starlette.exceptions import HTTPException

from embedstore import defaults
from embedstore.audio import SAMPLE_RATE, spans
from embedstore.audio.waveform import Waveform
from embedstore.embedding.encoding import EncodeRequest, collect_encoded_chunks
from embedstore.errors import AudioError, EmbedstoreError, UsageError
from embedstore.segmentation.preparation import SegmentEmbeddings, prepare_segment
from embedstore.segmentation.streaming import SpeechStreamSegmenter, StreamSegmenter, StreamWindow
from embedstore.segmentation.windows import DEFAULT_STREAM_WINDOW_SECONDS
from embedstore.service.engine import ServiceEngine
from embedstore.service.parameters import (
    ChannelParameter,
    EngineDependency,
    HopParameter,
    LayersParameter,
    PoolingParameter,
    PrevalenceParameter,
    SingleSpeakerParameter,
    TaskParameter,
    make_query_parameter,
    reject_unknown_parameters,
)
from embedstore.service.responses import (
    VectorSelection,
    get_error_status_and_message,
    serialize_json,
)
from embedstore.service.results import JsonObject
from embedstore.service.run_repository import RunPredictor

# With this many windows pending the socket is not read, which applies backpressure to the client.
_MAX_PENDING_WINDOWS = 4
_MAX_CLOSE_REASON_BYTES = 120  # a close frame has room for 123

EXAMPLE_CLIENT_CODE = """\
import os, wave
from websockets.sync.client import connect

url = os.environ["URL"].replace("http", "ws", 1) + "/stream?window=1&layers=1"
url += "&token=" + os.environ["TOKEN"]
with wave.open("clip.wav") as clip, connect(url, max_queue=None) as socket:
    while samples := clip.readframes(1600):
        socket.send(samples)
    socket.send("end")
    for message in socket:
        print(message[:70])
"""

router = APIRouter()


@router.websocket("/stream")
async def stream_audio(
    websocket: WebSocket,
    engine: EngineDependency,
    layers: LayersParameter = defaults.LAYERS,
    pooling: PoolingParameter = defaults.POOLING,
    window: Annotated[
        float | None, make_query_parameter("Seconds in a window: 5, or as in the run.")
    ] = None,
    hop: HopParameter = None,
    rate: Annotated[int, make_query_parameter("The sample rate in Hz.")] = SAMPLE_RATE,
    encoding: Annotated[
        str, make_query_parameter("The sample format: s16le, s32le or f32le.")
    ] = "s16le",
    channels: Annotated[int, make_query_parameter("The number of interleaved channels.")] = 1,
    run: Annotated[str | None, make_query_parameter("Also predict with this run's model.")] = None,
    task: TaskParameter = None,
    single_speaker: SingleSpeakerParameter = False,
    prevalence: PrevalenceParameter = None,
    channel: ChannelParameter = None,
    speech: Annotated[bool, make_query_parameter("If true, encode only speech.")] = False,
) -> None:
    """Send raw samples in binary messages of any size, and then the text `end`.

    Each completed window gets a message with `start`, `end` and `embedding`, and with a run also
    `prediction` and `probabilities`. The last message is `done`, or an `error`. The example is
    Python, and needs a 16-bit mono file at 16 kHz.
    """
    await websocket.accept()
    try:
        reject_unknown_parameters(websocket)
        with engine.acquire_slot("streams"):
            selection = VectorSelection.from_parameters(engine.spec, layers, pooling)
            channel_index = spans.MIX_CHANNEL if channel is None else spans.parse_channel(channel)
            predictor = None
            max_pause = None
            if run is not None:
                predictor = await run_in_threadpool(
                    engine.run_repository.load_predictor, run, engine.models, prevalence
                )
                if predictor.embed_texts:
                    raise UsageError("This model needs a transcript, and a stream has none.")
                recipe = predictor.recipe
                window, hop, max_pause = recipe.resolve_stream_settings(
                    window, hop, task, single_speaker
                )
                if channel is None:
                    channel_index = recipe.resolve_channel("the audio", channels, single_speaker)
                speech = speech or recipe.speech
            elif prevalence is not None:
                raise UsageError("`prevalence` applies to predictions, so it needs `run`.")
            create_segmenter: Callable[..., StreamSegmenter] = StreamSegmenter
            if speech or max_pause:
                create_segmenter = partial(SpeechStreamSegmenter, max_pause=max_pause)
            window = window or DEFAULT_STREAM_WINDOW_SECONDS
            segmenter = create_segmenter(window, hop, rate, encoding, channels, channel_index)
            process_window = partial(_process_window, engine, selection, predictor)
            idle_seconds = engine.limits.stream_idle_timeout_seconds
            await _run_stream(websocket, segmenter, process_window, idle_seconds)
    except WebSocketDisconnect:
        pass
    except HTTPException as error:
        await _close_stream(websocket, status.WS_1013_TRY_AGAIN_LATER, error.detail)
    except EmbedstoreError as error:
        _, message = get_error_status_and_message(error)
        await _close_stream(websocket, status.WS_1008_POLICY_VIOLATION, message)
    else:
        await _close_stream(websocket, status.WS_1000_NORMAL_CLOSURE)


async def _close_stream(websocket: WebSocket, code: int, error_message: str | None = None) -> None:
    """Send the last message, and close `websocket` with `code`."""
    message = {"done": True} if error_message is None else {"error": error_message}
    reason = (error_message or "").encode()[:_MAX_CLOSE_REASON_BYTES].decode(errors="ignore")
    with suppress(WebSocketDisconnect, RuntimeError):  # the client may have disconnected
        await websocket.send_text(serialize_json(message).decode())
        await websocket.close(code, reason)


async def _run_stream(
    websocket: WebSocket,
    segmenter: StreamSegmenter,
    process_window: Callable[[StreamWindow], Coroutine[None, None, JsonObject]],
    idle_seconds: float,
) -> None:
    """Process the windows of the incoming PCM concurrently, and send their messages in order.

    Raises UsageError after `idle_seconds` in which no audio arrives and no window is pending.
    """
    pending: asyncio.Queue[asyncio.Task[JsonObject] | None] = asyncio.Queue(_MAX_PENDING_WINDOWS)
    task_group = asyncio.TaskGroup()
    last_audio_time = time.monotonic()

    async def submit_windows(windows: Iterator[StreamWindow]) -> None:
        async for window in iterate_in_threadpool(windows):
            await pending.put(task_group.create_task(process_window(window)))

    async def receive_audio() -> None:
        nonlocal last_audio_time
        while (message := await websocket.receive()).get("bytes") is not None:
            if message["bytes"]:
                last_audio_time = time.monotonic()
            await submit_windows(segmenter.push_pcm(message["bytes"]))
        if message["type"] == "websocket.disconnect":
            raise WebSocketDisconnect
        if message.get("text") != "end":
            raise UsageError("Send PCM as binary messages, and the text `end` to finish.")
        await submit_windows(segmenter.flush())
        await pending.put(None)

    async def get_next_task() -> asyncio.Task[JsonObject] | None:
        start_time = time.monotonic()
        while (timeout := max(start_time, last_audio_time) + idle_seconds - time.monotonic()) > 0:
            with suppress(TimeoutError):
                return await asyncio.wait_for(pending.get(), timeout)
        raise UsageError(f"The stream was closed, because it sent no audio for {idle_seconds:g} s.")

    try:
        async with task_group:
            task_group.create_task(receive_audio())
            while task := await get_next_task():
                await websocket.send_text(serialize_json(await task).decode())
    except BaseExceptionGroup as group:
        raise group.exceptions[0] from None


async def _process_window(
    engine: ServiceEngine,
    selection: VectorSelection,
    predictor: RunPredictor | None,
    window: StreamWindow,
) -> JsonObject:
    """Return the message for `window`: its embedding and prediction, or why it was skipped."""
    message: dict[str, object] = {
        "start": window.start / SAMPLE_RATE,
        "end": window.end / SAMPLE_RATE,
    }
    try:
        segment = await run_in_threadpool(
            prepare_segment,
            Waveform.from_samples(window.samples),
            [(0, None)],
            "",  # the window is never looked up, so it needs no key
            _merge_encode_requests(engine, selection, predictor),
            predictor.recipe if predictor else None,
        )
        results = await engine.encode_chunks(segment.chunks)
        reader, rows = SegmentEmbeddings.from_chunks(
            collect_encoded_chunks(results, engine.served_model)
        )
        message["layers"] = selection.layers
        message["embedding"] = selection.read_vectors(reader, rows)[0]
        if predictor:
            embeddings = [
                SegmentEmbeddings.from_chunks(collect_encoded_chunks(results, request.model))
                for request in predictor.encode_requests.values()
            ]
            # No recording conditions: measuring them needs a pause, which a window may not have.
            predictions = await run_in_threadpool(predictor.predict_segments, embeddings, None)
            message.update(predictions.overall)
    except AudioError as error:
        message["skipped"] = str(error)
    return message


def _merge_encode_requests(
    engine: ServiceEngine, selection: VectorSelection, predictor: RunPredictor | None
) -> list[EncodeRequest]:
    """Return one request for each encoder, which covers both `selection` and `predictor`."""
    requests = engine.build_encode_requests(selection.layers)
    if predictor:
        for feature_set_id, request in predictor.encode_requests.items():
            if request.model is engine.served_model:
                request = request._replace(max_layer=max(request.max_layer, *selection.layers))
            requests[feature_set_id] = request
    return list(requests.values())
