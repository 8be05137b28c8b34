"""Delete all data of a speaker who has withdrawn consent."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Protocol

import pandas as pd

from embedstore.columns import LABEL_PREFIX, parse_number
from embedstore.errors import (
    DiskError,
    NotFoundError,
    StoreError,
    describe_write_error,
    validate_text,
)
from embedstore.maintenance.compact import compact_store
from embedstore.maintenance.results import ForgetResult, ForgetUndoResult
from embedstore.option_names import format_option
from embedstore.paths import PathLike
from embedstore.store import (
    checksum_manifest,
    layout,
    leases,
    missing_codes,
    overlap,
    step_history,
    storage,
    tombstones,
)
from embedstore.store.catalog import (
    SEGMENT_IDENTITY_COLUMNS,
    Catalog,
    validate_no_lost_deltas,
    write_delta,
)
from embedstore.store.feature_sets import read_specs, write_spec
from embedstore.store.segments import (
    build_qualified_ids,
    make_unknown_speaker_error,
    to_segment_table,
)
from embedstore.text import get_unicode_variants, is_in, normalize_text


class SpeakerIdentifiers(NamedTuple):
    """Everything that could identify a speaker in a run's files."""

    speaker: str
    segment_ids: set[str]  # including those of removed segments
    aliases_and_keys: set[str]  # their speaker ids and segment keys
    identifying_values: Mapping[str, set[str]]  # by column: the values that only they have had
    identifying_words: set[str]  # text that no other speaker has in any label, as missing codes
    segments: pd.DataFrame  # the store's segments, still including the speaker's


class RedactionPlan(Protocol):
    """The changes that one run needs. Nothing is modified until `apply_redaction`."""

    run_directory: Path
    segment_ids: set[str]
    deletes_results: bool
    models_to_delete: list[Path]  # models that contain the speaker's vectors or labels
    models_trained_on_speaker: list[Path]

    def apply_redaction(self) -> None: ...


type RedactionPlanner = Callable[[Path, SpeakerIdentifiers], RedactionPlan]
type StepRedactorFactory = Callable[[SpeakerIdentifiers], step_history.StepRedactor]


@dataclass(frozen=True)
class _DeletionPlan:
    identifiers: SpeakerIdentifiers
    rows: pd.DataFrame  # the catalog rows that contain the speaker's voice
    keys: pd.Series  # of `rows`, and of the removed rows that a label table gave to the speaker
    exclusive_digests: pd.Series  # the recordings that no other row uses
    redactions: list[RedactionPlan]  # one for each run


def forget_speaker(
    store: PathLike,
    speaker: str,
    *,
    yes: bool,
    undo: bool,
    plan_redaction: RedactionPlanner,
    build_step_redactor: StepRedactorFactory,
    find_shared_audio_ids: Callable[[Path, str], set[str]],
) -> ForgetResult | ForgetUndoResult:
    """Implement `forget`. `plan_redaction` handles a run's files, whose formats `heads` defines.

    `find_shared_audio_ids` returns the other ids in a store that share audio with a speaker.
    """
    store_path = layout.resolve_existing_store(store)
    speaker = str(speaker)
    validate_text(speaker, format_option("speaker"))
    if undo:
        if not tombstones.remove_tombstones(store_path, speaker):
            raise NotFoundError(f"No speaker {speaker!r} was forgotten.")
        return ForgetUndoResult(speaker=speaker, undone=True, done=True)
    layout.validate_deletable(store_path)  # first, so that a permission error deletes nothing
    with leases.hold_forget_lease(store_path) if yes else nullcontext():
        plan = _plan_deletion(store_path, speaker, plan_redaction)
        result = _summarize_plan(store_path, plan, done=yes)
        if len(plan.rows):
            speaker_ids = find_shared_audio_ids(store_path, plan.identifiers.speaker)
            result["shared_audio_ids"] = sorted(speaker_ids.difference(result["other_ids"]))
        if yes:
            with _report_incomplete_deletion():
                _apply_deletion(store_path, plan, build_step_redactor(plan.identifiers))
    return result


@contextmanager
def _report_incomplete_deletion() -> Iterator[None]:
    template = "The speaker's data is not yet fully deleted. {} Then repeat forget."
    try:
        yield
    except OSError as error:
        raise DiskError(template.format(describe_write_error(error))) from error
    except StoreError as error:
        raise StoreError(template.format(error)) from error


def _plan_deletion(
    store: Path, typed_speaker: str, plan_redaction: RedactionPlanner
) -> _DeletionPlan:
    speaker = normalize_text(typed_speaker)
    catalog = Catalog(store)
    validate_no_lost_deltas(catalog.find_lost_deltas())
    rows = catalog.get_rows()
    segments = to_segment_table(rows, catalog.sources)
    speaker_mask = _find_speaker_audio(rows, segments, speaker)
    speaker_rows = rows[speaker_mask]
    other_rows = rows[~speaker_mask]

    current_and_removed_rows = pd.concat([speaker_rows, catalog.find_removed_rows(speaker)])
    segment_ids = set(build_qualified_ids(current_and_removed_rows, catalog.sources))
    aliases_and_keys = {
        *get_unicode_variants(typed_speaker),
        *speaker_rows["key"],
        *speaker_rows["speaker"],
    }
    aliases_and_keys -= set(other_rows["speaker"])
    speaker_values = catalog.get_historical_values(current_and_removed_rows)
    other_values = catalog.get_historical_values(other_rows)
    identifying_values = _find_identifying_values(speaker_values, other_values)
    identifying_words = _collect_label_words(speaker_values) - _collect_label_words(other_values)
    identifying_values |= {"id": segment_ids, "key": aliases_and_keys, "speaker": aliases_and_keys}
    identifiers = SpeakerIdentifiers(
        speaker, segment_ids, aliases_and_keys, identifying_values, identifying_words, segments
    )

    redactions = [plan_redaction(run, identifiers) for run in layout.list_run_directories(store)]
    is_in_runs = any(redaction.segment_ids for redaction in redactions)
    if not (speaker and (segment_ids or is_in_runs or tombstones.has_tombstone(store, speaker))):
        raise make_unknown_speaker_error(speaker, pd.Index(rows["speaker"].unique()))
    digests = speaker_rows["digest"]
    exclusive_digests = digests[~is_in(digests, other_rows["digest"])]
    removed_rows = catalog.select_removed_edits().get_rows()
    removed_keys = removed_rows["key"][removed_rows["speaker"] == speaker]
    keys = pd.concat([speaker_rows["key"], removed_keys[~is_in(removed_keys, other_rows["key"])]])
    return _DeletionPlan(identifiers, speaker_rows, keys, exclusive_digests, redactions)


def _find_speaker_audio(rows: pd.DataFrame, segments: pd.DataFrame, speaker: str) -> pd.Series:
    """Return a mask of the rows with the speaker's audio, even under another id or none."""
    has_speaker_id = rows["speaker"] == speaker
    speaker_rows = rows[has_speaker_id]
    other_speaker_rows = rows[~rows["speaker"].isin([speaker, ""])]
    has_same_key = rows["key"].isin(speaker_rows["key"])
    in_exclusive_recording = is_in(rows["digest"], speaker_rows["digest"])
    in_exclusive_recording &= ~is_in(rows["digest"], other_speaker_rows["digest"])
    # Another speaker's turn may overlap slightly, so a row is deleted only if most of it overlaps.
    extents = overlap.compute_audio_extents(rows, segments)
    speaker_intervals = overlap.build_interval_index(extents[has_speaker_id], {})
    overlap_samples = overlap.count_overlapping_samples(extents, speaker_intervals)
    mostly_overlaps = overlap_samples > rows["samples"] / 2
    return has_speaker_id | has_same_key | in_exclusive_recording | mostly_overlaps


def _find_identifying_values(
    speaker_values: Mapping[str, set[str]], other_values: Mapping[str, set[str]]
) -> dict[str, set[str]]:
    """Return the paths and labels that only the speaker has had. Numbers identify nobody."""
    identifying_values = {}
    for column, values in speaker_values.items():
        unique_values = values - other_values.get(column, set())
        name = column.removeprefix(LABEL_PREFIX)
        identifying_values[name] = {value for value in unique_values if parse_number(value) is None}
    return identifying_values


def _collect_label_words(values_by_column: Mapping[str, set[str]]) -> set[str]:
    return {
        missing_codes.normalize_code(value)
        for column, values in values_by_column.items()
        if column.startswith(LABEL_PREFIX)
        for value in values
        if parse_number(value) is None
    }


def _summarize_plan(store: Path, plan: _DeletionPlan, done: bool) -> ForgetResult:
    speaker = plan.identifiers.speaker
    aliases_and_keys = plan.identifiers.aliases_and_keys
    result = ForgetResult(
        speaker=speaker,
        segments=len(plan.rows.drop_duplicates(SEGMENT_IDENTITY_COLUMNS)),
        other_ids=sorted(set(plan.rows["speaker"]) - {speaker, ""}),
        shared_audio_ids=[],
        runs=[],
        deleted_results=[],
        deleted_models=[],
        trained_on=[],
        tuned_feature_sets=[
            spec.name
            for spec in read_specs(store)
            if tombstones.redact_training_record(spec.extra, aliases_and_keys) != spec.extra
        ],
        source_files=sorted(set(plan.rows["path"])),
        done=done,
    )
    for redaction in plan.redactions:
        if redaction.deletes_results:
            result["deleted_results"].append(redaction.run_directory.name)
        elif redaction.segment_ids:
            result["runs"].append(redaction.run_directory.name)
        result["deleted_models"] += [str(path.parent) for path in redaction.models_to_delete]
        result["trained_on"] += [str(path.parent) for path in redaction.models_trained_on_speaker]
    return result


def _apply_deletion(
    store: Path, plan: _DeletionPlan, redact_step: step_history.StepRedactor
) -> None:
    speaker = plan.identifiers.speaker
    if len(plan.keys) or not tombstones.has_tombstone(store, speaker):
        tombstones.write_tombstone(store, speaker, plan.keys, plan.exclusive_digests)
    # The scores and checkpoints of unfinished runs have no segment ids to redact by.
    for run_directory in layout.list_run_directories(store):
        for work_path in run_directory.glob(f"{checksum_manifest.WORK_DIRECTORY}/*"):
            storage.delete_published(work_path)
    for spec in read_specs(store):
        if spec.is_finetuned:
            extra = tombstones.redact_training_record(spec.extra, plan.identifiers.aliases_and_keys)
            write_spec(store, replace(spec, extra=extra), overwrite=True)
    for redaction in plan.redactions:
        redaction.apply_redaction()
    step_history.redact_step_history(store, redact_step)
    missing_codes.delete_stored_codes(store, plan.identifiers.identifying_words)
    if len(plan.rows):
        write_delta(store, removed=plan.rows[["source", "id"]])
    # The cache contains file paths, and the vectors and transforms of search indexes.
    storage.delete_published(store / "cache")
    compact_store(store, purge=True)
