"""E-DAIC: transcript rows, joined five at a time. Ids 300-492 are DAIC-WOZ's participants."""

import re
from pathlib import Path

from embedstore import tables
from embedstore.corpora import daic_common
from embedstore.corpora.daic_common import DEFAULT_JOIN_COUNT, Interview
from embedstore.corpora.file_search import has_matching_file
from embedstore.corpora.listing import CorpusReader, ListingRow, ReadOptions, SourceListing
from embedstore.corpora.transcripts import join_utterances
from embedstore.message_log import MessageLog, format_values

SPLIT_BY_FILE_NAME = {"train_split.csv": "train", "dev_split.csv": "dev", "test_split.csv": "test"}

_FILE_PATTERN = re.compile(r"/\d{3}_(P\.tar(\.gz)?|P\.tgz|Transcript\.csv)$")


def is_supported_source(source: Path) -> bool:
    return has_matching_file(source, _FILE_PATTERN, daic_common.MAX_SEARCH_DEPTH)


def read_source(source: Path, options: ReadOptions, notes: MessageLog) -> SourceListing:
    corrected_participants = []

    def cut_segments(interview: Interview) -> list[ListingRow]:
        table = tables.read_table(
            interview.transcript_path,
            ["start_time"],
            notes,
            use_columns=("start_time", "end_time", "text"),
            content=interview.transcript_content,
        )
        turns = daic_common.parse_utterances(table, "end_time", "text", 0.0, notes)
        # Some transcripts end with a row that spans the whole interview.
        if options.errata and len(turns) > 1 and turns[-1].interval[0] <= turns[-2].interval[0]:
            turns.pop()
            corrected_participants.append(interview.participant)
        return list(join_utterances(turns, options.join or DEFAULT_JOIN_COUNT))

    listing = daic_common.read_interviews(source, SPLIT_BY_FILE_NAME, cut_segments, options, notes)
    if corrected_participants:
        notes.info(
            "Erratum: a last row that spans the interview was excluded for "
            f"{format_values(corrected_participants)}."
        )
    notes.info("E-DAIC's transcripts name no speaker, so some of the interviewer may be included.")
    return listing


READER = CorpusReader(
    is_supported_source,
    read_source,
    supported_options=("join", "errata"),
    is_published=True,
    default_join_count=DEFAULT_JOIN_COUNT,
)
