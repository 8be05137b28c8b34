"""Address a segment's audio by track, channel and spans of 16 kHz samples, and derive its key."""

import hashlib
from collections.abc import Iterable, Sequence

from embedstore.audio import SAMPLE_RATE
from embedstore.errors import AudioError, UsageError
from embedstore.option_names import format_option

MIX_CHANNEL = -1  # the mean of all channels
CHANNELS_BY_NAME = {"mix": MIX_CHANNEL, "left": 0, "right": 1}
WHOLE_RECORDING_SPANS = "0:"
END_TOLERANCE_SAMPLES = SAMPLE_RATE // 10  # codecs add padding, and end times are rounded up
# Ends the digest of a recording whose timeline differs from its concatenated frames.
RETIMED_DIGEST_SUFFIX = "+clock"
_TRACK_DIGEST_SUFFIX = "+track"
_CHANNEL_CHOICES = "left, right, a number from 0, or mix"
_MAX_TRACK = 999

Spans = Sequence[tuple[int, int | None]]  # an end of None is the end of the recording


def validate_track(track: int | None) -> None:
    if track is not None and not 1 <= track <= _MAX_TRACK:
        raise UsageError(
            f"{format_option('track')} must be the number of an audio track, from 1 to "
            f"{_MAX_TRACK}, not {track}."
        )


def parse_channel(channel: str | int) -> int:
    """Return the index for `channel`, a name or a number. Raises UsageError if it is neither."""
    text = str(channel).strip().lower()
    if text in CHANNELS_BY_NAME:
        return CHANNELS_BY_NAME[text]
    if text.isdecimal() and len(text) <= 3:
        return int(text)
    raise UsageError(f"A channel must be {_CHANNEL_CHOICES}; not {channel!r}.")


def infer_channel(
    used_channels: Sequence[int] | None, channel_count: int, audio_name: str, reference_name: str
) -> int:
    """Choose the channel of new audio from the `used_channels` of a store or model.

    Raises UsageError, naming `audio_name` and `reference_name`, if they are unknown (None) or
    ambiguous. The mix is not a fallback, because it could contain an interviewer.
    """
    if channel_count == 1 or used_channels == []:
        return MIX_CHANNEL
    if used_channels and len(used_channels) == 1:
        return used_channels[0]
    problem = "has used several channels" if used_channels else "does not record which it used"
    raise UsageError(
        f"{audio_name} has {channel_count} channels, and {reference_name} {problem}. Select the "
        f"speaker's channel with {format_option('channel')}: {_CHANNEL_CHOICES}."
    )


def make_missing_channel_error(channel: int) -> AudioError:
    return AudioError(f"it has no channel {channel} (channels are numbered from 0)")


def to_samples(seconds: float) -> int:
    return round(seconds * SAMPLE_RATE)


def format_spans(spans: Iterable[tuple[int, int | None]]) -> str:
    """Format `spans` as the catalog stores them, such as `0:16000 32000:`."""
    return " ".join(f"{start}:{'' if end is None else end}" for start, end in spans)


def parse_spans(text: str) -> Spans:
    """Parse `text` from `format_spans`."""
    bounds = (span.split(":") for span in text.split())
    return [(int(start), int(end) if end else None) for start, end in bounds]


def slice_spans(spans: Sequence[tuple[int, int]], start: int, end: int) -> list[tuple[int, int]]:
    """Return the parts of `spans` that form samples `start` to `end` of their concatenation."""
    parts = []
    for span_start, span_end in spans:
        span_length = span_end - span_start
        if start < span_length and end > 0:
            parts.append((span_start + max(start, 0), min(span_start + end, span_end)))
        start -= span_length
        end -= span_length
    return parts


def split_spans_evenly(
    spans: Sequence[tuple[int, int]], max_length: int
) -> list[list[tuple[int, int]]]:
    """Split the concatenated `spans` into the fewest equal chunks of up to `max_length` samples."""
    length = sum(end - start for start, end in spans)
    chunk_count = -(-length // max_length)
    return [
        slice_spans(spans, length * index // chunk_count, length * (index + 1) // chunk_count)
        for index in range(chunk_count)
    ]


def compute_segment_key(digest: str, spans: str, channel: int) -> str:
    """Return the key of a segment's audio. It is part of the store format and must not change."""
    return hashlib.sha256(f"{digest}|{spans}|{channel}".encode()).hexdigest()[:32]


def make_digest_suffix(track: int | None, is_retimed: bool) -> str:
    """Return the suffix of a file's hash that gives each decoding of the file distinct keys."""
    track_suffix = f"{_TRACK_DIGEST_SUFFIX}{track}" if track and track > 1 else ""
    return track_suffix + RETIMED_DIGEST_SUFFIX if is_retimed else track_suffix


def get_track_from_digest(digest: str) -> int:
    _, _, track = digest.removesuffix(RETIMED_DIGEST_SUFFIX).partition(_TRACK_DIGEST_SUFFIX)
    return int(track or 1)
