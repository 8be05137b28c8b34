"""Replace each whole recording in a listing of `predict` by the speech that the model scores."""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from embedstore import parallel, workers
from embedstore.audio import SAMPLE_RATE, spans
from embedstore.audio.decoding import open_channel
from embedstore.audio.intervals import Interval
from embedstore.audio.recordings import Recording
from embedstore.corpora.listing import (
    ROLE_COLUMN,
    ListingRow,
    ReadOptions,
    SkippedInput,
    SourceListing,
)
from embedstore.corpora.turn_segments import TurnSegments
from embedstore.diarization.roles import INTERVIEWER, PARTICIPANT
from embedstore.errors import AudioError, UsageError
from embedstore.extraction.cutting import probe_recording_lengths
from embedstore.extraction.interview_turns import (
    InterviewDiarizer,
    cut_recording_turns,
    get_scored_role,
    load_training_speaker_model,
)
from embedstore.extraction.segment_table import FingerprintsByRecording
from embedstore.message_log import MessageLog, SilentMessageLog, format_values
from embedstore.option_names import format_option
from embedstore.paths import PathLike
from embedstore.progress import track_progress
from embedstore.segmentation.recipe import SegmentationRecipe
from embedstore.segmentation.single_speaker import (
    count_removed_samples,
    cut_recording,
    describe_removed_silence,
)
from embedstore.segmentation.windows import count_dropped_tail, describe_dropped_tails

_CONCURRENT_DIARIZATIONS = 2
_CPU_SECONDS_PER_SAMPLE = 0.004 / SAMPLE_RATE  # for decoding and voice activity detection


class _CutRecording(NamedTuple):
    segments: list[str]  # formatted spans
    silence_samples: int  # that are in no segment


def diarize_recordings(
    listing: SourceListing,
    recipe: SegmentationRecipe,
    options: ReadOptions,
    interviewer: PathLike | Sequence[PathLike],
    speaker_model: PathLike | None,
    notes: MessageLog,
) -> SourceListing:
    """Replace each whole recording by one speaker's turns, or skip it with a reason."""
    rows = listing.segments
    indices = _find_whole_recordings(rows)
    if not indices:
        return listing
    from embedstore.extraction.interview_diarization import load_enrollments  # imports torch

    speaker = get_scored_role(recipe) if options.speaker is None else options.speaker
    if not isinstance(speaker, str) or speaker not in (PARTICIPANT, INTERVIEWER):
        raise UsageError(
            f"With diarization, {format_option('speaker')} must be {PARTICIPANT} or {INTERVIEWER}."
        )
    options = replace(options, join=recipe.join)
    enrollments = load_enrollments(interviewer)
    model = load_training_speaker_model(recipe.diarization, speaker_model)
    diarizer = InterviewDiarizer(model, enrollments)
    records = rows.iloc[indices].to_dict("records")

    def diarize_row(row: ListingRow) -> tuple[TurnSegments, MessageLog] | AudioError:
        recording = Recording(row["path"], row["member"])
        row_notes = SilentMessageLog()
        try:
            with (
                recording.open() as file,
                open_channel(file, spans.MIX_CHANNEL, options.track) as waveform,
            ):
                turns = diarizer.find_turns(waveform, str(recording), row_notes)
        except AudioError as error:
            return AudioError(str(error))  # without the traceback, which references the audio
        cells = {name: row[name] for name in ("name", "path", "speaker")}
        return cut_recording_turns(cells, turns, speaker, options, row_notes), row_notes

    replacements: dict[int, list[dict[str, str]]] = {}
    skipped = list(listing.skipped)
    other_speaker_turns: dict[tuple[str, str], list[Interval]] = {}
    with (
        track_progress("Diarizing", len(records), "recordings") as advance,
        parallel.limit_blas_threads(1),
    ):
        results = parallel.map_with_prefetch(diarize_row, records, _CONCURRENT_DIARIZATIONS)
        for index, row, result in zip(indices, records, results, strict=True):
            advance(1)
            if isinstance(result, AudioError):
                replacements[index] = []
                skipped.append(
                    SkippedInput(str(Recording(row["path"], row["member"])), str(result))
                )
                continue
            segments, row_notes = result
            replacements[index] = [
                {name: cells[name] for name in ("spans", ROLE_COLUMN)} for cells in segments.rows
            ]
            other_speaker_turns |= segments.other_speaker_turns
            for note in row_notes:
                notes.info(note)
    return replace(
        listing,
        segments=_replace_rows(rows, replacements),
        skipped=skipped,
        other_speaker_turns={**other_speaker_turns, **listing.other_speaker_turns},
    )


def cut_single_speaker_recordings(
    listing: SourceListing, recipe: SegmentationRecipe, track: int | None, notes: MessageLog
) -> SourceListing:
    """Apply `cut_recording` to each whole recording. An unreadable one is reported later."""
    rows = listing.segments
    indices = _find_whole_recordings(rows)
    if not (indices and recipe.cuts_recordings):
        return listing
    whole_rows = rows.iloc[indices]
    locations = list(whole_rows[["path", "member", "channel"]].itertuples(index=False, name=None))
    sample_count = sum(
        fingerprint.sample_count
        for fingerprint in probe_recording_lengths(whole_rows, track).values()
        if not isinstance(fingerprint, AudioError)
    )
    worker_count = workers.count_workers(sample_count * _CPU_SECONDS_PER_SAMPLE)
    replacements = {}
    silence_by_name: dict[str, int] = {}
    with (
        track_progress("Finding speech", len(locations), "recordings") as advance,
        closing(
            workers.map_items(partial(_cut_file, recipe, track), locations, worker_count)
        ) as results,
    ):
        for index, (path, member, _), cut in zip(indices, locations, results, strict=True):
            advance(1)
            replacements[index] = [{"spans": spans_text} for spans_text in cut.segments]
            if cut.silence_samples:
                silence_by_name[str(Recording(path, member))] = cut.silence_samples
    if silence_by_name:
        names = format_values(Path(name).name for name in silence_by_name)
        notes.info(describe_removed_silence(sum(silence_by_name.values()), names))
    return replace(listing, segments=_replace_rows(rows, replacements))


def report_dropped_tails(
    rows: pd.DataFrame, fingerprints: FingerprintsByRecording, notes: MessageLog
) -> None:
    """Say how much audio of the listing `rows` lies after their last windows."""
    dropped_by_recording: Counter[Recording] = Counter()
    columns = ["path", "member", "spans", "window", "hop"]
    for path, member, spans_text, window, hop in rows.loc[rows["window"] > 0, columns].to_numpy():
        recording = Recording(path, member)
        fingerprint = fingerprints[recording]
        if not isinstance(fingerprint, AudioError):
            row_spans = spans.parse_spans(spans_text)
            dropped_by_recording[recording] += count_dropped_tail(
                row_spans, fingerprint.sample_count, window, hop
            )
    if dropped_by_recording := +dropped_by_recording:
        names = format_values(Path(str(recording)).name for recording in dropped_by_recording)
        notes.info(describe_dropped_tails(dropped_by_recording.total(), names))


def _find_whole_recordings(rows: pd.DataFrame) -> list[int]:
    return np.flatnonzero(rows["spans"] == spans.WHOLE_RECORDING_SPANS).tolist()


def _cut_file(
    recipe: SegmentationRecipe, track: int | None, location: tuple[str, str, int]
) -> _CutRecording:
    path, member, channel = location
    try:
        with Recording(path, member).open() as file, open_channel(file, channel, track) as waveform:
            segments = cut_recording(waveform, recipe)
            silence_samples = count_removed_samples(segments, waveform.sample_count)
    except AudioError:
        return _CutRecording([spans.WHOLE_RECORDING_SPANS], 0)
    return _CutRecording(list(map(spans.format_spans, segments)), silence_samples)


def _replace_rows(
    rows: pd.DataFrame, replacements: dict[int, list[dict[str, str]]]
) -> pd.DataFrame:
    """Replace each row in `replacements` by one copy for each of its dicts of text cells."""
    cells_by_row = [replacements.get(index, [{}]) for index in range(len(rows))]
    parent_indices = np.repeat(np.arange(len(rows)), list(map(len, cells_by_row)))
    new_rows = rows.iloc[parent_indices].reset_index(drop=True)
    cells = pd.DataFrame(list(chain.from_iterable(cells_by_row)), dtype="str")
    return new_rows.assign(**{name: cells[name].fillna(new_rows.get(name, "")) for name in cells})
