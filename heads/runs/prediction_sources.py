"""List the sources of `predict`, with the windows and channel of the model's training audio."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from embedstore import corpora
from embedstore.audio import spans
from embedstore.audio.intervals import Interval
from embedstore.audio.recordings import Recording, list_unique_recordings, probe_rate_and_channels
from embedstore.columns import LABEL_PREFIX
from embedstore.corpora import transcript_columns
from embedstore.corpora.annotated_recordings import SPEAKER_FROM_TURNS_PATTERN
from embedstore.corpora.listing import ROLE_COLUMN, ReadOptions, SourceListing
from embedstore.errors import UsageError
from embedstore.extraction import span_bounds
from embedstore.heads.runs.run_directory import FOLDS_FILENAME, SETTINGS_FILENAME
from embedstore.message_log import MessageLog, SilentMessageLog, format_values
from embedstore.segmentation.recipe import SegmentationRecipe
from embedstore.tables import ResolvedSource, TableSource, get_source_location, resolve_source

_TASK_COLUMN = f"{LABEL_PREFIX}task"


@dataclass(frozen=True)
class SourceOptions:
    """The parameters of `predict` that determine how its sources are listed."""

    corpus: str | None
    read_options: ReadOptions
    task: str | None
    single_speaker: bool
    reads_text: bool = False  # whether the model needs transcripts
    diarizes: bool = False  # whether recordings without turns will be diarized


def list_prediction_sources(
    sources: Sequence[TableSource],
    options: SourceOptions,
    recipe: SegmentationRecipe,
    notes: MessageLog,
) -> SourceListing:
    """Return one listing of all `sources`, whose only label is the speaker's role."""
    listings = [_list_source(resolve_source(source), options, recipe, notes) for source in sources]
    rows = pd.concat([listing.segments for listing in listings], ignore_index=True).fillna("")
    roles_are_speaker_ids = options.read_options.pattern == SPEAKER_FROM_TURNS_PATTERN
    if len(listings) > 1 and ROLE_COLUMN in rows and not roles_are_speaker_ids:
        # As within one source, a role such as `participant` in two recordings is two people.
        is_shared_role = rows.groupby(ROLE_COLUMN)["path"].transform("nunique") > 1
        rows.loc[is_shared_role & (rows["speaker"] == rows[ROLE_COLUMN]), "speaker"] = ""
    other_speaker_turns: dict[tuple[str, str], list[Interval]] = {}
    for listing in reversed(listings):  # where recordings share a name, the first source wins
        other_speaker_turns.update(listing.other_speaker_turns)
    return SourceListing(
        rows,
        skipped=[entry for listing in listings for entry in listing.skipped],
        other_speaker_turns=other_speaker_turns,
    )


def _list_source(
    source: ResolvedSource, options: SourceOptions, recipe: SegmentationRecipe, notes: MessageLog
) -> SourceListing:
    location = get_source_location(source)
    if (location / SETTINGS_FILENAME).exists() and (location / FOLDS_FILENAME).exists():
        raise UsageError(
            f"{location.name} is a run, not audio. Pass only one run, and pass it first."
        )
    corpus = options.corpus or corpora.detect_corpus(source, options.read_options)
    join = recipe.join if corpora.supports_option(corpus, "join") else None
    read_options = replace(options.read_options, join=join)
    if options.diarizes and not corpora.supports_option(corpus, "speaker"):
        # These then apply to the turns that diarization finds.
        read_options = replace(read_options, speaker=None, keep_overlap=False)
    listing = corpora.list_source(source, options.corpus, read_options, notes).listing
    rows = listing.segments
    if listing.assumes_seconds:
        span_bounds.validate_time_unit(rows, read_options.track, str(location))
    has_turns = corpora.has_turns(listing)
    if has_turns and options.diarizes:
        notes.info(f"{location} gives the times of its speech, so those are used.")
    elif not (has_turns or options.diarizes):
        recipe.validate_without_turns(str(location), options.single_speaker)
    has_tasks = bool(corpora.get_task_windows(corpus))
    window, hop = recipe.resolve_window(str(location), has_tasks, options.task)
    if window or recipe.is_whole:
        rows = rows.assign(
            window=spans.to_samples(window or 0), hop=spans.to_samples(hop or window or 0)
        )
    if recipe.tasks and _TASK_COLUMN in rows:
        is_trained_task = rows[_TASK_COLUMN].isin(["", *recipe.tasks])
        if other_tasks := rows[_TASK_COLUMN][~is_trained_task].unique().tolist():
            notes.info(f"Left out tasks that training did not use: {format_values(other_tasks)}.")
        rows = rows[is_trained_task]
    if read_options.channel is None and recipe.channels != [spans.MIX_CHANNEL]:
        is_one_speaker = has_turns or options.diarizes or options.single_speaker
        channels = _resolve_channels(rows, recipe, read_options.track, is_one_speaker)
        rows = rows.assign(channel=channels)
    if options.reads_text and len(rows):
        rows, _ = transcript_columns.move_transcripts(rows, rows[[]], SilentMessageLog())
        problem = f"This model reads what is said, but {location} has no transcript"
        transcript_columns.validate_has_words(rows, problem)
    labels = [name for name in rows if name.startswith(LABEL_PREFIX) and name != ROLE_COLUMN]
    return replace(listing, segments=rows.drop(columns=labels))


def _resolve_channels(
    rows: pd.DataFrame, recipe: SegmentationRecipe, track: int | None, is_one_speaker: bool
) -> np.ndarray:
    """Return each row's channel: the one that its source specifies, or else the recipe's."""
    default_channels = {}
    for recording in list_unique_recordings(rows[rows["channel"] == spans.MIX_CHANNEL]):
        _, channel_count = probe_rate_and_channels(recording, track)
        if channel_count:  # an unreadable recording has 0, and is reported later
            default_channels[recording] = recipe.resolve_channel(
                str(recording), channel_count, is_one_speaker
            )
    channels = []
    for path, member, channel in rows[["path", "member", "channel"]].itertuples(index=False):
        if channel == spans.MIX_CHANNEL:
            channel = default_channels.get(Recording(path, member), channel)
        channels.append(channel)
    return np.array(channels, np.int64)
