"""Warn about gaps in recordings' timestamps, and about vectors that predate their correction."""

import pandas as pd

from embedstore.audio.fingerprints import Fingerprint
from embedstore.audio.spans import RETIMED_DIGEST_SUFFIX
from embedstore.extraction.segment_table import FingerprintsByRecording
from embedstore.message_log import MessageLog, format_count, format_values
from embedstore.store.catalog import SourceRecords
from embedstore.text import is_in

_MAX_GAP_WARNINGS = 10
_MAX_LISTED_RECORDINGS = 50


def warn_timestamp_gaps(fingerprints: FingerprintsByRecording, notes: MessageLog) -> None:
    warnings = [
        f"{recording} {fingerprint.gap_warning}."
        for recording, fingerprint in fingerprints.items()
        if isinstance(fingerprint, Fingerprint) and fingerprint.gap_warning
    ]
    for warning in warnings[:_MAX_GAP_WARNINGS]:
        notes.warn(f"{warning} Silence is inserted there, so that later times stay correct.")
    remaining_count = len(warnings) - _MAX_GAP_WARNINGS
    if remaining_count > 0:
        notes.warn(f"There are such gaps in {format_count(remaining_count, 'more recording')} too.")


def warn_stale_timestamps(
    source_id: str,
    records: SourceRecords,
    kept_rows: pd.DataFrame,
    rows: pd.DataFrame,
    notes: MessageLog,
) -> None:
    """`kept_rows` are the source's stored rows that are not removed, and `rows` its new listing."""
    is_retimed = is_in(kept_rows["digest"] + RETIMED_DIGEST_SUFFIX, rows["digest"])
    retimed_names = kept_rows["name"][is_retimed].unique()
    if len(retimed_names):
        notes.warn(
            f"Encoding {format_count(len(retimed_names), 'recording')} again, whose stored vectors "
            f"were computed with the wrong timing: {format_values(retimed_names)}. Repeat the runs "
            "that used them."
        )
    if source_id not in records or records[source_id].get("clock"):
        return
    unread_names = kept_rows["name"][~is_in(kept_rows["name"], rows["name"])].unique()
    if len(unread_names):
        notes.warn(
            f"The timing of {format_count(len(unread_names), 'stored recording')} cannot be "
            "checked, since the audio is gone or unreadable: "
            f"{format_values(unread_names, _MAX_LISTED_RECORDINGS)}. The vectors are unchanged."
        )
    unchecked_sources = [
        record["name"]
        for other_id, record in records.items()
        if other_id != source_id and not record.get("clock")
    ]
    if unchecked_sources:
        notes.warn(
            f"The timing of the sources {format_values(unchecked_sources)} has not been checked. "
            "Extract them again, or upload their audio again."
        )
