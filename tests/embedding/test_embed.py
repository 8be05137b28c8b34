import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import embedstore
from embedstore import AudioError, UsageError
from helpers.audio import SAMPLE_RATE, encode_wav, make_noise, write_audio
from helpers.files import write_file
from helpers.models import compute_relative_error


@pytest.fixture
def embed(tiny_model):
    return partial(embedstore.embed, model=tiny_model)


@pytest.mark.parametrize("rate", [8000, 16_000, 44_100])
def test_arrays_tensors_and_paths_match_extract(embed, extract, corpus, store, rate):
    stereo = np.stack([make_noise(2.5 * rate / SAMPLE_RATE, seed) for seed in (1, 2)], axis=1)
    path = write_file(corpus / "a.wav", encode_wav(stereo, rate))
    extract(path, context=1)
    expected = embedstore.open(store).features().pooled(2, "mean+std")
    clips = [path, str(path), stereo, torch.tensor(stereo.T), (stereo * 32768).astype("int16")]
    embeddings = embed(clips, rate, layers=2, pooling="mean+std", context=1)
    assert embeddings.shape == (5, 1, 64)
    assert embeddings.dtype == np.float32
    for embedding in embeddings:
        assert compute_relative_error(embedding, expected) < 1e-5


def test_single_clips_and_batches_are_distinguished(embed):
    batch = np.stack([make_noise(0.5, seed) for seed in range(3)])
    expected = np.concatenate([embed(waveform) for waveform in batch])
    assert expected.shape == (3, 3, 32)
    batches = [batch, torch.tensor(batch, requires_grad=True), iter(batch), pd.Series(list(batch))]
    for audio in batches:
        assert compute_relative_error(embed(audio), expected) < 1e-5

    from_sample_list = embed(batch[0].tolist(), layers=[-1, 0])
    assert compute_relative_error(from_sample_list, expected[:1, [2, 0]]) < 1e-5
    assert compute_relative_error(embed(batch[:2], channel="right"), expected[1:2]) < 1e-5
    assert embed([]).shape == (0, 3, 32)
    with pytest.raises(UsageError, match="two clips, or one in stereo"):
        embed(batch[:2])


def test_no_pooling_returns_frames_and_their_times(embed, extract, corpus, store):
    extract(write_audio(corpus / "a.wav", make_noise(2)), frames=1, context=1)
    expected = np.float32(embedstore.open(store).features().frames(0, 1))
    ((values, times),) = embed(make_noise(2), layers=1, pooling=None, context=1)
    assert compute_relative_error(values[0], expected) < 1e-3
    assert times[[0, 1, 49, -1]] == pytest.approx([0.0125, 0.0325, 1.0125, 1.9725])


@pytest.mark.parametrize(
    ("audio", "options", "error_class", "message"),
    [
        ([make_noise(1), np.zeros(SAMPLE_RATE)], {}, AudioError, "clip 1: silent"),
        ([make_noise(1), "nowhere.wav"], {}, AudioError, "nowhere.wav.: no such file"),
        (make_noise(0.01), {}, AudioError, "too short"),
        (np.arange(SAMPLE_RATE), {}, UsageError, "no known scale"),
        ({"array": make_noise(1)}, {}, UsageError, "This dict is neither"),
        (None, {}, UsageError, "This NoneType is neither"),
        (make_noise(1), {"rate": 16}, UsageError, "samples per second"),
        (make_noise(1), {"rate": "16k"}, UsageError, "`rate` takes an integer"),
        (make_noise(1), {"layer": 1}, UsageError, "unexpected keyword argument 'layer'"),
        (make_noise(1), {"layers": 7}, UsageError, "no layer 7"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_input_is_rejected(embed, audio, options, error_class, message):
    with pytest.raises(error_class, match=message):
        embed(audio, **options)


def test_embedder_works_in_a_pickled_pipeline(tone_table, tiny_model):
    embedder = embedstore.Embedder(tiny_model, layers="0-1")
    pipeline = make_pipeline(embedder, StandardScaler(), LogisticRegression())
    pipeline = pickle.loads(pickle.dumps(pipeline))
    assert cross_val_score(pipeline, tone_table["path"], tone_table["group"], cv=2).mean() > 0.9
    assert embedder.fit_transform(tone_table[["path"]]).shape == (12, 64)
    sample_matrix = np.stack([make_noise(0.2, seed) for seed in range(2)])
    assert embedder.transform(sample_matrix).shape == (2, 64)
