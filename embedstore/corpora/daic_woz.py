"""DAIC-WOZ: the participant's transcript rows, joined five at a time (Huang et al., 2024)."""

import codecs
import re
from dataclasses import replace
from pathlib import Path

from embedstore import tables
from embedstore.audio.intervals import Interval
from embedstore.audio.spans import to_samples
from embedstore.corpora import daic_common
from embedstore.corpora.daic_common import DEFAULT_JOIN_COUNT, Interview
from embedstore.corpora.file_search import has_matching_file
from embedstore.corpora.listing import CorpusReader, ListingRow, ReadOptions, SourceListing
from embedstore.corpora.transcripts import join_utterances
from embedstore.message_log import MessageLog, SilentMessageLog
from embedstore.tables import TextTable

SPLIT_BY_FILE_NAME = {
    "train_split_Depression_AVEC2017.csv": "train",
    "dev_split_Depression_AVEC2017.csv": "dev",
    "test_split_Depression_AVEC2017.csv": "test",
    "full_test_split.csv": "test",
}
# Added to a participant's transcript times. From Bailey's daic_woz_process.
TRANSCRIPT_OFFSET_SECONDS = {"318": 34.319917, "321": 3.8379167, "341": 6.1892, "362": 16.8582}
# (start, end) in seconds, during which someone else was in the room.
INTERRUPTION_INTERVALS = {"373": (352, 428), "444": (286, 387)}

_FILE_PATTERN = re.compile(r"/\d{3}_(P\.zip|TRANSCRIPT\.csv)$")
_TRANSCRIPT_COLUMNS = ("start_time", "stop_time", "speaker", "value")
_NON_SPEECH_PATTERN = r".*scrubbed_entry.*|(\s*[<\[]synch?(ing)?[>\].])+"


def is_supported_source(source: Path) -> bool:
    return has_matching_file(source, _FILE_PATTERN, daic_common.MAX_SEARCH_DEPTH)


def read_source(source: Path, options: ReadOptions, notes: MessageLog) -> SourceListing:
    interviewer_turns = {}

    def cut_segments(interview: Interview) -> list[ListingRow]:
        participant = interview.participant
        participant_rows, interviewer_rows = _read_transcript(interview, notes)
        offset_seconds, interruptions = (
            _look_up_errata(participant, notes) if options.errata else (0.0, [])
        )
        questions = daic_common.parse_utterances(
            interviewer_rows, "stop_time", "value", offset_seconds, SilentMessageLog()
        )
        interviewer_turns[interview.recording_name, participant] = [q.interval for q in questions]
        turns = daic_common.parse_utterances(
            participant_rows, "stop_time", "value", offset_seconds, notes
        )
        return list(join_utterances(turns, options.join or DEFAULT_JOIN_COUNT, interruptions))

    listing = daic_common.read_interviews(source, SPLIT_BY_FILE_NAME, cut_segments, options, notes)
    return replace(listing, other_speaker_turns=interviewer_turns)


def _read_transcript(interview: Interview, notes: MessageLog) -> tuple[TextTable, TextTable]:
    """Return the rows of the participant's speech, and those of the interviewer, Ellie."""
    content = interview.transcript_content
    # As delivered it is unquoted, with stray quotation marks. A spreadsheet saves it quoted.
    is_quoted = content.lstrip(codecs.BOM_UTF8).startswith(b'"')
    table = tables.read_table(
        interview.transcript_path,
        ["start_time"],
        notes,
        use_columns=_TRANSCRIPT_COLUMNS,
        content=content,
        quoted=is_quoted,
    )
    speakers = table["speaker"].str.normalize("NFKC").str.lower()
    table.raise_for_invalid_rows(
        ~speakers.isin(["ellie", "participant", ""]), "speaker", "is neither Ellie nor Participant"
    )
    speech_mask = ~table["value"].str.lower().str.fullmatch(_NON_SPEECH_PATTERN)
    participant_rows = table.select_rows((speakers == "participant") & speech_mask)
    return participant_rows, table.select_rows(speakers == "ellie")


def _look_up_errata(participant: str, notes: MessageLog) -> tuple[float, list[Interval]]:
    """Return the transcript's offset in seconds and the intervals to exclude, and log them."""
    offset_seconds = TRANSCRIPT_OFFSET_SECONDS.get(participant, 0.0)
    if offset_seconds:
        notes.info(f"Erratum: {offset_seconds} s added to the transcript times of {participant}.")
    if participant not in INTERRUPTION_INTERVALS:
        return offset_seconds, []
    start, end = INTERRUPTION_INTERVALS[participant]
    notes.info(f"Erratum: {start}-{end} s of {participant} excluded (an interruption).")
    return offset_seconds, [(to_samples(start), to_samples(end))]


READER = CorpusReader(
    is_supported_source,
    read_source,
    supported_options=("join", "errata"),
    is_published=True,
    default_join_count=DEFAULT_JOIN_COUNT,
)
