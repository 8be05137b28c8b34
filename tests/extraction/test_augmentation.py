"""Augmented copies follow their feature set through extraction and maintenance."""

import numpy as np

import embedstore
from embedstore.store import conditions
from embedstore.store.coverage import CoverageIndex
from embedstore.store.feature_sets import list_training_augmentations
from helpers.audio import make_voice, write_audio


def read_augmented_vectors(store):
    """Return the pooled vectors of layer 1, with shape (copies, segments, dim)."""
    reader = embedstore.open(store)
    specs = list_training_augmentations(store, reader.specs[0])
    return np.array([reader.get_features_by_spec(spec).pooled(1) for spec in specs])


def test_copies_are_extended_compacted_forgotten_repaired_and_removed(
    extract_tone_corpus, store, corpus
):
    extract_tone_corpus()
    assert embedstore.info(store)["format"] == 1
    result = extract_tone_corpus(augment=2)
    assert result["encoded"] == 0
    assert result["copies"] == 24
    info = embedstore.info(store)
    assert info["format"] == 2
    assert info["segments"] == 12
    assert [feature_set["copies"] for feature_set in info["feature_sets"]] == [2]
    original_vectors = read_augmented_vectors(store)
    assert not np.allclose(*original_vectors, atol=1e-3)
    assert embedstore.export(store, store.parent / "a.npz")["segments"] == 12

    write_audio(corpus / "s9/low.wav", make_voice("low", 9))
    assert extract_tone_corpus()["copies"] == 2  # `augment` defaults to the store's count
    embedstore.compact(store, format="hdf5")
    np.testing.assert_array_equal(read_augmented_vectors(store)[:, :12], original_vectors)

    embedstore.forget(store, speaker="s0", yes=True)
    entry_counts = [
        len(CoverageIndex(path).part_indices) for path in store.glob("features/*/parts")
    ]
    assert entry_counts == [11] * 4

    spec = list_training_augmentations(store, embedstore.open(store).specs[0])[0]
    next(spec.get_parts_directory(store).glob("*.h5")).unlink()
    assert not embedstore.verify(store)["ok"]
    assert embedstore.verify(store, repair=True)["ok"]
    repaired_vectors = read_augmented_vectors(store)
    np.testing.assert_allclose(repaired_vectors[0, :10], original_vectors[0, 2:], atol=1e-4)

    embedstore.remove(store, model="tiny", yes=True)
    assert list(store.glob("features/*")) == [conditions.CONDITIONS_SPEC.get_directory(store)]


def test_new_model_gets_the_stores_copy_count(extract_tone_corpus, store, tiny_xlsr_model):
    extract_tone_corpus(augment=1)
    extract_tone_corpus(model=tiny_xlsr_model)
    result = embedstore.sweep(store, target="kind", heads="ridge", layers=1, folds=3, repeats=1)
    assert result["copies"] == {"tiny": 1, "tiny-xlsr": 1}
