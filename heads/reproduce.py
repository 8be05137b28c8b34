"""`reproduce`: run a published protocol, from the downloaded corpus to one report."""

import hashlib
import itertools
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

from embedstore import defaults
from embedstore.corpora.protocols import PROTOCOLS, ProtocolExperiment, PublishedProtocol
from embedstore.errors import UsageError
from embedstore.extraction.extract import extract
from embedstore.extraction.options import ExtractOptions
from embedstore.extraction.results import ExtractResult
from embedstore.heads.finetune import finetune
from embedstore.heads.finetuning.runtime_estimate import estimate_real_time_factor
from embedstore.heads.models.inputs import LayersArgument
from embedstore.heads.report.control_tables import build_ablation_tables
from embedstore.heads.report.formatting import ReportTable
from embedstore.heads.reproduction_report import list_confound_warnings, render_reproduction_page
from embedstore.heads.results.controls import list_confounds
from embedstore.heads.results.models import PhaseSummary
from embedstore.heads.results.reproduction import ReproducedExperiment, ReproduceResult
from embedstore.heads.results.run import RunResult
from embedstore.heads.results.scores import MetricName
from embedstore.heads.sweep import sweep
from embedstore.message_log import MessageLog, SilentMessageLog, format_duration, logger
from embedstore.option_names import format_option
from embedstore.paths import PathLike
from embedstore.store import storage
from embedstore.store.missing_codes import MissingCodesArgument
from embedstore.store.reader import Store

_FINETUNE_ONLY_SETTINGS = ("depth", "rate", "epochs", "batch", "accumulate")
_FORWARD_PASSES_PER_EPOCH = 1.6  # the cost of an epoch, with the convolutions' output cached

# Keyword arguments of `finetune`, with `epochs` for its one full phase. Without `epochs`, they are
# those of a sweep of one `head`.
_Settings = dict[str, Any]


class _Trial(NamedTuple):
    """The run of one cell of a paper's hyperparameter grid."""

    settings: _Settings
    result: RunResult


def reproduce(
    corpus: str,
    source: PathLike,
    store: PathLike,
    *,
    frozen: bool = False,
    grid: bool = False,
    dry_run: bool = False,
    errata: bool = defaults.ERRATA,
    device: str = defaults.DEVICE,
    missing: MissingCodesArgument = None,
    model: str | None = None,
    rate: float | None = None,
    epochs: int | None = None,
    pooling: str | None = None,
    layers: LayersArgument = None,
    depth: str | int | None = None,
    batch: int | None = None,
    accumulate: int | None = None,
    folds: str | int | None = None,
    seed: int | None = None,
) -> ReproduceResult:
    """Extract a corpus, run its paper's experiments, and report published and measured scores.

    Each parameter from `model` on replaces a setting of the paper. Repeating a call resumes it.

    Parameters
    ----------
    corpus : {"daic-woz", "modma"}
        The corpus, which selects the paper.
    source : str or PathLike
        The directory of the downloaded corpus.
    store : str or PathLike
        The store for the features, the runs and the report. It is created if needed.
    frozen : bool
        Train only heads on the pretrained encoder, which a laptop can finish.
    grid : bool
        Try the paper's hyperparameter grid, and select on the validation rows.
    dry_run : bool
        Only estimate the duration.
    errata : bool
        Correct the known errors of DAIC-WOZ.
    device : str
        Where torch runs: `"auto"`, `"cpu"`, `"cuda"` or `"cuda:N"`.
    missing : str, float or list, optional
        The codes that mark a missing label, such as `-999` or `"phq9=99"`; or `"none"`.
    model : str, optional
        The encoder.
    rate : float, optional
        The learning rate of the encoder and the head.
    epochs : int, optional
        The number of fine-tuning epochs.
    pooling : str, optional
        The statistic that pools a layer over time.
    layers : int, str or list, optional
        The layers that the head reads.
    depth : str or int, optional
        What is fine-tuned: `"all"`, `"transformer"`, or a number K for the top K blocks.
    batch : int, optional
        The number of segments in a batch.
    accumulate : int, optional
        The number of batches whose gradients make one optimizer step.
    folds : str or int, optional
        The number of folds, or the ratios of a single split.
    seed : int, optional
        The seed of the split and the training.

    Returns
    -------
    ReproduceResult
        The scores of each experiment and the path of the report, as `--json` prints them.

    Raises
    ------
    UsageError
        If `corpus` is unknown or an option is invalid.
    SourceError
        If `source` is not that corpus.
    ModelError
        If the encoder cannot be loaded or trained.
    StoreError
        If the store cannot be read or written.
    """
    start_time = time.perf_counter()
    notes = MessageLog()
    if corpus not in PROTOCOLS:
        raise UsageError(f"Unknown protocol {corpus!r}. Use {' or '.join(PROTOCOLS)}.")
    if grid and not frozen and folds is not None and ":" not in str(folds):
        raise UsageError(
            f"{format_option('grid', True)} needs one split, such as 8:1:1: one fold's validation "
            "speakers are another's test speakers."
        )
    protocol = PROTOCOLS[corpus]
    model = str(model or protocol.model)
    arguments = {
        "rate": rate,
        "epochs": epochs,
        "pooling": pooling,
        "layers": layers,
        "depth": depth,
        "batch": batch,
        "accumulate": accumulate,
        "folds": folds,
        "seed": seed,
    }
    overrides = {name: value for name, value in arguments.items() if value is not None}
    settings_by_title = {
        experiment.title: _list_settings(protocol, experiment, overrides, frozen=frozen, grid=grid)
        for experiment in protocol.experiments
    }
    extract_corpus = partial(
        extract,
        source,
        corpus=corpus,
        model=model,
        last_layer=-1,
        errata=errata,
        device=device,
        **protocol.extract_options,
    )

    audio_seconds = extract_corpus(dry_run=True)["audio_seconds"]
    pass_count = _estimate_forward_passes(settings_by_title)
    estimated_seconds = audio_seconds * estimate_real_time_factor(model, device) * pass_count
    notes.info(_describe_estimate(audio_seconds, estimated_seconds, frozen))
    if dry_run:
        return {"paper": protocol.paper, "estimated_seconds": estimated_seconds, "notes": [*notes]}

    extraction = cast(ExtractResult, extract_corpus(store=store))
    reader = Store(store)
    shared_settings = {
        "model": _resolve_feature_set_id(reader, model),
        "device": device,
        "missing": missing,
    }
    source_filter = f"source == `{extraction['source']}`" if len(reader.sources) > 1 else None
    experiments: list[ReproducedExperiment] = []
    ablation_tables: list[ReportTable] = []
    for experiment in protocol.experiments:
        logger.info("Running: %s", experiment.title)
        trials = [
            _Trial(settings, _run_trial(reader.path, settings | shared_settings, source_filter))
            for settings in settings_by_title[experiment.title]
        ]
        experiments += _summarize_trials(protocol, experiment, trials)
        ablation_tables += build_ablation_tables(trials[0].result)

    caveats = [
        *list_confound_warnings(experiments),
        *_list_caveats(protocol, overrides, model, frozen),
    ]
    report_path = _write_report(reader.path, corpus, experiments, caveats, ablation_tables)
    return {
        "paper": protocol.paper,
        "estimated_seconds": estimated_seconds,
        "experiments": experiments,
        "caveats": caveats,
        "report": str(report_path),
        "skipped": extraction["skipped"],
        "notes": [*notes, *extraction["notes"]],
        "seconds": time.perf_counter() - start_time,
    }


def _list_settings(
    protocol: PublishedProtocol,
    experiment: ProtocolExperiment,
    overrides: _Settings,
    *,
    frozen: bool,
    grid: bool,
) -> list[_Settings]:
    """Return the settings of each run of `experiment`: one, or one per cell of the grid."""
    settings = {**protocol.finetune_options, **overrides, **experiment.option_overrides}
    axes = {}
    if grid:
        axes = {name: values for name, values in protocol.grid.items() if name not in overrides}
    if experiment.is_finetuned and not frozen:
        cells = itertools.product(*axes.values())
        return [settings | dict(zip(axes, cell, strict=True)) for cell in cells]
    if "pooling" in axes:  # a sweep selects among poolings itself
        settings["pooling"] = ",".join(axes["pooling"])
    return [
        {name: value for name, value in settings.items() if name not in _FINETUNE_ONLY_SETTINGS}
    ]


def _estimate_forward_passes(settings_by_title: Mapping[str, Sequence[_Settings]]) -> float:
    """Estimate the cost of extraction and all runs, in forward passes over the corpus."""
    pass_count = 1.0
    for settings in itertools.chain(*settings_by_title.values()):
        if "epochs" in settings:
            fold_count = int(settings["folds"]) if str(settings["folds"]).isdecimal() else 1
            plan_count = 2 if settings.get("split") == "segment" else 1  # also speaker-disjoint
            passes_per_fold = 1 + _FORWARD_PASSES_PER_EPOCH * settings["epochs"]
            pass_count += passes_per_fold * fold_count * plan_count
    return pass_count


def _describe_estimate(audio_seconds: float, estimated_seconds: float, frozen: bool) -> str:
    text = (
        f"{format_duration(audio_seconds)} of audio: expect roughly "
        f"{format_duration(estimated_seconds)} on this machine, less what is done already."
    )
    return text if frozen else f"{text} {format_option('frozen', True)} skips the fine-tuning."


def _resolve_feature_set_id(store: Store, model: str) -> str:
    """Return the id of the feature set with all layers of `model`."""
    notes = SilentMessageLog()
    options = ExtractOptions(model=model, last_layer=-1).resolve_store_defaults(store.path, notes)
    (target,) = options.build_targets(store.path, notes)
    target.select_feature_set(store.segments["key"])
    return target.resolved_spec.id


def _run_trial(store_path: Path, settings: _Settings, source_filter: str | None) -> RunResult:
    filters = [text for text in (source_filter, settings.get("where")) if text]
    options: _Settings = settings | {"where": " and ".join(filters) or None}
    if "epochs" not in options:
        head = options.pop("head")
        return sweep(store_path, heads=head, **options)
    epochs = options.pop("epochs")
    return finetune(
        store_path, schedule=f"full:{epochs}", head_rate=options["rate"], patience=epochs, **options
    )


def _summarize_trials(
    protocol: PublishedProtocol, experiment: ProtocolExperiment, trials: Sequence[_Trial]
) -> Iterator[ReproducedExperiment]:
    """Yield the paper's split and any speaker-disjoint one, each at its own best grid cell."""

    def describe_trial(trial: _Trial) -> ReproducedExperiment:
        return {
            "title": experiment.title,
            "run": trial.result["run"],
            "folds": trial.result["folds"],
            "settings": {
                name: trial.settings[name] for name in protocol.grid if name in trial.settings
            },
            "split": trial.result["split"],
            "published": cast(dict[MetricName, float], dict(experiment.published_scores)),
            "measured": trial.result["headline"],
            "demographics": trial.result["demographics"],
            "confounds": list_confounds(trial.result),
        }

    best = min(trials, key=lambda trial: _get_best_loss(trial.result.get("phases", [])))
    yield describe_trial(best)
    best = min(
        trials, key=lambda trial: _get_best_loss(trial.result.get("speaker_disjoint_phases", []))
    )
    if "speaker_disjoint" in best.result:
        scores = best.result["speaker_disjoint"]
        yield {**describe_trial(best), "split": "speaker", "published": {}, "measured": scores}


def _get_best_loss(phases: Sequence[PhaseSummary]) -> float:
    """Return the lowest validation loss, or 0 for a sweep, which has no phases."""
    return min((phase["validation_loss"] for phase in phases), default=0)


def _list_caveats(
    protocol: PublishedProtocol, overrides: _Settings, model: str, frozen: bool
) -> list[str]:
    caveats = [*protocol.caveats, "Classes are balanced, and each speaker weighs the same."]
    changes = [f"{name} {value}" for name, value in overrides.items()]
    if model != protocol.model:
        changes.append(f"model {model}")
    if changes:
        caveats.append(f"Changed from the paper: {', '.join(changes)}.")
    if frozen:
        caveats.append("The encoder is frozen here, and the paper's is tuned.")
    return caveats


def _write_report(
    store_path: Path,
    corpus: str,
    experiments: Sequence[ReproducedExperiment],
    caveats: Sequence[str],
    ablation_tables: Sequence[ReportTable],
) -> Path:
    run_paths = [experiment["run"] for experiment in experiments]
    digest = hashlib.sha256(json.dumps(run_paths).encode()).hexdigest()[:8]
    report_path = store_path / "reports" / f"{corpus}-{digest}.html"
    html = render_reproduction_page(PROTOCOLS[corpus].paper, experiments, caveats, ablation_tables)
    storage.write_atomically(report_path, lambda path: path.write_text(html, "utf-8"))
    return report_path
