"""Generate a paper's methods paragraph from a run's result."""

from collections.abc import Iterator

from embedstore.audio import SAMPLE_RATE
from embedstore.heads.report.formatting import (
    describe_augmentation,
    describe_run_priors,
    describe_side_by_side,
    get_level_label,
)
from embedstore.heads.report.leakage_sentences import describe_leakage_methods
from embedstore.heads.report.selection_text import describe_model_selection
from embedstore.heads.results.models import EncoderProvenance, SegmentationProvenance
from embedstore.heads.results.run import RunResult
from embedstore.message_log import format_count, join_with_and


def build_methods_paragraph(result: RunResult) -> str:
    """Return the paragraph, or an empty string for an older run that recorded no provenance."""
    if "versions" not in result:
        return ""
    sentences = [
        *_describe_data(result),
        *_describe_features(result),
        *_describe_splits(result),
        *_describe_training(result),
        *_describe_scoring(result),
        _describe_software(result),
    ]
    return " ".join(sentences)


def list_references(result: RunResult) -> list[str]:
    citations = [encoder["citation"] for encoder in result.get("encoders", [])]
    return list(dict.fromkeys(filter(None, citations)))


def describe_audio(result: RunResult) -> Iterator[str]:
    """Yield the sentences on the source audio and its segmentation."""
    yield from _describe_sample_rates(result.get("sample_rates", []))
    segmentations = result.get("cuts", [])
    recordings = "Some recordings" if len(segmentations) > 1 else "Recordings"
    for segmentation in dict.fromkeys(map(_describe_segmentation, segmentations)):
        if segmentation:
            yield f"{recordings} were {segmentation}."


def _describe_data(result: RunResult) -> Iterator[str]:
    minutes = result["participants"][0]["minutes"]
    selection = f", selected by the filter “{result['where']}”" if result["where"] else ""
    yield (
        f"We analysed {format_count(result['segments'], 'segment')} of audio ({minutes:,.1f} "
        f"minutes) from {format_count(result['speakers'], 'speaker')}{selection}."
    )
    yield from describe_audio(result)
    target = result["target"]
    classes = [str(label) for label in target["classes"]]
    outcome = f"with the classes {join_with_and(classes)}" if classes else "as a number"
    recoding = f", after the recoding {', '.join(result['recode'])}" if result["recode"] else ""
    yield f"The outcome was {target['name']}, {outcome}{recoding}."


def _describe_sample_rates(sample_rates: list[int | None]) -> Iterator[str]:
    known_rates = [rate for rate in sample_rates if rate]
    if not known_rates:
        return
    kilohertz = join_with_and([f"{rate / 1000:g}" for rate in known_rates])
    text = f"The source audio was sampled at {kilohertz}"
    text += " kHz, where that was recorded" if None in sample_rates else " kHz"
    is_resampled = known_rates != [SAMPLE_RATE]
    yield f"{text}, and was resampled to 16 kHz." if is_resampled else f"{text}."


def _describe_segmentation(segmentation: SegmentationProvenance) -> str:
    steps = []
    if segmentation.get("diarized"):
        steps.append(
            "reduced to speaker turns from automatic diarization (embedstore's segment command)"
        )
    elif segmentation["turns"]:
        steps.append("reduced to the listed turns")
    if segmentation["speech"]:
        steps.append("reduced to speech with Silero VAD")
    if window := segmentation["window"]:
        steps.append(f"cut into windows of {window:g} s every {segmentation['hop'] or window:g} s")
    return join_with_and(steps)


def _describe_features(result: RunResult) -> Iterator[str]:
    for encoder in result["encoders"]:
        name = _format_encoder_name(encoder)
        if encoder["imported"]:
            yield f"The features {name} were imported from a table."
        elif encoder.get("text"):
            yield (
                f"Each segment's transcript was embedded with {name}, a long one as the mean of "
                "its chunks. Segments without words were excluded."
            )
        elif encoder["layers"] == 1:
            yield f"The features {name} were measured on the audio at 16 kHz."
        else:
            yield (
                f"Audio at 16 kHz was encoded with {name} in {encoder['precision']}, and the "
                f"layers 0 to {encoder['layers'] - 1} were each pooled over time."
            )
    yield from describe_side_by_side(result)
    if result.get("per_speaker"):
        yield "Features were standardised within each speaker, in the test sets too."
    if augmentation := describe_augmentation(result):
        yield (
            f"Training also used {augmentation}, with random synthetic reverberation, noise, band "
            "limits, compression and gain. Augmented copies stayed in their speaker's fold, and "
            "were never scored."
        )


def _format_encoder_name(encoder: EncoderProvenance) -> str:
    details = []
    if citation := encoder["citation"]:  # `Authors (year). Title` becomes `Authors, year`
        details.append(citation.partition(").")[0].replace(" (", ", "))
    if encoder["revision"]:
        details.append(f"revision {encoder['revision']}")
    if encoder["weights"]:
        details.append(f"SHA-256 of the weights {encoder['weights']}…")
    return f"{encoder['name']} ({'; '.join(details)})" if details else encoder["name"]


def _describe_splits(result: RunResult) -> Iterator[str]:
    folds = result["folds"]
    split = result["split"]
    if result["test_where"]:
        yield f"Speakers with “{result['test_where']}” were held out, and tested once."
    elif len(result["chosen"]) == 1:
        yield f"{split.capitalize()}s were split once into training and test sets, by {folds}."
    else:
        design = f"a fold for each value of {folds}" if folds.startswith("the column") else folds
        if result["repeats"] > 1:
            design += f", repeated {result['repeats']} times"
        yield f"Models were evaluated by cross-validation over {split}s ({design})."
    yield from describe_leakage_methods(result)


def _describe_training(result: RunResult) -> Iterator[str]:
    if result.get("tuning"):
        yield _describe_finetuning(result)
    else:
        yield from describe_model_selection(result)
    is_balanced = result["balance"] and result["target"]["classes"]
    yield f"Training gave each speaker{' and each class' if is_balanced else ''} the same weight."


def _describe_finetuning(result: RunResult) -> str:
    if all(phase["kind"] == "head" for phase in result["phases"]):
        template = (
            "A {head} head was trained on the frozen encoder with the schedule {schedule}. The "
            "epoch was selected on validation speakers."
        )
    else:
        template = (
            "A {head} head and the encoder were trained with the schedule {schedule} (depth "
            "{depth}; AdamW at {rate:g} for the encoder and {head_rate:g} for the head; batches of "
            "{batch} x {accumulate}; time masking {time_mask:g}). The phase and epoch were "
            "selected on validation speakers."
        )
    return template.format(**result["tuning"], head=result["chosen"][0]["head"])


def _describe_scoring(result: RunResult) -> Iterator[str]:
    metric = (
        "unweighted average recall" if result["target"]["classes"] else "root mean squared error"
    )
    averaging = "" if result["level"] == "segment" else ", on the mean of its segments' predictions"
    yield f"The primary metric was the {metric}, by {get_level_label(result)}{averaging}."
    yield (
        "95% confidence intervals came from 1,000 bootstrap resamples of the speakers, widened for "
        "the variance between splits and the overlap of training sets."
    )
    if "priors" in result:
        yield describe_run_priors(result)
    if threshold_scores := result.get("threshold"):
        yield (
            f"A threshold for {threshold_scores['wanted']:.0%} sensitivity was selected within "
            "each training set."
        )
    if result["recording"]["explains"] is not None:
        reverberation = ", reverberation" if result["recording"].get("checks_reverberation") else ""
        yield (
            "As a control, models of the recording conditions alone (background spectrum, hum, "
            f"bandwidth, compression, clipping{reverberation} and file format) were scored on the "
            "same splits."
        )
    if (demographics := result.get("demographics")) and demographics["explains"] is not None:
        yield (
            f"A ridge model of {join_with_and(demographics['columns'])} alone was scored on the "
            "same splits, and test speakers were matched one to one on those variables by "
            "coarsened exact matching."
        )
    if covariates := result.get("covariates"):
        columns = join_with_and(covariates["columns"])
        yield f"Models of {columns} were scored with and without the audio."
    yield from _describe_feature_statistics(result)
    if test := result.get("permutation"):
        yield f"The procedure was repeated on {test['permutations']} permutations of the labels."


def _describe_feature_statistics(result: RunResult) -> Iterator[str]:
    effects = [effect for effect in result.get("differences", []) if "q" in effect]
    if not effects:
        return
    if result["target"]["classes"]:
        test = "Welch's t test, paired within speakers who had several classes"
        adjustment = "linear regression with HC2 standard errors"
    else:
        test = "Pearson's correlation"
        adjustment = "partial correlation"
    yield (
        f"Named features were averaged within speakers and tested by {test}, with the "
        "Benjamini-Hochberg correction within each feature set."
    )
    if any(effect["adjusted"] for effect in effects):
        columns = join_with_and(result["demographics"]["columns"])
        yield f"They were also adjusted for {columns}, by {adjustment}."


def _describe_software(result: RunResult) -> str:
    versions = dict(result["versions"])
    embedstore_version = versions.pop("embedstore")
    dependencies = join_with_and([f"{name} {version}" for name, version in versions.items()])
    return (
        f"We used embedstore {embedstore_version}, with {dependencies}, and the random seed "
        f"{result['seed']}."
    )
