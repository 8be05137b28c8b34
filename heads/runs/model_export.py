"""`export_model`, which copies a run's model without the data of any participant."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from embedstore.encoders.checkpoint import TUNING_METADATA_KEY
from embedstore.errors import UsageError
from embedstore.heads.report.model_card import render_model_card
from embedstore.heads.runs.model_evaluation import find_model_result, load_evaluated_model
from embedstore.heads.runs.prediction_results import ExportModelResult
from embedstore.heads.runs.saved_model import (
    PARTICIPANT_DATA_BY_HEAD,
    SavedModel,
    find_enclosing_store,
    serialize_model,
)
from embedstore.option_names import format_option
from embedstore.paths import PathLike, resolve_local_path
from embedstore.store import storage
from embedstore.store.output_files import write_output_directory

_ENCODER_DIRECTORY_NAME = "encoder"
_CONFIG_FILENAME = "config.json"
_CARD_FILENAME = "README.md"


def export_model(run: PathLike, out: PathLike) -> ExportModelResult:
    """Copy a run's model to a new directory, without any participant's id, label or prediction.

    `predict` and `serve` accept that directory instead of the run. Its `README.md` is a model card.
    A fine-tuned encoder is included, without its record of the training speakers.

    Parameters
    ----------
    run : path
        A run of `train` or `finetune`.
    out : path
        The directory to create. It must not exist, and must be outside any store.

    Returns
    -------
    ExportModelResult
        The directory and its files.

    Raises
    ------
    UsageError
        If `out` is not allowed, the encoder's directory is missing, or the head is `knn`, `svm` or
        `forest`, which contain training segments' vectors or labels.
    StoreError
        If `run` contains no readable model.
    """
    run_directory = resolve_local_path(run)
    output_directory = resolve_local_path(out)
    model = load_evaluated_model(run_directory)
    _validate_heads(model)
    if output_directory.exists():
        raise UsageError(f"{out} already exists. Choose a new directory.")
    if find_enclosing_store(output_directory):
        raise UsageError(f"{out} is inside a store. Choose a directory outside it.")
    finetuned_encoder = _find_finetuned_encoder(model, run_directory)
    contents = {
        _CARD_FILENAME: _build_model_card(model, run_directory),
        **_collect_model_files(model, finetuned_encoder),
    }
    write_output_directory(output_directory, contents)
    return {"path": str(output_directory), "files": sorted(contents)}


def _validate_heads(model: SavedModel) -> None:
    for member in model.members:
        if participant_data := PARTICIPANT_DATA_BY_HEAD.get(member.head):
            suggestion = format_option("heads", "ridge,lda,logistic")
            raise UsageError(
                f"This model's head is {member.head}, which contains {participant_data}. Train it "
                f"again with heads that do not, such as {suggestion}."
            )


def _find_finetuned_encoder(model: SavedModel, run_directory: Path) -> Path | None:
    """Return the directory of the fine-tuned encoder to export with `model`, if it has one."""
    origins = [Path(member.spec.origin) for member in model.members]
    bundled_directory = model.get_encoder_directory(run_directory)
    for origin in origins:
        if not bundled_directory and origin.is_absolute() and not origin.exists():
            raise UsageError(f"The encoder's directory {origin} is missing. Restore it, and retry.")
    if any(_is_finetuned(origin) for origin in origins[1:]):
        raise UsageError(
            "A fine-tuned encoder cannot be exported in an ensemble. Train on it alone, by naming "
            f"it with {format_option('model')}."
        )
    if bundled_directory:
        return Path(bundled_directory)
    return origins[0] if _is_finetuned(origins[0]) else None


def _is_finetuned(origin: Path) -> bool:
    config_path = origin / _CONFIG_FILENAME
    return (
        config_path.is_absolute()
        and config_path.exists()
        and TUNING_METADATA_KEY in json.loads(config_path.read_bytes())
    )


def _build_model_card(model: SavedModel, run_directory: Path) -> bytes | Path:
    result = find_model_result(run_directory)
    if result is None and (run_directory / _CARD_FILENAME).exists():  # it is an export already
        return run_directory / _CARD_FILENAME
    return render_model_card(model.target.name, result, _describe_usage(model)).encode()


def _describe_usage(model: SavedModel) -> Iterator[str]:
    for spec in (member.spec for member in model.members):
        revision = f", at revision {spec.revision}" if spec.revision else ""
        weights = (
            f" The SHA-256 of its weights starts {spec.weights_hash}." if spec.weights_hash else ""
        )
        yield f"The model needs the features of {spec.public_name}{revision}.{weights}"
    outputs = model.describe_outputs()
    sentences = [outputs["assumption"]]
    if (threshold := outputs["threshold"]) is not None:
        sentences.append(f"The positive class is predicted from a probability of {threshold:.3f}.")
    if model.text_members:
        sentences.append("It needs a transcript of the speaker's words.")
    if model.recipe.needs_turns:
        sentences.append(
            "It needs the speaker's turns, a sample of the interviewer with which to find them, or "
            "audio in which only the speaker is heard."
        )
    if settings := model.recipe.diarization:
        sentences.append(f"Its turns were found with {Path(settings['speaker_model']).name}.")
    yield " ".join(filter(None, sentences))


def _collect_model_files(
    model: SavedModel, finetuned_encoder: Path | None
) -> dict[str, bytes | Path]:
    """Return the content of each exported file, or the file to copy, by relative path."""
    contents: dict[str, bytes | Path] = {}
    if finetuned_encoder:
        contents |= _collect_encoder_files(finetuned_encoder)
        first, *others = model.members
        first = replace(first, spec=replace(first.spec, origin=_ENCODER_DIRECTORY_NAME))
        model = replace(
            model, members=[first, *others], encoder_directory_name=_ENCODER_DIRECTORY_NAME
        )
    return contents | serialize_model(model)


def _collect_encoder_files(directory: Path) -> dict[str, bytes | Path]:
    contents: dict[str, bytes | Path] = {
        f"{_ENCODER_DIRECTORY_NAME}/{path.relative_to(directory).as_posix()}": path
        for path in directory.rglob("[!.]*")
        if path.is_file()
    }
    config = json.loads((directory / _CONFIG_FILENAME).read_bytes())
    # The other entries identify the speakers and segments that the encoder was trained on.
    config[TUNING_METADATA_KEY] = {"name": config[TUNING_METADATA_KEY]["name"]}
    contents[f"{_ENCODER_DIRECTORY_NAME}/{_CONFIG_FILENAME}"] = storage.serialize_json(config)
    return contents
