"""Decode each recording once for all of its requested segments."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from embedstore import parallel
from embedstore.audio.fingerprints import get_stat_signature
from embedstore.audio.recordings import Recording
from embedstore.audio.spans import (
    MIX_CHANNEL,
    WHOLE_RECORDING_SPANS,
    get_track_from_digest,
    make_missing_channel_error,
)
from embedstore.audio.waveform import Waveform
from embedstore.errors import AudioError


class SegmentLocation(NamedTuple):
    """The location of a segment's audio."""

    row_index: int  # in the caller's table
    key: str
    spans: str = WHOLE_RECORDING_SPANS
    channel: int = MIX_CHANNEL
    recording: Recording = Recording("")
    digest: str = ""
    stat_signature: str = ""  # of the file, when `digest` was computed
    sample_count: int = 0  # an estimate, made before decoding


DecodedSegments = Generator[tuple[SegmentLocation, Waveform | AudioError], None, None]
# Decodes audio on entry, and raises AudioError if it is unusable.
type WaveformOpener = Callable[[], AbstractContextManager[Waveform]]


def group_by_recording(locations: Iterable[SegmentLocation]) -> list[list[SegmentLocation]]:
    """Group `locations` by their digest, in the order of each group's first one."""
    locations_by_digest: dict[str, list[SegmentLocation]] = {}
    for location in locations:
        locations_by_digest.setdefault(location.digest, []).append(location)
    return list(locations_by_digest.values())


def decode_segments(
    locations: Iterable[SegmentLocation], scratch_directory: Path | None, use_threads: bool = True
) -> DecodedSegments:
    """Yield each of `locations`, grouped by recording, with its channel's waveform or an error.

    A waveform is valid only until the generator advances.
    """
    groups = group_by_recording(locations)
    decode_group = partial(_decode_recording, scratch_directory=scratch_directory)
    results = (
        parallel.map_with_prefetch(decode_group, groups, parallel.get_reader_thread_count())
        if use_threads
        else map(decode_group, groups)
    )
    for group, result in zip(groups, results, strict=True):
        if isinstance(result, AudioError):
            for location in group:
                yield location, result
            continue
        for location in group:
            channel = location.channel
            yield location, result.get(channel) or make_missing_channel_error(channel)
        for waveform in result.values():
            waveform.close()


@contextmanager
def open_source_audio(
    location: SegmentLocation, scratch_directory: Path | None
) -> Iterator[Waveform]:
    """Yield the whole channel of `location`. Raises AudioError if it is unusable."""
    with closing(decode_segments([location], scratch_directory, use_threads=False)) as segments:
        _, waveform = next(segments)
        if isinstance(waveform, AudioError):
            raise waveform
        with closing(waveform):
            yield waveform


def _decode_recording(
    locations: list[SegmentLocation], scratch_directory: Path | None
) -> dict[int, Waveform] | AudioError:
    """Return the waveforms by channel for `locations`, which all have the same digest."""
    from embedstore.audio import decoding

    first_location = locations[0]
    channels = {location.channel for location in locations}
    track = get_track_from_digest(first_location.digest)
    try:
        with first_location.recording.open(scratch_directory) as file:
            waveforms = decoding.decode_audio(file, channels, scratch_directory, track=track)
        if get_stat_signature(first_location.recording) != first_location.stat_signature:
            raise AudioError("it changed while it was being read; run the command again")
    except AudioError as error:
        return error
    return waveforms
