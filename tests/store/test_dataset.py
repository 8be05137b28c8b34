"""Reading several layers, and the speakers, with `pooled` and `dataset`."""

import numpy as np
import pytest

import embedstore
from embedstore import UsageError
from helpers.audio import make_noise, write_audio
from helpers.datasets import make_store


@pytest.fixture(scope="module")
def features(tmp_path_factory):
    return embedstore.open(make_store(tmp_path_factory.mktemp("layers") / "store")).features()


@pytest.mark.parametrize(
    ("selection", "layers"), [([-1, 1], [3, 1]), ("1-2", [1, 2]), ("all", range(4)), ([2], [2])]
)
def test_pooled_stacks_several_layers(features, selection, layers):
    vectors, speakers = features.pooled(selection, "mean+std", [17, 2], return_speakers=True)
    expected = np.stack([features.pooled(layer, "mean+std", [17, 2]) for layer in layers], axis=1)
    np.testing.assert_array_equal(vectors, expected)
    assert speakers.tolist() == ["2", "0"]


def test_dataset_gives_several_layers_and_the_speaker(features):
    assert features.dataset([2, 1], rows=[17])[0]["features"].shape == (2, 24)
    dataset = features.dataset([2, 1], None, rows=[17, 2])
    batch = dataset.collate([dataset[0], dataset[1]])
    assert batch["speaker"] == ["2", "0"]
    assert batch["lengths"].tolist() == [4, 5]
    np.testing.assert_array_equal(batch["features"][0, :4, 1], features.frames(17, 1))


def test_unknown_speakers_are_not_returned_as_one_group(corpus, extract, store):
    write_audio(corpus / "a.wav", make_noise(1))
    extract(corpus)
    with pytest.raises(UsageError, match="have no speaker"):
        embedstore.open(store).features().pooled(1, return_speakers=True)
