"""Training on augmented copies, and testing on perturbed audio."""

import json
from pathlib import Path

import pytest

import embedstore
from embedstore import UsageError
from embedstore.audio.augmentation import FIXED_AUGMENTATIONS
from embedstore.heads.selection import classical_fitting
from helpers.audio import make_voice, write_audio
from helpers.cli import run_cli
from helpers.results import has_note

SWEEP_OPTIONS = {"target": "kind", "heads": "ridge", "layers": 1, "folds": 3, "repeats": 1}
SEGMENT_COUNT = 12  # in the tone corpus
EMBEDDING_WIDTH = 32  # of the tiny model


def test_augmented_copies_train_with_their_originals_and_are_never_scored(
    extract_tone_corpus, store, monkeypatch
):
    extract_tone_corpus(augment=2)
    training_sets = []
    standardize_features = classical_fitting.standardize_features

    def record_and_standardize(x, rows, weights):
        if x.shape[1] == EMBEDDING_WIDTH:  # and not a control model
            training_sets.append(rows)
        return standardize_features(x, rows, weights)

    monkeypatch.setattr(classical_fitting, "standardize_features", record_and_standardize)
    result = embedstore.sweep(store, **SWEEP_OPTIONS)
    assert training_sets
    for rows in training_sets:
        originals = rows[rows < SEGMENT_COUNT]
        copies = [*originals + SEGMENT_COUNT, *originals + 2 * SEGMENT_COUNT]
        assert len(originals) < SEGMENT_COUNT
        assert rows.tolist() == [*originals, *copies]
    assert result["headline"]["segment"]["count"] == SEGMENT_COUNT
    assert "2 augmented copies" in Path(result["report"]).read_text()

    training_sets.clear()
    result = embedstore.sweep(store, **SWEEP_OPTIONS, augment=False)
    assert max(map(max, training_sets)) < SEGMENT_COUNT
    assert "augmented cop" not in Path(result["report"]).read_text()

    neural_options = SWEEP_OPTIONS | {"heads": "linear,weighted", "layers": None}
    assert embedstore.sweep(store, **neural_options)["copies"]


def test_augmented_copies_that_cover_only_some_segments_are_not_used(
    extract_tone_corpus, store, corpus
):
    extract_tone_corpus(augment=1)
    write_audio(corpus / "s9/low.wav", make_voice("low", 9))
    extract_tone_corpus(augment=0)
    result = embedstore.sweep(store, **SWEEP_OPTIONS)
    assert result["copies"] == {"tiny": 0}
    assert has_note(result, "Leaving out augmented copies")
    with pytest.raises(UsageError, match="from 0 to 10"):
        extract_tone_corpus(augment=11)


def test_robustness_scores_the_same_models_on_perturbed_audio(
    extract_tone_corpus, store, monkeypatch
):
    extract_tone_corpus()
    # One perturbation changes nothing, and one replaces every clip with the same low voice.
    stub_perturbations = {
        "telephone": lambda waveform, _: waveform,
        "echo": lambda waveform, _: make_voice("low", 1),
    }
    monkeypatch.setattr(
        "embedstore.audio.augmentation.FIXED_AUGMENTATIONS",
        FIXED_AUGMENTATIONS | stub_perturbations,
    )
    shared_options = ("--target", "kind", "--layers", 1, "--robustness", "--json")
    for command, *options in (
        ("sweep", "--heads", "ridge", "--folds", 3),
        ("finetune", "--schedule", "head:3", "--folds", "1:1:1"),
    ):
        result = json.loads(run_cli(command, store, *options, *shared_options).stdout)
        assert list(result["robustness"]) == list(FIXED_AUGMENTATIONS)
        assert result["robustness"]["telephone"]["change"]["score"] == 0
        assert result["robustness"]["echo"]["score"] == 0.5
        assert result["robustness"]["echo"]["change"]["score"] < -0.3
        assert result["recording"]["score"] is not None
    assert len(embedstore.open(store).specs) == 1
