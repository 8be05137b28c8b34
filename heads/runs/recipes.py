"""Infer how a dataset's audio was segmented, from the records of its sources."""

import math
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import replace

import numpy as np
import pandas as pd

from embedstore import corpora
from embedstore.audio import SAMPLE_RATE, spans
from embedstore.audio.waveform import Waveform
from embedstore.diarization.roles import INTERVIEWER
from embedstore.errors import AudioError, SourceError
from embedstore.heads.evaluation.dataset import LabeledDataset
from embedstore.segmentation.recipe import SegmentationRecipe
from embedstore.segmentation.silence import measure_silence
from embedstore.segmentation.speech_regions import SpeechFractionEstimator
from embedstore.store.catalog import SourceRecord
from embedstore.store.filters import compute_filter_mask, list_filter_values
from embedstore.store.reader import Store
from embedstore.store.segment_audio import iter_segment_audio, select_available_keys
from embedstore.store.segments import has_only_whole_segments, list_channels

_MIN_SPEECH_FRACTION = 0.2  # above it, the training audio counts as speech
_SPEECH_SAMPLE_SEGMENTS = 4
_SILENCE_SAMPLE_SEGMENTS = 32
_SILENCE_SAMPLE_SECONDS = 300  # of recordings to decode, but at least two are
_MAX_DURATION_LITERALS = 20  # each costs three evaluations of the filter


def infer_recipe(store: Store, dataset: LabeledDataset, where: str | None) -> SegmentationRecipe:
    """Return the recipe of the source with the most segments in `dataset`, which `where` chose."""
    segments = dataset.segments
    sources_by_name = {record["name"]: record for record in store.sources.values()}
    source = sources_by_name[segments["source"].mode()[0]]
    source_segments = segments[segments["source"] == source["name"]]
    corpus = source["corpus"]
    options = source["options"]
    is_whole = has_only_whole_segments(source_segments, options)
    task_windows = {
        task: window_and_hop
        for task, window_and_hop in sorted(corpora.get_task_windows(corpus).items())
        if (source_segments["task"] == task).any()
    }
    shortest, longest = _find_duration_limits(store, dataset, where)
    keeps_only_speech = bool(options.get("speech"))
    is_speech = (
        keeps_only_speech
        or _estimate_speech_fraction(store, source, source_segments) > _MIN_SPEECH_FRACTION
    )
    roles = source_segments.get("role")
    recipe = SegmentationRecipe(
        corpus=corpus,
        window=None if is_whole else options.get("window"),
        hop=None if is_whole else options.get("hop"),
        join=options.get("join", corpora.get_default_join_count(corpus)),
        needs_turns=any(sources_by_name[name]["turns"] for name in segments["source"].unique()),
        seconds=float(source_segments["duration"].median()),
        tasks=task_windows,
        channels=list_channels(segments),
        track=options.get("track"),
        is_whole=is_whole,
        shortest=shortest,
        longest=longest,
        speech=keeps_only_speech,
        is_speech=is_speech,
        max_seconds=math.ceil(source_segments["duration"].max()),
        diarization=source.get("diarization"),
        scores_interviewer=roles is not None and set(roles) == {INTERVIEWER},
    )
    if not is_speech or (keeps_only_speech and not recipe.cuts_turns):
        return recipe
    with closing(_iter_sample_audio(store, source_segments, source["turns"])) as waveforms:
        silence = measure_silence(waveforms)
    return replace(recipe, silence=silence or recipe.estimate_silence(source.get("speech_share")))


def _iter_sample_audio(
    store: Store, segments: pd.DataFrame, has_turns: bool
) -> Generator[Waveform, None, None]:
    """Yield an evenly spaced sample of the readable `segments`, or without turns of recordings."""
    recording_seconds = segments.groupby("path", sort=False)["end"].max()
    recording_count = max(int(_SILENCE_SAMPLE_SECONDS / recording_seconds.mean()), 2)
    paths = recording_seconds.index[:: math.ceil(len(recording_seconds) / recording_count)]
    segments = segments[segments["path"].isin(paths)]
    if not has_turns:
        segments = segments.drop_duplicates("path")
    sampled_keys = segments["key"].iloc[:: math.ceil(len(segments) / _SILENCE_SAMPLE_SEGMENTS)]
    keys = select_available_keys(store, sampled_keys)
    with closing(iter_segment_audio(store, keys, np.arange(len(keys)))) as decoded_segments:
        for location, waveform in decoded_segments:
            if isinstance(waveform, AudioError):
                continue
            if not has_turns:
                yield waveform
                continue
            with suppress(AudioError):
                intervals = waveform.clamp_spans(spans.parse_spans(location.spans))
                yield Waveform.from_samples(waveform.read(intervals))


def _estimate_speech_fraction(store: Store, source: SourceRecord, segments: pd.DataFrame) -> float:
    """Return the fraction that `extract` recorded, or else that of a few readable `segments`."""
    recorded_fraction = source.get("speech_share")
    if recorded_fraction is not None:
        return recorded_fraction
    estimator = SpeechFractionEstimator()
    for segment_id in segments["id"].iloc[:: 1 + len(segments) // _SPEECH_SAMPLE_SEGMENTS]:
        with suppress(SourceError):
            estimator.add_waveforms([store.audio(segment_id)], 0)
    estimator.analyze_excerpts()
    return estimator.speech_fraction or 0


def _find_duration_limits(
    store: Store, dataset: LabeledDataset, where: str | None
) -> tuple[float | None, float | None]:
    """Return the minimum and maximum seconds with which a row of `dataset` would pass `where`.

    None means no limit.
    """
    literals = [float(value) for column, value in list_filter_values(where) if column == "duration"]
    if not literals:
        return None, None
    # The filter's result changes only at a literal, so each is probed with its two neighbours.
    candidates = {0, np.inf}
    for literal in literals[:_MAX_DURATION_LITERALS]:
        candidates.update(literal + offset / SAMPLE_RATE for offset in (-1, 0, 1))
    allowed_durations = []
    for seconds in sorted(candidates):
        mask = compute_filter_mask(store.segments.assign(duration=seconds), where)
        if mask[dataset.store_indices].any():
            allowed_durations.append(seconds)
    shortest = min(allowed_durations, default=0)
    longest = max(allowed_durations, default=0)
    return shortest if 0 < shortest < np.inf else None, longest if 0 < longest < np.inf else None
