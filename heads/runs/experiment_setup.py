"""Resolve an experiment's options against a store: its dataset, feature sets and splits."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from embedstore import defaults
from embedstore.audio import spans
from embedstore.errors import UsageError, validate_seed
from embedstore.extraction.named_features import list_unreplaced_origins
from embedstore.heads.analysis.subgroups import MAX_GROUP_COUNT, build_group_masks
from embedstore.heads.analysis.target_leakage import validate_imported_columns
from embedstore.heads.evaluation import screening
from embedstore.heads.evaluation.dataset import LabeledDataset, RowSelection, build_labeled_dataset
from embedstore.heads.evaluation.options import EvaluationOptions, parse_list_option
from embedstore.heads.evaluation.splits import CVPlan, build_cv_plan, is_fold_column, is_fold_count
from embedstore.message_log import MessageLog, SilentMessageLog, format_count
from embedstore.option_names import format_command, format_option
from embedstore.search.copies.shared_audio import find_shared_audio
from embedstore.store import overlap, tombstones
from embedstore.store.catalog import validate_no_lost_deltas
from embedstore.store.feature_sets import FeatureSetSpec
from embedstore.store.features import Features
from embedstore.store.filters import evaluate_expression
from embedstore.store.reader import Store
from embedstore.store.segments import resolve_column_name
from embedstore.text import normalize_text

# Up to this size, the variance between splits matters and repeats are cheap.
_MAX_SMALL_STUDY_SPEAKERS = 200
_MAX_SMALL_STUDY_SEGMENTS = 5000


class CVPlans(NamedTuple):
    requested: CVPlan
    speaker_disjoint: CVPlan | None  # the control for a split by segment


def load_labeled_dataset(
    store: Store,
    options: EvaluationOptions,
    notes: MessageLog,
    select_rows: RowSelection | None = None,
    side_by_side: str | None = None,
) -> LabeledDataset:
    """Select the labeled segments, and validate the options that depend only on them."""
    validate_seed(options.seed)
    validate_no_lost_deltas(store.find_lost_deltas())
    dataset = build_labeled_dataset(
        store.segments,
        options.target,
        notes,
        where=options.where,
        kind=options.kind,
        order=options.order,
        positive=options.positive,
        unit=options.unit,
        recode=options.recode,
        suspected_missing_codes=store.suspected_codes,
        find_shared_audio=partial(find_shared_audio, store),
        select_rows=select_rows,
        side_by_side=side_by_side,
    )
    screening.validate_screening_options(dataset.target, options)
    unit_columns = resolve_columns(store, dataset, dataset.units.columns)
    if set(unit_columns) & set(dataset.target_column.source_columns):
        raise UsageError(
            f"The target cannot come from {format_option('unit')}, since that would leak it."
        )
    split_columns = [options.stratify] if options.stratify else []
    if is_fold_column(options.folds):
        split_columns.append(str(options.folds))
    resolve_columns(store, dataset, split_columns)  # for its validation
    return dataset


def resolve_columns(
    store: Store, dataset: LabeledDataset, names: str | Sequence[str] | None
) -> list[str]:
    """Return the distinct columns that `names` refer to.

    Raises UsageError for a column that does not exist or has suspected missing-value codes.
    """
    resolved = [resolve_column_name(dataset.segments, name) for name in parse_list_option(names)]
    columns = list(dict.fromkeys(resolved))
    for column in columns:
        if column in store.segments:  # a derived target is only in the dataset
            store.suspected_codes.validate_rows(column, dataset.store_indices)
    return columns


def resolve_subgroup_columns(
    store: Store, dataset: LabeledDataset, options: EvaluationOptions, plan: CVPlan
) -> list[str]:
    """Return the columns to score by: the one that defines the folds, if any, and `options.by`."""
    columns = resolve_columns(store, dataset, options.by)
    for column in columns:
        build_group_masks(dataset.segments[[column]])  # reject too many groups before training
        if dataset.tasks:
            dataset.tasks.validate_subgroup_column(dataset.segments[column], "by")
    if is_fold_column(options.folds) and 1 < len(plan.outer_folds) < MAX_GROUP_COUNT:
        fold_columns = resolve_columns(store, dataset, str(options.folds))
        columns = [column for column in fold_columns if column != "speaker"] + columns
    return list(dict.fromkeys(columns))


def select_feature_sets(
    store: Store,
    model: str | Sequence[str] | None,
    dataset: LabeledDataset,
    notes: MessageLog,
    text_sets: Sequence[Features] = (),
) -> list[Features]:
    """Return the feature sets that `model` names, or else the pretrained ones and `text_sets`."""
    if names := parse_list_option(model):
        features_by_id = {features.spec.id: features for features in map(store.features, names)}
        feature_sets = list(features_by_id.values())
    elif text_sets and len(text_sets) == len(store.specs):
        feature_sets = list(text_sets)
    else:
        feature_sets = [*_select_default_feature_sets(store, dataset, notes), *text_sets]
    for features in feature_sets:
        features.require_array("pooled", dataset.store_indices)
        if features.spec.is_imported:
            validate_imported_columns(features, dataset, notes)
    return feature_sets


def _select_default_feature_sets(
    store: Store, dataset: LabeledDataset, notes: MessageLog
) -> list[Features]:
    feature_sets = [store.features(spec.id) for spec in store.specs if spec.is_used_by_default]
    complete_sets = [
        features for features in feature_sets if features.covered()[dataset.store_indices].all()
    ]
    for features in feature_sets:
        if complete_sets and features not in complete_sets:
            notes.warn(
                f"Leaving out the feature set {features.name}, which is missing for some segments."
            )
    for name in list_unreplaced_origins(store.specs) if feature_sets else ():
        notes.warn(
            f"Leaving out the feature set {name}, whose values from an earlier release can be "
            f"wrong. {format_command('extract')} measures them again."
        )
    selected_sets = complete_sets or feature_sets or [store.features()]
    if selected_sets[0].spec.is_imported:
        option = format_option("model", selected_sets[0].name)
        raise UsageError(f"Name the imported feature set to use: {option}.")
    return selected_sets


def find_speakers_seen_in_training(
    store: Store, feature_sets: Sequence[Features], dataset: LabeledDataset, notes: MessageLog
) -> list[str]:
    """Return the speakers of `dataset` on whom one of `feature_sets` was fine-tuned."""
    is_seen = np.zeros(len(store.segments), bool)
    for features in feature_sets:
        if features.spec.is_finetuned:
            is_seen |= _compute_seen_mask(store, features.spec)
    speakers = dataset.segments["speaker"]
    seen_ids = set(store.segments["speaker"][is_seen])
    if not seen_ids.issubset(speakers):  # the dataset's groups cover only its own speakers
        mask = store.segments["speaker"].isin(seen_ids.union(speakers)).to_numpy()
        pairs = find_shared_audio(store, mask).reasons
        seen_ids = seen_ids.union(*(pair for pair in pairs if not seen_ids.isdisjoint(pair)))
    seen_speakers = speakers[speakers.isin(seen_ids)].unique().tolist()
    if seen_speakers:
        notes.warn(
            f"The encoder was tuned or selected on {format_count(len(seen_speakers), 'speaker')} "
            "of these. They are used for training only, and never scored."
        )
    return seen_speakers


def _compute_seen_mask(store: Store, spec: FeatureSetSpec) -> np.ndarray:
    """Mark the segments that share a speaker id or audio with the training data of `spec`."""
    training_record = spec.extra
    extents = store.expanded_audio_extents
    whole_recordings = (
        extents[["recording", "channel"]]
        .drop_duplicates()
        .assign(spans=spans.WHOLE_RECORDING_SPANS)
    )
    whole_recording_keys = pd.Series(
        [
            spans.compute_segment_key(recording, recording_spans, channel)
            for recording, channel, recording_spans in whole_recordings.itertuples(index=False)
        ]
    )
    # A key identifies its audio only if the store has that segment, or if it is a whole recording.
    training_keys = training_record.get("keys", ())
    training_extents = pd.concat(
        [
            extents[_match_names_or_tombstones(store.segments["key"], training_keys)],
            whole_recordings[_match_names_or_tombstones(whole_recording_keys, training_keys)],
        ]
    )
    training_audio = overlap.build_interval_index(
        training_extents, training_record.get("recordings", {})
    )
    shares_audio = overlap.count_overlapping_samples(extents, training_audio) > 0
    training_speakers = map(normalize_text, training_record.get("speakers", ()))
    speakers = store.segments["speaker"].fillna("")
    return shares_audio | _match_names_or_tombstones(speakers, training_speakers)


def _match_names_or_tombstones(values: pd.Series, names: Iterable[str]) -> np.ndarray:
    """Mark the `values` that are in `names`, where `forget` may have replaced them by a hash."""
    name_set = set(names)
    tombstone_hashes = values.map(tombstones.compute_tombstone_hash)
    return (values.isin(name_set) | tombstone_hashes.isin(name_set)).to_numpy()


def get_default_repeat_count(dataset: LabeledDataset, options: EvaluationOptions) -> int:
    """Return a sweep's default `repeats`: several for k-fold splits of a small study, else 1."""
    is_small_study = (
        dataset.speaker_indices.max() < _MAX_SMALL_STUDY_SPEAKERS
        and len(dataset) <= _MAX_SMALL_STUDY_SEGMENTS
    )
    is_k_fold = is_fold_count(options.folds) and options.test_where is None
    return defaults.SMALL_STUDY_REPEATS if is_small_study and is_k_fold else 1


def build_cv_plans(
    store: Store,
    dataset: LabeledDataset,
    options: EvaluationOptions,
    repeat_count: int,
    seen_speakers: Sequence[str],
    notes: MessageLog,
) -> CVPlans:
    build_plan = partial(
        build_cv_plan,
        dataset,
        seed=options.seed,
        stratify=options.stratify,
        seen_speakers=seen_speakers,
        repeats=repeat_count,
    )
    if options.test_where is not None:
        _validate_single_split(options, repeat_count)
        is_test, columns = evaluate_expression(
            store.segments, options.test_where, format_option("test_where")
        )
        resolve_columns(store, dataset, columns)  # for its validation
        is_test = is_test.iloc[dataset.store_indices].reset_index(drop=True)
        return CVPlans(build_plan(options.split, options.folds, notes=notes, is_test=is_test), None)
    plan = build_plan(options.split, options.folds, notes=notes)
    if options.split != "segment":
        return CVPlans(plan, None)
    # A column that divides a speaker's segments cannot define speaker-disjoint folds.
    folds = defaults.SWEEP_FOLDS if is_fold_column(options.folds) else options.folds
    if is_fold_count(folds):
        folds = min(int(folds), dataset.group_indices.max() + 1)
    return CVPlans(plan, build_plan("speaker", folds, notes=SilentMessageLog()))


def _validate_single_split(options: EvaluationOptions, repeat_count: int) -> None:
    default_folds = type(options).folds  # differs between commands
    if options.folds != default_folds or repeat_count != 1 or options.split != "speaker":
        raise UsageError(
            f"{format_option('test_where')} is one split, so leave out {format_option('folds')}, "
            f"{format_option('repeats')} and {format_option('split')}."
        )
