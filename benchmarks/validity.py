"""The recording-condition check, augmentation and encoder ensembles, on real speech."""

from collections import Counter
from functools import partial
from pathlib import Path

import channels
import numpy as np
import pandas as pd
from timing import MODEL, get_speech_directory, report_figure, run_steps, time_interleaved

import embedstore
from embedstore.audio.conditions import measure_conditions
from embedstore.audio.waveform import Waveform
from embedstore.heads.runs.saved_model import load_model
from embedstore.segmentation.preparation import SegmentEmbeddings
from embedstore.store.conditions import write_conditions

SEED_COUNT = 20
CONFOUND_CHANNELS = {
    "hiss": channels.add_hiss,
    "hum": channels.add_hum,
    "lowpass": channels.apply_lowpass,
    "mp3": channels.transcode_mp3,
    "opus": channels.transcode_opus,
    "reverberation": channels.add_reverberation,
}
TEST_CHANNELS = {"telephone": channels.simulate_telephone, "room": channels.add_reverberation}
RIDGE_OPTIONS = {"heads": "ridge", "pooling": "mean+std"}


def get_manifest_path(corpus):
    return get_speech_directory() / corpus / "labels.csv"


def read_corpus(corpus):
    """Return the manifest of `corpus`, and each row's waveform."""
    manifest_path = get_manifest_path(corpus)
    table = pd.read_csv(manifest_path, dtype={"speaker": str})
    return table, [channels.read_waveform(manifest_path.parent / path) for path in table["path"]]


def write_corpus_versions(directory, corpus, channels_by_name):
    """Write `corpus` as WAV files, unchanged and through each channel, and return their manifest.

    The column `version` is "clean" or the channel's name.
    """
    table, waveforms = read_corpus(corpus)
    rng = np.random.default_rng(0)
    manifests = []
    for name, apply_channel in {"clean": lambda samples, _: samples, **channels_by_name}.items():
        paths = [directory / name / f"{index}.wav" for index in range(len(waveforms))]
        for path, waveform in zip(paths, waveforms, strict=True):
            channels.write_wav(path, apply_channel(waveform, rng))
        manifests.append(table.assign(path=list(map(str, paths)), version=name))
    return pd.concat(manifests, ignore_index=True)


def _report_warning_rate(title, store, target, where, seed_count, is_confounded=False):
    """Report the fraction of sweeps that warn that the recording conditions explain the score.

    "{seed}" in `target` and `where` is replaced by each sweep's seed.
    """
    results = [
        embedstore.sweep(
            store,
            target=target.format(seed=seed),
            where=where.format(seed=seed) if where else None,
            seed=seed,
            layers="0:3",
            **RIDGE_OPTIONS,
        )
        for seed in range(seed_count)
    ]
    headline_uar = np.mean([result["headline"][result["level"]]["uar"] for result in results])
    conditions_uar = np.mean([result["recording"]["score"] for result in results])
    warning_rate = np.mean([result["recording"]["explains"] for result in results])
    label = f"{title} (headline {headline_uar:.2f}, conditions {conditions_uar:.2f})"
    if is_confounded:
        report_figure(label, warning_rate, 0.95, "")
        causes = [cause for result in results for cause in result["recording"].get("differs", [])]
        print(f"  causes named in {seed_count} sweeps: {dict(Counter(causes))}")
    else:
        report_figure(label, warning_rate, 0.05, "", at_most=True)


def measure_confound_detection(directory):
    """Use the default candidate of a sweep, on wav2vec2's first layers, as the headline model."""
    table = write_corpus_versions(directory, "speechocean", CONFOUND_CHANNELS)
    store = directory / "store"
    embedstore.extract(table, store, model=MODEL, last_layer=3)
    labels = table[["speaker"]].drop_duplicates()
    for seed in range(SEED_COUNT):
        labels[f"random{seed}"] = np.random.default_rng(seed).integers(0, 2, len(labels))
    embedstore.label(store, labels)

    target = "random{seed}"
    is_clean = "version == clean"
    for name in CONFOUND_CHANNELS:
        where = f"({target} == 0 and {is_clean}) or ({target} == 1 and version == {name})"
        title = f"Detection rate: {name} in one class"
        _report_warning_rate(title, store, target, where, SEED_COUNT, is_confounded=True)
    _report_warning_rate(
        "False positive rate on random labels", store, target, is_clean, SEED_COUNT
    )
    _report_warning_rate("  on speechocean's gender", store, "gender", is_clean, SEED_COUNT)

    store = directory / "emodb"
    embedstore.extract(get_manifest_path("emodb"), store, model=MODEL, last_layer=3)
    _report_warning_rate("  on EmoDB's emotions, 5 seeds", store, "emotion", None, seed_count=5)


def _store_conditions(store, waveforms):
    conditions_by_key = {
        f"{index:032x}": measure_conditions(Waveform.from_samples(samples), [(0, len(samples))])
        for index, samples in enumerate(waveforms)
    }
    write_conditions(store, conditions_by_key, "zarr")


def measure_conditions_overhead(directory):
    """Time the recording conditions separately, because they cost less than the timing noise."""
    _, waveforms = read_corpus("emodb")
    waveforms = [np.float32(samples) for samples in waveforms]
    for model in (MODEL, "whisper-base"):
        store = directory / model.replace("/", "-")
        embedstore.embed(waveforms[0], model=model)  # loads the model
        total_seconds = embedstore.extract(get_manifest_path("emodb"), store, model=model)[
            "seconds"
        ]
        seconds = time_interleaved({"conditions": partial(_store_conditions, store, waveforms)})
        label = f"Recording conditions: fraction of the time to extract EmoDB with {model}"
        report_figure(label, 100 * seconds["conditions"] / total_seconds, 3, "%", at_most=True)


def _compute_uar_by_version(train_store, test_store, speaker_pairs, **train_options):
    """Predict each pair of speakers with a model trained on the others, and pool the results."""
    store = embedstore.open(test_store)
    tested_rows = []
    for pair in speaker_pairs:
        where = f"speaker not in ({', '.join(pair)})"
        result = embedstore.train(
            train_store, target="emotion", where=where, repeats=1, **train_options
        )
        model = load_model(Path(result["run"]))
        rows = store.segments[store.segments["speaker"].isin(pair)]
        values = model.predict_values([SegmentEmbeddings(store.features(), rows.index.to_numpy())])
        predicted = np.array(model.target.classes)[values.argmax(1)]
        tested_rows.append(rows.assign(is_correct=rows["emotion"] == predicted))
    recalls = pd.concat(tested_rows).groupby(["version", "emotion"])["is_correct"].mean()
    return recalls.groupby("version").mean()


def _report_augmentation(directory, title, model, last_layer, repeat_count, **train_options):
    """Train on clean EmoDB with and without augmentation, and test on each of TEST_CHANNELS.

    Each repeat splits the ten speakers into five different test pairs.
    """
    table = write_corpus_versions(directory, "emodb", TEST_CHANNELS)
    train_store = directory / f"train-{last_layer}"
    test_store = directory / f"test-{last_layer}"
    clean_table = table[table["version"] == "clean"]
    embedstore.extract(clean_table, train_store, model=model, last_layer=last_layer, augment=2)
    embedstore.extract(table, test_store, model=model, last_layer=last_layer)
    speakers = sorted(set(table["speaker"]))
    orders = [np.random.default_rng(seed).permutation(speakers) for seed in range(repeat_count)]
    speaker_pairs = np.reshape(orders, (-1, 2))
    evaluate = partial(
        _compute_uar_by_version, train_store, test_store, speaker_pairs, **train_options
    )
    baseline = evaluate(augment=False)
    augmented = evaluate(augment=True)

    scores = f"{baseline['clean']:.3f} without augmentation, {augmented['clean']:.3f} with"
    points_lost = 100 * (baseline["clean"] - augmented["clean"])
    report_figure(
        f"{title}. Clean speech ({scores}): UAR points lost", points_lost, 1, "", at_most=True
    )
    for name in TEST_CHANNELS:
        scores = f"{baseline[name]:.3f} without, {augmented[name]:.3f} with"
        fraction = (baseline["clean"] - augmented[name]) / (baseline["clean"] - baseline[name])
        label = f"  {name} ({scores}): fraction of the UAR loss that remains"
        report_figure(label, fraction, 0.5, "", at_most=True)


def measure_ridge_augmentation(directory):
    """Use ridge on the concatenated layers, which is fast enough for three repeats."""
    for model, last_layer in (("whisper-base", 5), (MODEL, 4)):
        title = f"{model}, ridge on layers 0 to {last_layer}"
        options = RIDGE_OPTIONS | {"layers": f"0:{last_layer}"}
        _report_augmentation(directory, title, model, last_layer, repeat_count=3, **options)


def measure_default_augmentation(directory):
    title = "whisper-base, the default `train`"
    _report_augmentation(directory, title, "whisper-base", last_layer=6, repeat_count=1)


def measure_encoder_ensemble(directory):
    for corpus, target in (("emodb", "emotion"), ("speechocean", "age")):
        store = directory / corpus
        embedstore.extract(get_manifest_path(corpus), store, model=[MODEL, "whisper-base"])
        result = embedstore.sweep(store, target=target)
        wav2vec2, whisper, ensemble = (row["score"] for row in result["feature_sets"])
        metric = result["metric"]
        gain = (
            ensemble - max(wav2vec2, whisper)
            if metric == "uar"
            else min(wav2vec2, whisper) - ensemble
        )
        scores = f"wav2vec2 {wav2vec2:.3f}, Whisper {whisper:.3f}, both {ensemble:.3f}"
        label = f"{corpus}'s {target}, {metric.upper()} ({scores}): gain of the ensemble"
        report_figure(label, gain, 0, "")


if __name__ == "__main__":
    run_steps(
        {
            "recording": measure_confound_detection,
            "cost": measure_conditions_overhead,
            "augment": measure_ridge_augmentation,
            "augment_default": measure_default_augmentation,
            "fusion": measure_encoder_ensemble,
        }
    )
