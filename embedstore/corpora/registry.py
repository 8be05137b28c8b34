"""The table of corpus readers, and `list_source`, which runs one and applies the shared options."""

from dataclasses import replace
from typing import Any, NamedTuple

import pandas as pd

from embedstore import dates
from embedstore.arguments import get_non_default_options
from embedstore.audio.spans import (
    MIX_CHANNEL,
    WHOLE_RECORDING_SPANS,
    parse_channel,
    to_samples,
    validate_track,
)
from embedstore.corpora import (
    annotated_recordings,
    audio_directory,
    daic_woz,
    e_daic,
    kaldi,
    label_spelling,
    lhotse,
    manifest,
    modma,
    speaker_selection,
    time_columns,
    unused_turns,
)
from embedstore.corpora.dataset_layouts import DATASET_READERS
from embedstore.corpora.listing import (
    CUT_COLUMN,
    CorpusReader,
    ReadOptions,
    SourceListing,
    TaskWindows,
)
from embedstore.errors import SourceError, UsageError
from embedstore.message_log import MessageLog
from embedstore.option_names import format_option
from embedstore.tables import ResolvedSource, get_source_location, resolve_source_path

# In order of detection: the first reader that supports a source reads it. Stores record the keys.
CORPUS_READERS: dict[str, CorpusReader] = {
    "kaldi": kaldi.READER,
    "lhotse": lhotse.READER,
    "daic-woz": daic_woz.READER,
    "e-daic": e_daic.READER,
    "modma": modma.READER,
    "turns": annotated_recordings.READER,
    **DATASET_READERS,
    "manifest": manifest.READER,
    "folder": audio_directory.READER,
}

_SHARED_OPTIONS = ("window", "hop", "with_whole", "channel", "track", "speech", "times", "dates")
_MIN_WINDOW_SECONDS = 0.025  # One frame's length.
_MIN_HOP_SECONDS = 0.02  # One frame's stride.
_MAX_WINDOW_HOURS = 48
_MAX_JOIN_COUNT = 1_000_000


class ListedSource(NamedTuple):
    corpus: str  # A key of CORPUS_READERS.
    listing: SourceListing


def list_source(
    source: ResolvedSource, corpus: str | None, options: ReadOptions, notes: MessageLog
) -> ListedSource:
    """List the segments of `source`, detecting `corpus` if it is None. No audio is decoded.

    Raises SourceError and UsageError.
    """
    validate_read_options(options)
    is_detected = corpus is None
    if corpus is None:
        corpus = detect_corpus(source, options)
    reader = _get_reader(corpus, source)
    location = get_source_location(source)
    layout = "audio" if corpus == "folder" and location.is_file() else corpus
    notes.info(f"Reading {location} as: {layout}.")
    _validate_supported_options(corpus, options)

    listing = reader.read_source(source, _resolve_option_paths(options), notes)
    segments = label_spelling.normalize_date_labels(listing.segments, options.dates, notes)
    if corpus != "turns":
        whole_recording_paths = segments["path"][segments["spans"] == WHOLE_RECORDING_SPANS]
        unused_turns.check_unused_turn_files(
            whole_recording_paths, corpus if is_detected else None, notes
        )
    if segments.empty and not listing.skipped:
        raise SourceError(f"Found no segments in {location}, read as {corpus}.")
    segments = _apply_channel_option(segments, options, str(location))
    segments = _apply_window_options(segments, options)
    # All DataFrames share one location, so the next one may list other recordings.
    is_exhaustive = listing.is_exhaustive and not isinstance(source, pd.DataFrame)
    return ListedSource(corpus, replace(listing, segments=segments, is_exhaustive=is_exhaustive))


def detect_corpus(source: ResolvedSource, options: ReadOptions) -> str:
    """Return the key of the reader for `source`."""
    if options.turns is not None:
        return "turns"
    if isinstance(source, pd.DataFrame):
        return "manifest"
    # A pattern says that the paths have the labels, whatever else the directory contains.
    excluded_readers = DATASET_READERS if options.pattern and source.is_dir() else {}
    return next(
        corpus
        for corpus, reader in CORPUS_READERS.items()
        if corpus not in excluded_readers and reader.is_supported_source(source)
    )


# These queries also take the corpus of a stored source, such as a pipe, that has no reader.
def supports_option(corpus: str, name: str) -> bool:
    """Return whether the field `name` of ReadOptions applies to `corpus`."""
    reader = CORPUS_READERS.get(corpus)
    return reader is not None and name in (*_SHARED_OPTIONS, *reader.supported_options)


def is_published_corpus(corpus: str) -> bool:
    return corpus in CORPUS_READERS and CORPUS_READERS[corpus].is_published


def get_default_join_count(corpus: str) -> int | None:
    return CORPUS_READERS[corpus].default_join_count if corpus in CORPUS_READERS else None


def get_task_windows(corpus: str) -> TaskWindows:
    return CORPUS_READERS[corpus].task_windows if corpus in CORPUS_READERS else {}


def validate_read_options(options: ReadOptions) -> None:
    """Raise UsageError for a value that is invalid for every source."""
    validate_track(options.track)
    time_columns.validate_time_unit(options.times)
    dates.validate_date_order(options.dates)
    if options.hop is not None and options.window is None:
        raise UsageError(f"{format_option('hop')} needs {format_option('window')}.")
    _validate_seconds("window", options.window, _MIN_WINDOW_SECONDS)
    _validate_seconds("hop", options.hop, _MIN_HOP_SECONDS)
    if options.join is not None and not 1 <= options.join <= _MAX_JOIN_COUNT:
        raise UsageError(
            f"{format_option('join')} is a number of turns: at least 1, and at most "
            f"{_MAX_JOIN_COUNT:,}. Got {options.join}."
        )


def _resolve_option_paths(options: ReadOptions) -> ReadOptions:
    """Return `options` with absolute paths, as strings, for the files that it names."""
    speaker = options.speaker
    if speaker is not None and not isinstance(speaker, pd.DataFrame):
        speaker = str(speaker)
        if speaker_selection.is_speaker_table(speaker):
            speaker = str(resolve_source_path(speaker))
    turns = None if options.turns is None else str(resolve_source_path(options.turns))
    return replace(options, turns=turns, speaker=speaker)


def serialize_read_options(options: ReadOptions) -> dict[str, Any]:
    """Return the non-default `options` as the JSON values that a source record stores."""
    options = _resolve_option_paths(options)
    if isinstance(options.speaker, pd.DataFrame):
        options = replace(options, speaker=str(get_source_location(options.speaker)))
    return get_non_default_options(options)


def _get_reader(corpus: str, source: ResolvedSource) -> CorpusReader:
    if corpus not in CORPUS_READERS:
        raise UsageError(f"Unknown corpus {corpus!r}. Use one of: {', '.join(CORPUS_READERS)}.")
    reader = CORPUS_READERS[corpus]
    if isinstance(source, pd.DataFrame) and not reader.accepts_dataframe:
        raise UsageError(
            f"{format_option('corpus', corpus)} needs a path. A DataFrame is read as a manifest."
        )
    return reader


def _validate_supported_options(corpus: str, options: ReadOptions) -> None:
    for name, value in get_non_default_options(options).items():
        if not supports_option(corpus, name):
            option = format_option(name, value) if isinstance(value, bool) else format_option(name)
            raise UsageError(
                f"{option} does not apply to a source read as {corpus}. "
                f"{format_option('corpus')} selects another reader."
            )


def _validate_seconds(name: str, seconds: float | None, min_seconds: float) -> None:
    if seconds is not None and not min_seconds <= seconds <= _MAX_WINDOW_HOURS * 3600:
        raise UsageError(
            f"{format_option(name)} is in seconds: at least {min_seconds}, and at most "
            f"{_MAX_WINDOW_HOURS} hours. Got {seconds}."
        )


def _apply_channel_option(
    segments: pd.DataFrame, options: ReadOptions, location: str
) -> pd.DataFrame:
    if options.channel is None:
        return segments
    channel = parse_channel(options.channel)
    if not segments["channel"].isin([MIX_CHANNEL, channel]).all():
        raise UsageError(
            f"{location} specifies other channels, so omit {format_option('channel')}."
        )
    return segments.assign(channel=channel)


def _apply_window_options(segments: pd.DataFrame, options: ReadOptions) -> pd.DataFrame:
    if options.window:
        hop_seconds = options.hop or options.window
        segments = segments.assign(window=to_samples(options.window), hop=to_samples(hop_seconds))
    if options.with_whole:
        if not segments["window"].any():
            raise UsageError(f"{format_option('with_whole')} needs {format_option('window')}.")
        segments = segments.assign(**{CUT_COLUMN: "none"})
    return segments
