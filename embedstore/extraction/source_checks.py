"""Reject an extraction that would merge different speakers or discard stored labels."""

from pathlib import Path

import pandas as pd

from embedstore.audio.spans import MIX_CHANNEL
from embedstore.corpora import list_source
from embedstore.corpora.listing import ReadOptions, SourceListing, get_label_column
from embedstore.errors import EmbedstoreError, SourceError
from embedstore.message_log import MessageLog, SilentMessageLog, format_count, format_values
from embedstore.option_names import format_option
from embedstore.store.catalog import SourceRecord, SourceRecords
from embedstore.text import is_in


def validate_speaker_ids(
    source_id: str,
    population: str | None,
    records: SourceRecords,
    stored_rows: pd.DataFrame,
    rows: pd.DataFrame,
    notes: MessageLog,
) -> None:
    """Raise SourceError for speaker ids that another source uses, unless they are the same people.

    Neither default is safe: merging two people mixes their labels, and treating one person as two
    leaks that person across a split.
    """
    exempt_ids = [source_id]
    if population:
        exempt_ids += [key for key, record in records.items() if record["population"] == population]
    is_other_source = ~stored_rows["source"].isin(exempt_ids)
    other_rows = stored_rows[is_other_source & (stored_rows["speaker"] != "")]
    shared_rows = other_rows[is_in(other_rows["speaker"], rows["speaker"])]
    # An id is confirmed by a recording in common, or by an earlier pass over this source.
    same_audio_rows = shared_rows.merge(rows[["speaker", "digest"]].drop_duplicates())
    previous_speakers = stored_rows["speaker"][stored_rows["source"] == source_id]
    confirmed_speakers = pd.concat([same_audio_rows["speaker"], previous_speakers])
    ambiguous_rows = shared_rows[~is_in(shared_rows["speaker"], confirmed_speakers)]
    for other_id, speakers in ambiguous_rows.groupby("source")["speaker"].unique().items():
        record = records[other_id]
        if not _shares_recordings(record, other_rows[other_rows["source"] == other_id], rows):
            raise SourceError(
                f"The source {record['name']!r} already has "
                f"{format_count(len(speakers), 'speaker id')} of this one: "
                f"{format_values(speakers)}. If they are the same people, pass "
                f"{format_option('same_speakers', True)}. If not, pass "
                f"{format_option('speaker_prefix', 'TEXT')}."
            )
        notes.info(
            f"This source and {record['name']!r} list some of the same recordings under the same "
            "ids, so all their ids are taken to mean the same people."
        )


def validate_channel_selection(stored_rows: pd.DataFrame, rows: pd.DataFrame) -> None:
    """Raise SourceError if the mix of both speakers would replace one channel and its labels."""
    is_stored_mix = stored_rows["channel"] == MIX_CHANNEL
    is_mix = rows["channel"] == MIX_CHANNEL
    channel_rows = stored_rows[~is_stored_mix]
    # The mix is intended if it is already stored, or if the source lists a channel beside it.
    intended_names = pd.concat([stored_rows["name"][is_stored_mix], rows["name"][~is_mix]])
    becomes_mix = is_in(channel_rows["name"], rows["name"][is_mix])
    replaced_rows = channel_rows[becomes_mix & ~is_in(channel_rows["name"], intended_names)]
    if len(replaced_rows):
        example = replaced_rows.iloc[0]
        raise SourceError(
            f"The store has channel {example['channel']} of {example['name']}, and no channel is "
            f"selected for it now. Repeat the {format_option('channel')} or "
            f"{format_option('labels')} that selected it. To use the mix of all channels instead, "
            f"pass {format_option('channel', 'mix')}."
        )


def validate_source_interpretation(
    record: SourceRecord, stored_rows: pd.DataFrame, corpus: str, listing: SourceListing
) -> None:
    """Raise SourceError if detection alone would cut a stored source differently than before."""
    if record["corpus"] in ("folder", "bids", "huggingface") and corpus == "turns":
        raise SourceError(
            f"The store has the whole files of {record['location']}, which also has turn files. "
            f"To replace them by the turns, pass {format_option('corpus', 'turns')}. To keep "
            f"them, pass {format_option('corpus', record['corpus'])}."
        )
    start_column = listing.ambiguous_start_column
    if not start_column:
        return
    label_column = get_label_column(start_column)
    if label_column in stored_rows and (stored_rows[label_column] != "").any():
        raise SourceError(
            f"The store has {start_column} as a label, but it may be each segment's start time. "
            f"If it is, pass {format_option('times', 'seconds')}. If it is a label, pass "
            f"{format_option('times', 'labels')}."
        )


def validate_repeated_options(
    record: SourceRecord,
    stored_rows: pd.DataFrame,
    rows: pd.DataFrame,
    corpus: str,
    options: ReadOptions,
) -> None:
    """Raise SourceError if omitting `turns` or `pattern` would replace segments and labels."""
    is_stored_recording = is_in(rows["name"], stored_rows["name"])
    recut_rows = rows[is_stored_recording & ~is_in(rows["entry"], stored_rows["entry"])]
    if recut_rows.empty:
        return
    stored_options = record["options"]
    had_turns = stored_options.get("turns") or record["corpus"] == "turns"
    if had_turns and not (options.turns or corpus == "turns"):
        raise SourceError(
            f"The store has turns of {record['location']}, and none are read now, so whole "
            f"recordings would replace them. Repeat the {format_option('turns')}, "
            f"{format_option('speaker')} and {format_option('pattern')} that you passed before. "
            f"To replace them anyway, pass {format_option('corpus', corpus)}."
        )
    stored_pattern = stored_options.get("pattern")
    if stored_pattern and not options.pattern and (recut_rows["speaker"] == "").all():
        raise SourceError(
            "This cuts the stored recordings differently and names no speakers, so their labels "
            f"would be lost. Repeat {format_option('pattern', stored_pattern)}."
        )


def _shares_recordings(record: SourceRecord, stored_rows: pd.DataFrame, rows: pd.DataFrame) -> bool:
    """Return whether the source `record` has a recording of `rows` under the same speaker."""
    if len(stored_rows.merge(rows[["speaker", "digest"]])):
        return True
    if record["finished"]:
        return False
    # Its writer may not have reached the shared recordings yet, so its listing is read instead.
    try:
        options = ReadOptions(**record["options"])
        _, listing = list_source(
            Path(record["location"]), record["corpus"], options, SilentMessageLog()
        )
    except EmbedstoreError:
        return False
    other_rows = listing.segments.assign(
        speaker=record["speaker_prefix"] + listing.segments["speaker"]
    )
    other_rows = other_rows[other_rows["speaker"] != ""]
    return not other_rows.merge(rows[["speaker", "path", "member"]]).empty
