"""Add an upload to the store as labelled segments."""

from collections.abc import Iterable, Mapping

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request

from embedstore.audio import spans
from embedstore.embedding.arrays import format_frames_array_name, parse_frame_layers
from embedstore.embedding.encoding import EncodeRequest, InMemoryEmbeddings
from embedstore.errors import UsageError
from embedstore.extraction import append, segment_table
from embedstore.service.engine import ServiceEngine
from embedstore.service.results import AddSegmentsResult
from embedstore.service.uploads import EncodedUpload, UploadOptions, encode_upload
from embedstore.store.reader import Store

_SOURCE_NAME = "uploads"
_NAME_DIGEST_LENGTH = 12


def parse_labels(assignments: Iterable[str]) -> dict[str, str]:
    """Parse `NAME=VALUE` strings into values by name."""
    labels = {}
    for assignment in assignments:
        name, separator, value = assignment.partition("=")
        if not separator:
            raise UsageError(f"`label` must be NAME=VALUE, not {assignment!r}.")
        if name in labels:
            raise UsageError(f"The label {name!r} is given twice.")
        labels[name] = value
    return labels


async def append_upload(
    request: Request,
    engine: ServiceEngine,
    options: UploadOptions,
    speaker: str,
    labels: Mapping[str, str],
    keep_audio: bool,
) -> AddSegmentsResult:
    """Encode the audio in `request` for every feature set, and append it to the store."""
    snapshot = await run_in_threadpool(engine.snapshot_provider.get_snapshot)
    store = snapshot.store
    # This rejects invalid labels before any audio is read.
    cells = await run_in_threadpool(append.build_label_cells, store, speaker, labels)
    encode_requests = await run_in_threadpool(_build_encode_requests, engine, store, keep_audio)
    upload = await encode_upload(request, engine, encode_requests, options)
    segments = _build_pending_segments(upload, options.track)
    specs = [store.features(feature_set_id).spec for feature_set_id in encode_requests]
    window_options = {"window": options.window, "hop": options.hop}
    source_options = {name: seconds for name, seconds in window_options.items() if seconds}
    with engine.track_in_flight_request():
        ids = await run_in_threadpool(
            append.append_segments,
            store,
            specs,
            _SOURCE_NAME,
            segments,
            speaker,
            labels,
            source_options,
        )
    is_new_speaker = not (snapshot.segments["speaker"] == cells["speaker"]).any()
    return {"ids": ids, "new_speaker": is_new_speaker, "skipped": upload.skipped_segments}


def _build_encode_requests(
    engine: ServiceEngine, store: Store, keep_audio: bool
) -> dict[str, EncodeRequest]:
    """Request, by feature-set id, the arrays that keep each complete array of `store` complete."""
    encode_requests = {}
    for spec in store.specs:
        features = store.features(spec.id)
        complete_arrays = [
            name for name in features.coverage.array_names if features.covered(name).all()
        ]
        model = engine.models.get(spec.id)
        if model and model.arrays:
            frame_layers = parse_frame_layers(complete_arrays)
            array_names = ["pooled", *map(format_frames_array_name, frame_layers)]
            if keep_audio and spec.id == engine.spec.id:
                array_names.append("audio")
            encode_requests[spec.id] = EncodeRequest.from_arrays(model, array_names)
        elif "pooled" in complete_arrays and spec.is_used_by_default:
            raise HTTPException(
                409, f"The store has a new feature set, {spec.name}. Restart the server to fill it."
            )
    return encode_requests


def _build_pending_segments(
    upload: EncodedUpload, track: int | None
) -> list[append.PendingSegment]:
    # The name includes the track and channel, because each may contain a different speaker.
    recording_name = upload.digest[:_NAME_DIGEST_LENGTH] + spans.make_digest_suffix(track, False)
    if upload.channel != spans.MIX_CHANNEL:
        recording_name += f"@{upload.channel}"
    segments = []
    for index, segment_spans in enumerate(upload.segment_spans):
        spans_text = spans.format_spans(segment_spans)
        start, end = segment_spans[0]
        # A feature set that already contains the segment has no chunks to write.
        encoded_chunks = [
            reader.segments[index] if isinstance(reader, InMemoryEmbeddings) else ()
            for reader, _ in upload.embeddings
        ]
        segments.append(
            append.PendingSegment(
                name=recording_name + segment_table.format_time_suffix(spans_text),
                digest=upload.digest,
                spans=spans_text,
                channel=upload.channel,
                start_sample=start,
                sample_count=(end or upload.sample_count) - start,
                encoded_chunks=encoded_chunks,
                conditions=upload.conditions[index],
            )
        )
    return segments
