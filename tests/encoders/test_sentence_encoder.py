"""The text model matches its library, reads all of a long text, and runs no repository's code."""

import json
import sys

import numpy as np
import pytest

from embedstore import defaults
from embedstore.encoders.sentence_encoder import SentenceEncoder, find_text_checkpoint
from embedstore.errors import ModelError
from helpers.files import write_file

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def encoder():
    return SentenceEncoder(find_text_checkpoint("text"), "cpu")


def test_vectors_equal_those_of_the_library(encoder):
    from sentence_transformers import SentenceTransformer

    texts = ["I could not sleep.", "yes"]
    expected = SentenceTransformer(defaults.TEXT_MODEL, device="cpu").encode(texts)
    np.testing.assert_allclose(encoder.encode_texts(texts).vectors, expected, atol=1e-6)


@pytest.mark.parametrize("filler", ["the weather ", "天气", "a."])
def test_the_end_of_a_long_text_changes_its_vector(encoder, filler):
    embeddings = encoder.encode_texts([filler * 140 + end for end in ("I am sad", "I am glad")])
    assert embeddings.split_count == 2
    assert np.abs(np.diff(embeddings.vectors, axis=0)).max() > 1e-4


def test_code_in_a_models_directory_is_not_run(tmp_path):
    write_file(tmp_path / "model.safetensors", "")
    write_file(tmp_path / "custom.py", f"open({str(tmp_path / 'ran')!r}, 'w')\nclass Module: pass")
    modules = [{"idx": 0, "name": "0", "path": "", "type": "custom.Module"}]
    write_file(tmp_path / "modules.json", json.dumps(modules))
    with pytest.raises(ModelError, match="never run"):
        SentenceEncoder(find_text_checkpoint(f"text:{tmp_path}"), "cpu")
    assert not (tmp_path / "ran").exists()


def test_a_missing_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(ModelError, match=r"\[text\]"):
        SentenceEncoder(find_text_checkpoint("text"), "cpu")
