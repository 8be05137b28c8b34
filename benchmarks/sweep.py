"""Sweeps of real speech and of synthetic vectors, compared with scikit-learn and torch loops.

The steps `small`, `default` and `ridge` measure the speed targets, in about ten minutes.
"""

import shutil
from functools import partial

import numpy as np
import pandas as pd
import torch
from joblib import Parallel, delayed
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from store import make_narrow_store
from synthetic import add_conditions, make_speaker_vectors, write_store
from timing import (
    MODEL,
    get_speech_directory,
    measure_command,
    report_figure,
    run_steps,
    time_interleaved,
)
from torch import nn

import embedstore
from embedstore.heads.evaluation.dataset import build_labeled_dataset
from embedstore.heads.evaluation.splits import build_cv_plan
from embedstore.heads.models import forest, knn, linear, networks, svm
from embedstore.heads.models.batched_training import OptimizerConfig
from embedstore.heads.models.inputs import HeadInput, load_head_input
from embedstore.heads.models.registry import EPOCH_GRID
from embedstore.heads.selection.fitting import Candidate, HeadFitter
from embedstore.message_log import MessageLog

SEGMENT_COUNT = 6545
SPEAKER_COUNT = 189
RANDOM_LABEL_SEED_COUNT = 8


def make_study_store(path, scale=1):
    """Write a store of `scale` times DAIC-WOZ's size, with the label `depressed`."""
    segment_count = scale * SEGMENT_COUNT
    speaker_count = scale * SPEAKER_COUNT
    speakers = np.arange(segment_count) * speaker_count // segment_count
    depressed = (np.random.default_rng(0).random(speaker_count) < 0.3).astype(int)[speakers]
    table = pd.DataFrame({"speaker": speakers, "depressed": depressed})
    return add_conditions(write_store(path, table, make_speaker_vectors(speakers, depressed)))


def _iter_sklearn_predictions(head, train_x, train_y, sample_weights, test_x):
    """Yield the classes that scikit-learn predicts for `test_x`, for each setting of `head`."""
    dim = train_x.shape[1]

    def fit_and_predict(model):
        return model.fit(train_x, train_y, sample_weight=sample_weights).predict(test_x)

    match head:
        case "svm":
            for c in svm.C_GRID:
                yield fit_and_predict(SVC(C=c, gamma=1 / dim))
        case "logistic":
            for c in linear.LOGISTIC_C_GRID:
                yield fit_and_predict(LogisticRegression(alpha=dim / c, max_iter=1000))
        case "forest":
            model = RandomForestClassifier(
                **forest.FOREST_HYPERPARAMETERS,
                max_samples=forest.MAX_SAMPLES_PER_TREE,
                random_state=0,
            )
            yield fit_and_predict(model)
        case "lda":
            for shrinkage in linear.LDA_SHRINKAGE_GRID:
                model = LinearDiscriminantAnalysis("lsqr", shrinkage=shrinkage, priors=[0.5, 0.5])
                yield model.fit(train_x, train_y).predict(test_x)
        case "knn":
            votes = (2 * train_y - 1) * sample_weights
            for k in knn.K_GRID:
                model = NearestNeighbors(n_neighbors=k).fit(train_x)
                yield votes[model.kneighbors(test_x, return_distance=False)].sum(1) > 0


def predict_with_sklearn(heads, x, y, sample_weights, fit):
    """Return the (settings of all `heads`, scored rows) classes that scikit-learn predicts."""
    scaler = StandardScaler().fit(x[fit.train_rows], sample_weight=sample_weights)
    train_x = scaler.transform(x[fit.train_rows])
    train_y = y[fit.train_rows]
    test_x = scaler.transform(x[fit.scored_rows])
    predictions = []
    for head in heads:
        predictions += _iter_sklearn_predictions(head, train_x, train_y, sample_weights, test_x)
    return np.array(predictions)


def predict_with_torch(head, config, x, y, sample_weights, fit):
    """Train one head with embedstore's step count and batch size, without DataLoader overhead."""
    inputs = torch.from_numpy(StandardScaler().fit(x[fit.train_rows]).transform(x))
    targets = torch.from_numpy(y)
    dim = x.shape[1]
    hidden_layers = []
    if head == "mlp":
        hidden_layers = [nn.Linear(dim, networks.MLP_HIDDEN_SIZE), nn.ReLU()]
        dim = networks.MLP_HIDDEN_SIZE
    model = nn.Sequential(*hidden_layers, nn.Dropout(0.1), nn.Linear(dim, 2))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    step_count = max(EPOCH_GRID) * config.steps_per_epoch
    batches = np.random.default_rng(0).choice(
        fit.train_rows, (step_count, config.batch_size), p=sample_weights / sample_weights.sum()
    )
    for rows in torch.from_numpy(batches):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs[rows]), targets[rows]).backward()
        optimizer.step()
    return model.eval()(inputs[fit.scored_rows]).argmax(1)


class NestedFits:
    """The 15 nested fits of a 5-fold sweep. All 13 layers cost the same, so few are timed."""

    def __init__(self, directory):
        store = embedstore.open(make_study_store(directory))
        self.features = store.features()
        self.dataset = build_labeled_dataset(store.segments, "depressed", MessageLog())
        plan = build_cv_plan(self.dataset, "speaker", 5, 0, MessageLog())
        self.fits = [fit for fit in plan.fits if len(fit.scored_rows)]
        load_input = partial(
            load_head_input, features=self.features, positions=self.dataset.store_indices
        )
        self.fitter = HeadFitter(self.dataset, load_input, seed=0, device="cpu")

    def run_embedstore(self, heads, layers):
        """Return what `run_sklearn` does, from embedstore's heads."""
        head_inputs = [HeadInput("", (layer,)) for layer in layers]
        scores = self.fitter.fit_and_score(
            {Candidate(head_input, head): self.fits for head_input in head_inputs for head in heads}
        )
        predictions = []
        for head_input in head_inputs:
            scores_by_head = [scores[Candidate(head_input, head)] for head in heads]
            for fit_scores in zip(*scores_by_head, strict=True):
                predictions.append(np.concatenate(fit_scores).argmax(2))
        return predictions

    def run_sklearn(self, heads, layers):
        """Return the (settings, scored rows) predicted classes of each fit on each layer."""
        return Parallel(n_jobs=-1)(
            delayed(predict_with_sklearn)(heads, *job) for job in self._iter_jobs(layers)
        )

    def run_torch(self, head, layers):
        config = OptimizerConfig.from_row_count(len(self.dataset) * 4 // 5)
        return [predict_with_torch(head, config, *job) for job in self._iter_jobs(layers)]

    def _iter_jobs(self, layers):
        for layer in layers:
            x = self.features.pooled(layer)
            for fit in self.fits:
                yield x, self.dataset.y, self.dataset.compute_sample_weights(fit.train_rows), fit


def _compare_with_sklearn(fits, heads, layers, target_speedup):
    predicted = []
    expected = []
    seconds = time_interleaved(
        {
            "embedstore": lambda: predicted.extend(fits.run_embedstore(heads, layers)),
            "sklearn": lambda: expected.extend(fits.run_sklearn(heads, layers)),
        },
        rounds=1,
    )
    speedup = seconds["sklearn"] / seconds["embedstore"]
    report_figure(f"{', '.join(heads)}: speedup over scikit-learn", speedup, target_speedup)
    agreement = (np.hstack(predicted) == np.hstack(expected)).mean()
    report_figure("  fraction of identical predictions", agreement, unit="")


def measure_classical_heads(directory):
    fits = NestedFits(directory)
    _compare_with_sklearn(fits, ["svm", "lda", "knn", "logistic"], layers=[3, 9], target_speedup=4)
    _compare_with_sklearn(fits, ["forest"], layers=[6], target_speedup=1)


def measure_neural_heads(directory):
    fits = NestedFits(directory)
    for head, layers in (("linear", [3, 9]), ("mlp", [6])):
        seconds = time_interleaved(
            {
                "torch": partial(fits.run_torch, head, layers),
                "embedstore": partial(fits.run_embedstore, [head], layers),
            },
            rounds=2,
        )
        speedup = seconds["torch"] / seconds["embedstore"]
        report_figure(f"{head}: speedup over training one head at a time", speedup, 5)


def _run_new_sweep(store, *arguments):
    shutil.rmtree(store / "runs", ignore_errors=True)
    return measure_command("sweep", store, *arguments)


def measure_small_sweep(directory):
    manifest = get_speech_directory() / "speechocean/labels.csv"
    measure_command("extract", manifest, directory, "--model", MODEL)
    run_sweep = partial(_run_new_sweep, directory, "--target", "gender")
    seconds = time_interleaved(
        {"default": run_sweep, "ridge": partial(run_sweep, "--heads", "ridge", "--layers", 6)},
        rounds=2,
    )
    label = (
        f"speechocean, the default sweep ({seconds['default']:.0f} s): time over that of one ridge "
        f"({seconds['ridge']:.1f} s)"
    )
    report_figure(label, seconds["default"] / seconds["ridge"], 5, at_most=True)


def measure_ridge_sweep(directory):
    """Compare one ridge with scikit-learn's nested search, as `interfaces.py stored` does."""
    # Imported here, because importing it loads a model.
    from interfaces import SEGMENT_COUNTS, compare_store_feature, write_bare_files

    for segment_count in SEGMENT_COUNTS:
        store, _ = make_narrow_store(directory, segment_count)
        bare_directory = directory / f"bare-{segment_count}"
        write_bare_files(store, bare_directory)
        compare_store_feature(
            store, bare_directory, "sweep", target="group", heads="ridge", layers=1
        )


def measure_default_sweep(directory):
    sweep = measure_command("sweep", make_study_store(directory), "--target", "depressed")
    label = f"The default sweep, {SEGMENT_COUNT:,} segments ({sweep.peak_gb:.1f} GB)"
    report_figure(label, sweep.seconds, 45, "s", at_most=True)


def measure_large_sweep(directory):
    sweep = measure_command("sweep", make_study_store(directory, scale=10), "--target", "depressed")
    label = "The default sweep of ten times the segments"
    report_figure(label, sweep.seconds, 1800, "s", at_most=True)
    report_figure("  peak memory", sweep.peak_gb, 4, "GB", at_most=True)


def _compute_sweep_uar(store, target, **options):
    return embedstore.sweep(store, target=target, **options)["headline"]["segment"]["uar"]


def measure_sweep_quality(directory):
    for corpus in ("emodb", "speechocean"):
        manifest = get_speech_directory() / corpus / "labels.csv"
        measure_command("extract", manifest, directory / corpus, "--model", MODEL)
    uar = _compute_sweep_uar(directory / "emodb", "emotion")
    report_figure("EmoDB, UAR on held-out speakers", uar, 0.93, "")

    store = directory / "speechocean"
    seeds = range(RANDOM_LABEL_SEED_COUNT)
    labels = embedstore.open(store).segments[["speaker"]].drop_duplicates()
    for seed in seeds:
        labels[f"random{seed}"] = np.random.default_rng(seed).integers(0, 2, len(labels))
    labels.to_csv(directory / "random_labels.csv", index=False)
    embedstore.label(store, directory / "random_labels.csv")
    mean_uar = np.mean([_compute_sweep_uar(store, f"random{seed}", seed=seed) for seed in seeds])
    label = (
        f"Random labels on speechocean, {len(seeds)} seeds (UAR {mean_uar:.3f}): distance from 0.5"
    )
    report_figure(label, abs(mean_uar - 0.5), 0.05, "", at_most=True)
    leaked_uar = _compute_sweep_uar(store, "random0", seed=0, split="segment")
    report_figure("  UAR of the first seed, split by segment", leaked_uar, 0.7, "")


if __name__ == "__main__":
    run_steps(
        {
            "quality": measure_sweep_quality,
            "classical": measure_classical_heads,
            "neural": measure_neural_heads,
            "small": measure_small_sweep,
            "ridge": measure_ridge_sweep,
            "default": measure_default_sweep,
            "larger": measure_large_sweep,
        }
    )
