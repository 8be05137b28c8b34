"""`predict`, which applies a saved model to new audio."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from embedstore import defaults
from embedstore.audio.spans import MIX_CHANNEL
from embedstore.corpora.listing import ReadOptions, has_turns
from embedstore.embedding.model import EmbeddingModel
from embedstore.encoders.sentence_encoder import TextCheckpoint
from embedstore.errors import ModelError, UsageError
from embedstore.extraction.cutting import CutSettings, cut_segments, fingerprint_recordings
from embedstore.extraction.spec_model import find_spec_model
from embedstore.extraction.text_features import find_spec_text_checkpoint
from embedstore.heads.report.model_card import MISSING_EVALUATION_NOTE
from embedstore.heads.runs.model_evaluation import load_evaluated_model
from embedstore.heads.runs.ood import find_ood_kinds, format_ood_warning
from embedstore.heads.runs.prediction_results import (
    PredictResult,
    RecordingPrediction,
    SegmentPrediction,
    SpeakerPrediction,
)
from embedstore.heads.runs.prediction_sources import SourceOptions, list_prediction_sources
from embedstore.heads.runs.saved_model import SavedModel, find_enclosing_store
from embedstore.heads.runs.segment_scoring import ScoredSegments, score_segments
from embedstore.heads.runs.speaker_speech import (
    cut_single_speaker_recordings,
    diarize_recordings,
    report_dropped_tails,
)
from embedstore.message_log import RESEARCH_DISCLAIMER, MessageLog, format_count, format_values
from embedstore.option_names import format_option
from embedstore.paths import PathLike, resolve_local_path
from embedstore.store.feature_sets import FeatureSetSpec
from embedstore.tables import TableSource


def predict(
    run: PathLike,
    sources: TableSource | Sequence[TableSource],
    *,
    corpus: str | None = None,
    pattern: str | None = None,
    speaker: TableSource | int | None = None,
    interviewer: PathLike | Sequence[PathLike] = (),
    speaker_model: PathLike | None = None,
    turns: PathLike | None = None,
    times: str | None = None,
    keep_overlap: bool = False,
    channel: str | int | None = None,
    track: int | None = None,
    task: str | None = None,
    single_speaker: bool = False,
    prevalence: float | None = None,
    encoder: PathLike | Sequence[PathLike] | None = None,
    device: str = defaults.DEVICE,
) -> PredictResult:
    """Apply a run's model to new audio, which is segmented and encoded like its training audio.

    No vector is written to disk.

    Parameters
    ----------
    run : path
        A run of `train` or `finetune`, or a directory that `export_model` wrote.
    sources : path, DataFrame, or a list of them
        The audio: files, directories, manifests, or any other source that `extract` accepts. A
        model that reads text needs a source with transcripts, and skips segments without words.
    corpus : str, optional
        How to read the sources, as in `extract`. By default, it is detected from their layout.
    pattern : str, optional
        Read speaker ids from the paths, such as `"{speaker}/*.wav"`.
    speaker : str, int, path or DataFrame, optional
        Whose turns to score: comma-separated names, or a table with the columns `path` and `role`.
    interviewer : path or list of paths
        Audio of an interviewer alone, as in `segment`. Recordings without turns are then diarized
        like the training interviews, and only the participant is scored.
    speaker_model : str or path, optional
        The current location of the speaker model that diarized the training interviews, if it has
        moved. For a model that records none, any speaker model of `segment`.
    turns : path, optional
        The directory of the files that say who speaks when.
    times : str, optional
        The unit of a table's times: `"seconds"`, `"ms"`, `"minutes"` or `"samples"`. Or `"labels"`,
        if they are not positions in the audio.
    keep_overlap : bool
        Keep speech during which someone else speaks too.
    channel : str or int, optional
        The channel to score: `"left"`, `"right"`, an index from 0, or `"mix"`. By default, as in
        training.
    track : int, optional
        The audio track to use, from 1, in files that have several. By default, as in training.
    task : str, optional
        For a model trained on a corpus whose tasks have different windows, the task that the audio
        resembles.
    single_speaker : bool
        Declare that no interviewer speaks, so that no turns are needed.
    prevalence : float, optional
        For two classes, the fraction of positive cases that the probabilities should assume. It
        changes no predicted class. By default, as in training.
    encoder : path or list of paths, optional
        The current locations of the run's encoders, if they have moved.
    device : str
        `"cpu"`, `"cuda"`, `"cuda:N"`, or `"auto"` for a GPU if there is one.

    Returns
    -------
    PredictResult
        A prediction for each recording, speaker and segment; the model's score, with any warning
        about it; and the audio that was skipped.

    Raises
    ------
    UsageError
        If an option is invalid, or the model requires one that was not passed.
    SourceError
        If a source cannot be read, or could contain an interviewer that training excluded.
    ModelError
        If an encoder or the speaker model cannot be found, or is not the one of training.
    StoreError
        If `run` contains no readable model.
    """
    run_directory = resolve_local_path(run)
    model = load_evaluated_model(run_directory).with_prevalence(prevalence)
    recipe = model.recipe
    notes = MessageLog()
    if track is None:
        track = recipe.track
    read_options = ReadOptions(
        pattern=pattern,
        speaker=speaker,
        keep_overlap=keep_overlap,
        channel=channel,
        track=track,
        turns=turns,
        times=times,
    )
    if isinstance(sources, str | os.PathLike | pd.DataFrame):
        sources = [sources]
    if not sources:
        raise UsageError("`sources` is empty. Pass at least one recording, directory or manifest.")
    diarizes = recipe.needs_diarization(bool(interviewer), turns is not None, single_speaker)
    source_options = SourceOptions(
        corpus, read_options, task, single_speaker, bool(model.text_members), diarizes
    )
    listing = list_prediction_sources(sources, source_options, recipe, notes)
    encoders, text_checkpoints = _find_encoders(run_directory, model, encoder)
    # An encoder measures the timing of a whole recording itself, also of a trimmed one.
    has_partial_segments = diarizes or has_turns(listing) or not recipe.uses_whole_recordings
    if diarizes:
        listing = diarize_recordings(
            listing, recipe, read_options, interviewer, speaker_model, notes
        )
    elif single_speaker or not recipe.needs_turns:
        listing = cut_single_speaker_recordings(listing, recipe, track, notes)
    cut_settings = CutSettings(
        track=track,
        keep_only_speech=recipe.speech,
        joins_turns=recipe.joins_turns,
        measures_timing=has_partial_segments
        and any(encoder.architecture.HAS_TIMING_COLUMNS for encoder in encoders),
        reads_text=bool(text_checkpoints),
        other_speaker_turns=listing.other_speaker_turns,
    )
    fingerprints = fingerprint_recordings(listing.segments, track, notes)
    cut = cut_segments(listing.segments, fingerprints, cut_settings, notes)
    report_dropped_tails(cut.unwindowed_rows, fingerprints, notes)
    scored = score_segments(model, encoders, text_checkpoints, cut.segments, device)

    recordings = _aggregate_recordings(model, scored)
    _warn_out_of_distribution(recordings, notes)
    if model.per_speaker:
        recordings = _keep_comparable_recordings(recordings, notes)
    if model.evaluation is None:
        notes.warn(MISSING_EVALUATION_NOTE)
    elif warning := model.evaluation["warning"]:
        notes.append(warning)  # not logged, since the command prints it beside the predictions
    skipped = [*listing.skipped, *cut.no_speech, *scored.skipped, *cut.unreadable]
    return {
        "run": str(run_directory),
        **model.describe_outputs(),
        "predictions": recordings,
        "speakers": [] if model.per_speaker else _aggregate_speakers(model, scored),
        "segments": _aggregate_segments(model, scored),
        "skipped": [{"path": entry.path, "reason": entry.reason} for entry in skipped],
        "notes": [*notes, RESEARCH_DISCLAIMER],
    }


def _find_encoders(
    run_directory: Path, model: SavedModel, locations: PathLike | Sequence[PathLike] | None
) -> tuple[list[EmbeddingModel], list[TextCheckpoint]]:
    """Return the audio and the text members' encoders: from `locations`, or else as recorded."""
    store = find_enclosing_store(run_directory)  # which caches the hashes of the weights
    if isinstance(locations, str | os.PathLike):
        locations = [locations]

    def find_encoder(spec: FeatureSetSpec, location: str | None) -> Any:
        if spec.is_text:
            return find_spec_text_checkpoint(spec, location)
        location = location or model.get_encoder_directory(run_directory)
        return find_spec_model(spec, location, store=store)

    encoders = {}
    for location in locations or ():
        errors = []
        for index, member in enumerate(model.members):
            try:
                encoders[index] = find_encoder(member.spec, str(location))
            except ModelError as error:
                errors.append(error)
        if len(errors) == len(model.members):
            raise errors[0]
    all_encoders = [
        encoders.get(index) or find_encoder(member.spec, None)
        for index, member in enumerate(model.members)
    ]
    audio_count = len(model.audio_members)
    return all_encoders[:audio_count], all_encoders[audio_count:]


def _group_rows(table: pd.DataFrame, columns: list[str]) -> list[tuple[Any, np.ndarray]]:
    """Group `table` by `columns`. Returns each group's first row and indices, in table order."""
    rows = list(table.itertuples(index=False))
    groups = table.groupby(columns, sort=False).indices.values()
    return [(rows[indices[0]], indices) for indices in sorted(groups, key=lambda group: group[0])]


def _aggregate_segments(model: SavedModel, scored: ScoredSegments) -> list[SegmentPrediction]:
    return [
        {
            "path": row.path,
            "speaker": row.speaker or None,
            "channel": None if row.channel == MIX_CHANNEL else row.channel,
            "start": row.start,
            "end": row.end,
            **model.decode_prediction(scored.values[indices].mean(0)),
            "segments": len(indices),
        }
        for row, indices in _group_rows(
            scored.table, ["path", "speaker", "channel", "start", "end"]
        )
    ]


def _aggregate_recordings(model: SavedModel, scored: ScoredSegments) -> list[RecordingPrediction]:
    return [
        {
            "path": row.path,
            "speaker": row.speaker or None,
            "channel": None if row.channel == MIX_CHANNEL else row.channel,
            **model.decode_prediction(scored.values[indices].mean(0)),
            "segments": len(indices),
            "unfamiliar": find_ood_kinds(scored.ood_scores.iloc[indices]),
        }
        for row, indices in _group_rows(scored.table, ["path", "speaker", "channel"])
    ]


def _aggregate_speakers(model: SavedModel, scored: ScoredSegments) -> list[SpeakerPrediction]:
    return [
        {
            "speaker": row.speaker,
            **model.decode_prediction(scored.values[indices].mean(0)),
            "segments": len(indices),
            "unfamiliar": find_ood_kinds(scored.ood_scores.iloc[indices]),
        }
        for row, indices in _group_rows(scored.table, ["speaker"])
        if row.speaker
    ]


def _warn_out_of_distribution(recordings: list[RecordingPrediction], notes: MessageLog) -> None:
    filenames_by_kinds = defaultdict(list)
    for recording in recordings:
        if recording["unfamiliar"]:
            filenames_by_kinds[tuple(recording["unfamiliar"])].append(Path(recording["path"]).name)
    for kinds, filenames in filenames_by_kinds.items():
        notes.warn(f"The audio of {format_values(filenames)} is {format_ood_warning(kinds)}.")


def _keep_comparable_recordings(
    recordings: list[RecordingPrediction], notes: MessageLog
) -> list[RecordingPrediction]:
    """Drop the recordings that are their speaker's only one, for a `per_speaker` model.

    Standardising gives every speaker the same mean, so a prediction over all of a speaker's audio
    carries no information.
    """
    notes.warn(
        f"This model was trained with {format_option('per_speaker', True)}. Each prediction is "
        "relative to the rest of that speaker's audio, so there is none for a speaker as a whole."
    )
    recording_counts = Counter(recording["speaker"] for recording in recordings)
    excluded_speakers = [speaker for speaker, count in recording_counts.items() if count == 1]
    if excluded_speakers:
        notes.warn(
            f"Only the segments of {format_count(len(excluded_speakers), 'speaker')} with one "
            f"recording have predictions: {format_values(excluded_speakers)}."
        )
    return [recording for recording in recordings if recording_counts[recording["speaker"]] > 1]
