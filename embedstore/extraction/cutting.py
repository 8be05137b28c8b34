"""Fingerprint a listing's recordings and cut them into segments. Neither step needs a store."""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from embedstore import parallel
from embedstore.audio.fingerprints import Fingerprint, compute_fingerprint, probe_recording
from embedstore.audio.recordings import Recording, list_unique_recordings
from embedstore.corpora.listing import SkippedInput
from embedstore.corpora.transcripts import list_segment_texts
from embedstore.errors import AudioError
from embedstore.extraction import segment_table, timestamp_warnings, vad
from embedstore.extraction.segment_table import FingerprintsByRecording, SegmentTable
from embedstore.message_log import MessageLog
from embedstore.store.fingerprint_cache import FingerprintCache


@dataclass(frozen=True, kw_only=True)
class CutSettings:
    """How to cut a listing, beyond the spans and windows that its rows specify."""

    track: int | None = None
    keep_only_speech: bool = False
    joins_turns: bool = False  # a row of joined turns stays one segment when it is trimmed
    measures_timing: bool = False  # fill the `timing` column, for encoders with timing features
    reads_text: bool = False  # fill the `text` and `text_key` columns, for text models
    other_speaker_turns: vad.OtherSpeakerTurns = field(default_factory=dict)
    is_shard: bool = False  # the rows' index is their position in the whole source


class CutResult(NamedTuple):
    """The segments of a listing, and the recordings that gave none."""

    segments: SegmentTable
    no_speech: list[SkippedInput]
    unreadable: list[SkippedInput]
    no_speech_paths: frozenset[str]
    unwindowed_rows: pd.DataFrame  # the listing rows from which the windows were cut


def fingerprint_recordings(
    rows: pd.DataFrame,
    track: int | None,
    notes: MessageLog,
    *,
    cache: FingerprintCache | None = None,
    scratch_directory: Path | None = None,
) -> FingerprintsByRecording:
    """Hash and probe each recording of the listing `rows`, and warn about timestamp gaps."""
    fingerprints = (cache or FingerprintCache()).get_or_compute(
        list_unique_recordings(rows),
        partial(compute_fingerprint, scratch_directory=scratch_directory, track=track),
    )
    timestamp_warnings.warn_timestamp_gaps(fingerprints, notes)
    return fingerprints


def probe_recording_lengths(rows: pd.DataFrame, track: int | None) -> FingerprintsByRecording:
    """Return fingerprints with only a length, for the recordings whose rows depend on it.

    Nothing is hashed. Any recording of `rows` that does not exist maps to an AudioError.
    """

    def probe_length(recording: Recording) -> Fingerprint | AudioError:
        info = probe_recording(recording, track)
        return info if isinstance(info, AudioError) else Fingerprint("", "", info.sample_count)

    lengths: dict[Recording, Fingerprint | AudioError] = {}
    for recording in list_unique_recordings(rows):
        try:
            recording.get_stat()
        except AudioError as error:
            lengths[recording] = AudioError(str(error))
    candidates = list_unique_recordings(rows[segment_table.needs_recording_length(rows)])
    recordings = [recording for recording in candidates if recording not in lengths]
    probed = parallel.map_with_prefetch(
        probe_length, recordings, parallel.get_reader_thread_count()
    )
    return lengths | dict(zip(recordings, probed, strict=True))


def trim_listing(
    rows: pd.DataFrame, detector: vad.SpeechDetector, settings: CutSettings, notes: MessageLog
) -> vad.TrimmedListing:
    """Trim the listing `rows` to their speech, if `settings` asks for that."""
    if settings.keep_only_speech:
        return vad.trim_to_speech(rows, detector, settings.joins_turns, notes)
    return vad.TrimmedListing(rows, [], frozenset())


def cut_segments(
    rows: pd.DataFrame,
    fingerprints: FingerprintsByRecording,
    settings: CutSettings,
    notes: MessageLog,
    *,
    store: Path | None = None,
    cache_key: str = "",
) -> CutResult:
    """Cut the listing `rows` into segments. A `store` caches the VAD results under `cache_key`."""
    detector = vad.SpeechDetector(fingerprints, settings.track, store, cache_key)
    trimmed = trim_listing(rows, detector, settings, notes)
    windowed = segment_table.apply_windows(trimmed.rows, fingerprints)
    timings: str | list[str] = ""
    if settings.measures_timing:
        timings = vad.compute_timing_features(
            rows, windowed.rows, settings.other_speaker_turns, detector
        )
    positions = windowed.rows.index.to_numpy() if settings.is_shard else None
    texts = None
    if settings.reads_text:
        lengths = [fingerprint.sample_count for fingerprint in windowed.fingerprints]
        texts = list_segment_texts(windowed.rows, lengths)
    segments = segment_table.build_segment_table(
        windowed, positions=positions, timings=timings, texts=texts
    )
    return CutResult(
        segments, trimmed.skipped, windowed.skipped, trimmed.no_speech_paths, trimmed.rows
    )
