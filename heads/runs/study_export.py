"""Write the study file that reproduces a run from the audio."""

import os
import textwrap
import tomllib
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import tomlkit

from embedstore import defaults
from embedstore.audio import SAMPLE_RATE
from embedstore.store import layout, storage, tombstones
from embedstore.store.catalog import SourceRecord
from embedstore.store.feature_sets import FeatureSetSpec, list_training_augmentations
from embedstore.store.reader import Store
from embedstore.store.step_history import StepHistory, StepRecord, read_step_history
from embedstore.store.steps import DATAFRAME_PLACEHOLDER, Step, iter_input_paths

STUDY_FILENAME = "study.toml"
STEP_KEY = "step"
COMMAND_KEY = "command"
FORGOTTEN_NOTE = (
    "A speaker was forgotten, so their ids and the steps that read only their files are left out. "
    "Delete their recordings from the sources, since a new store would extract them again."
)
_COMMENT_WIDTH = 98


class StudyDocument(NamedTuple):
    """The content of a run's study file."""

    comments: list[str]  # paragraphs, which never contain a speaker's id or a path
    steps: list[Step]


def build_run_study(
    store: Store, step: Step, specs: Sequence[FeatureSetSpec], source_names: set[str]
) -> StudyDocument:
    """Return the steps that built `store`, followed by the run's own `step`.

    The run reads the feature sets `specs`, and segments of the sources `source_names`.
    """
    history = read_step_history(store.path)
    sources = {key: value for key, value in store.sources.items() if value["name"] in source_names}
    steps = [
        *_reconstruct_extractions(store, history.records, sources, specs),
        *_remove_repeated_steps(_update_records(store, history.records)),
        *_list_finetuning_steps(store, specs),
        step,
    ]
    comments = [
        f"This file reproduces a run of embedstore {version('embedstore')} from the audio. Pass it "
        "to `embedstore run`, with the path of a new store.",
        *_describe_encoders(specs),
        *_describe_omissions(store, history, list(sources.values()), steps),
    ]
    return StudyDocument(comments, steps)


def serialize_study(document: StudyDocument) -> bytes:
    paragraphs = [
        "".join(
            f"# {line}\n" for line in textwrap.wrap(text, _COMMENT_WIDTH, break_on_hyphens=False)
        )
        for text in document.comments
    ]
    tables = [{COMMAND_KEY: step["command"], **step["options"]} for step in document.steps]
    text = "#\n".join(paragraphs) + "\n" + tomlkit.dumps({STEP_KEY: tables})
    return text.encode(errors="replace")  # a path may have bytes that are not UTF-8


def read_run_study(path: Path) -> StudyDocument:
    """Parse a file that `serialize_study` wrote. Raises ValueError if it is corrupt."""
    text = path.read_text("utf-8")
    header = "\n".join(line[2:] for line in takewhile(bool, text.split("\n")))
    try:
        steps = [
            Step(command=table.pop(COMMAND_KEY), options=table)
            for table in tomllib.loads(text)[STEP_KEY]
        ]
    except KeyError as error:
        raise ValueError(f"{path} has no key {error}.") from error
    return StudyDocument([" ".join(text.split()) for text in header.split("\n\n")], steps)


def _update_records(store: Store, records: Sequence[StepRecord]) -> list[StepRecord]:
    """Return `records` without removed or replaced feature sets, and with moved inputs' paths.

    An extraction also creates the segments that later steps label. So if it cannot be repeated, the
    next extraction of its source is moved to its index.
    """
    origins = {spec.origin for spec in store.specs}
    imported_names = {spec.name for spec in store.specs if spec.is_imported}
    last_import_indices = {
        record["step"]["options"]["name"]: index
        for index, record in enumerate(records)
        if record["step"]["command"] == "import"
    }
    updated_records: list[StepRecord] = []  # newest first
    successors: dict[tuple[str, str], StepRecord] = {}
    for index, record in reversed(list(enumerate(records))):
        command = record["step"]["command"]
        options = dict(record["step"]["options"])
        if command == "import":
            if (
                options["name"] not in imported_names
                or last_import_indices[options["name"]] > index
            ):
                continue
        elif command == "extract":
            options["model"] = [model for model in options["model"] if model in origins]
        step = Step(command=command, options=options)
        successor = successors.get((command, record["input"])) if record["input"] else None
        has_moved = not all(os.path.exists(path) for _, path in iter_input_paths(step))
        if successor and has_moved and command == "label":
            options["table"] = successor["step"]["options"]["table"]
        elif successor and (has_moved or options.get("model") == []):
            updated_records.append(successor)
            continue
        if options.get("model") != []:
            updated_record = record.copy()
            updated_record["step"] = step
            successors[command, record["input"]] = updated_record
            updated_records.append(updated_record)
    return updated_records[::-1]


def _remove_repeated_steps(records: Sequence[StepRecord]) -> list[Step]:
    """Return the steps of `records`, except the repetitions that would change nothing."""
    steps: list[Step] = []
    last_extractions: dict[str, Step] = {}  # by source id
    for record in records:
        step = record["step"]
        steps += [other for other in record["diarization"] if other not in steps]
        if step["command"] == "extract":
            # With `labels`, a repetition overwrites the labels of the steps in between.
            if last_extractions.get(record["input"]) == step and "labels" not in step["options"]:
                continue
            last_extractions[record["input"]] = step
        steps.append(step)
        for length in range(1, len(steps) // 2 + 1):  # a script that runs twice repeats a sequence
            if steps[-length - 1] == step and steps[-length:] == steps[-2 * length : -length]:
                del steps[-length:]
                break
    return steps


def _reconstruct_extractions(
    store: Store,
    records: Sequence[StepRecord],
    sources: dict[str, SourceRecord],
    specs: Sequence[FeatureSetSpec],
) -> Iterator[Step]:
    """Yield a step for each of `sources` and `specs` that `records` lack, as the catalog has it."""
    recorded_pairs = {
        (record["input"], origin)
        for record in records
        for origin in record["step"]["options"].get("model", ())
    }
    pretrained_specs = [spec for spec in specs if spec.is_used_by_default]
    for source_id, source in sources.items():
        is_recorded = any(source_id == recorded_id for recorded_id, _ in recorded_pairs)
        # A run on an imported or fine-tuned set still needs an extraction, for the segments.
        fallback_specs = [] if is_recorded else [s for s in store.specs if s.is_used_by_default]
        for spec in pretrained_specs or fallback_specs:
            if not source["location"] or (source_id, spec.origin) in recorded_pairs:
                continue
            context = spec.identity.get("context", 0) / SAMPLE_RATE
            optional_values = {
                "last_layer": spec.last_layer,
                "context": None if context in (0, defaults.CONTEXT_SECONDS) else context,
                "precision": None if spec.precision == "float32" else spec.precision,
                "augment": len(list_training_augmentations(store.path, spec)) or None,
                "speaker_prefix": source["speaker_prefix"] or None,
            }
            options = {
                "source": source["location"],
                "name": source["name"],
                "model": [spec.origin],
                **source["options"],
                **{name: value for name, value in optional_values.items() if value is not None},
            }
            yield {"command": "extract", "options": options}


def _list_finetuning_steps(store: Store, specs: Sequence[FeatureSetSpec]) -> list[Step]:
    """Return the `finetune` steps that created any of `specs`, where their runs record them."""
    run_names = {part for spec in specs if spec.is_finetuned for part in Path(spec.origin).parts}
    steps: list[Step] = []
    for directory in layout.list_run_directories(store.path) if run_names else ():
        if directory.name in run_names and (directory / STUDY_FILENAME).exists():
            for step in read_run_study(directory / STUDY_FILENAME).steps:
                if step["command"] == "finetune" and step not in steps:
                    steps.append(step)
    return steps


def _describe_encoders(specs: Sequence[FeatureSetSpec]) -> Iterator[str]:
    """Yield what no option can pin: the revision and precision of each downloaded encoder."""
    for spec in specs:
        if spec.revision:
            yield f"The run used {spec.origin} at revision {spec.revision}, in {spec.precision}."


def _describe_omissions(
    store: Store, history: StepHistory, sources: Sequence[SourceRecord], steps: Sequence[Step]
) -> Iterator[str]:
    """Yield a paragraph for each reason why `steps` may not reproduce the run."""
    if not history.is_complete:
        yield (
            "Incomplete: the store did not record its first steps, as with release 0.2.0 and "
            "earlier. Their extractions are reconstructed from the catalog, without the options "
            "`corpus`, `labels`, `on`, `missing`, `same_speakers` and `frames`. Add those options, "
            "and any label, import and finetune steps of that time."
        )
    if any(step["command"] == "segment" for step in steps):
        yield "Keep the output of `segment`, which has any corrections and exclusions of turns."
    elif any(source.get("diarized") for source in sources):
        yield "Incomplete: `segment` wrote turn files without recording its options. Keep them."
    if not all(source["location"] for source in sources):
        yield "Incomplete: the run used uploads or piped audio, which no step can read again."
    if any(DATAFRAME_PLACEHOLDER in step["options"].values() for step in steps):
        yield f"Incomplete: save each {DATAFRAME_PLACEHOLDER} as a table, and fill in its path."
    if "<" in str(steps[-1]["options"].get("heads")):
        yield "Incomplete: a study file cannot name the scikit-learn estimators in `heads`."
    tables = [r for r in history.records if r["step"]["command"] == "label" and r["input"]]
    versions = {(record["step"]["options"]["table"], record["input"]) for record in tables}
    if len(versions) > len(dict(versions)):
        yield "A label table was applied in several versions, and only its current one can be read."
    if storage.list_published(store.path / tombstones.TOMBSTONE_DIRECTORY).present:
        yield FORGOTTEN_NOTE
