"""`extract` with `watch`: poll a directory, and extract each file once it stops changing."""

import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from embedstore.audio.fingerprints import get_stat_signature
from embedstore.audio.recordings import Recording
from embedstore.corpora.file_search import walk_files
from embedstore.errors import AudioError, SourceError, UsageError
from embedstore.extraction.options import ExtractOptions
from embedstore.extraction.results import ExtractSummary
from embedstore.extraction.source_pass import extract_source
from embedstore.message_log import MessageLog, SilentMessageLog, format_count, logger
from embedstore.option_names import format_option
from embedstore.parallel import suppress_stop_signals
from embedstore.store import layout
from embedstore.tables import ResolvedSource, get_source_location

POLL_INTERVAL_SECONDS = 1.0
DEBOUNCE_SECONDS = 3.0


class _FileState(NamedTuple):
    stat_signature: str
    unchanged_since: float  # in `time.monotonic` seconds


def watch_directory(
    source: ResolvedSource, store: Path, options: ExtractOptions, notes: MessageLog
) -> ExtractSummary:
    """Extract `source` whenever it changes, until Ctrl-C or SIGTERM.

    A copy that stalls for longer than DEBOUNCE_SECONDS is skipped as truncated if its header has a
    length. Otherwise it is extracted, and replaced when the copy continues.
    """
    if not (isinstance(source, Path) and source.is_dir()):
        raise UsageError(
            f"{format_option('watch')} needs a directory, not {get_source_location(source)}."
        )
    targets = options.build_targets(store, notes)
    layout.create_store(store)
    summary = _make_empty_summary(store)
    file_states: dict[str, _FileState] = {}
    extracted_signatures: dict[str, str] = {}
    reported_messages: set[str] = set()
    logger.info("Watching %s. Stop with Ctrl-C.", source)
    with suppress_stop_signals():
        while True:
            pass_notes = SilentMessageLog()
            try:
                now = time.monotonic()
                file_states = _poll_files(source, options, file_states, now)
                signatures = _select_stable_signatures(file_states, now)
                if signatures.items() - extracted_signatures.items():
                    extracted_signatures = signatures
                    pass_summary = extract_source(
                        source,
                        store,
                        options,
                        pass_notes,
                        targets=targets,
                        stable_signatures=signatures,
                    )
                    summary = _accumulate_summary(summary, pass_summary)
                    _log_pass(pass_summary, pass_notes)
            except SourceError as error:  # the next file to arrive may resolve it
                pass_notes.info(str(error))
            for message in pass_notes:
                if message not in reported_messages:
                    notes.info(message)
                    reported_messages.add(message)
            time.sleep(POLL_INTERVAL_SECONDS)
    return summary


def _poll_files(
    source: Path, options: ExtractOptions, previous_states: Mapping[str, _FileState], now: float
) -> dict[str, _FileState]:
    states = {}
    for path in _iter_watched_files(source, options):
        with suppress(AudioError):
            signature = get_stat_signature(Recording(str(path)))
            state = previous_states.get(path.as_posix())
            if state is None or state.stat_signature != signature:
                state = _FileState(signature, now)
            states[path.as_posix()] = state
    return states


def _iter_watched_files(source: Path, options: ExtractOptions) -> Iterator[Path]:
    """Yield the files in `source`, and any that `labels`, `turns` and `speaker` name."""
    for value in (source, options.labels, options.turns, options.speaker):
        if not isinstance(value, pd.DataFrame) and value:
            path = Path(str(value))
            yield from walk_files(path) if path.is_dir() else [path]


def _select_stable_signatures(states: Mapping[str, _FileState], now: float) -> dict[str, str]:
    return {
        path: state.stat_signature
        for path, state in states.items()
        if now - state.unchanged_since >= DEBOUNCE_SECONDS
    }


def _make_empty_summary(store: Path) -> ExtractSummary:
    return {
        "store": str(store),
        "skipped": [],
        "segments": 0,
        "audio_seconds": 0.0,
        "encoded": 0,
        "encoded_seconds": 0.0,
        "encoding_seconds": 0.0,
        "waiting_seconds": 0.0,
        "reused": 0,
    }


def _accumulate_summary(total: ExtractSummary, latest: ExtractSummary) -> ExtractSummary:
    """Return the `latest` pass's summary, with the encoding work of all passes."""
    encoded_count = total["encoded"] + latest["encoded"]
    return {
        **latest,
        "encoded": encoded_count,
        "encoded_seconds": total["encoded_seconds"] + latest["encoded_seconds"],
        "encoding_seconds": total["encoding_seconds"] + latest["encoding_seconds"],
        "waiting_seconds": total["waiting_seconds"] + latest["waiting_seconds"],
        "reused": max(latest["segments"] - encoded_count, 0),
    }


def _log_pass(summary: ExtractSummary, pass_notes: MessageLog) -> None:
    for item in summary["skipped"]:
        pass_notes.info(f"Skipped {item['path']}: {item['reason']}")
    segment_count = format_count(summary["segments"], "segment")
    logger.info("%s in the store; %d encoded.", segment_count, summary["encoded"])
