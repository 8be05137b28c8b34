"""The validation and chunking of new audio that `predict`, uploads and streams share."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from embedstore.audio.waveform import Waveform
from embedstore.embedding.encoding import EncodeRequest
from embedstore.errors import AudioError
from embedstore.segmentation import preparation
from embedstore.segmentation.preparation import prepare_segment
from embedstore.segmentation.recipe import SegmentationRecipe
from helpers.audio import make_noise

MODEL = SimpleNamespace(
    architecture=SimpleNamespace(min_samples=400),
    context_samples=16_000,
    count_chunks=lambda sample_count: -(-sample_count // 16_000),
)
REQUESTS = [EncodeRequest(MODEL, frozenset({"pooled"}), 0)]
RECIPE = SegmentationRecipe(
    corpus="manifest",
    window=None,
    hop=None,
    join=None,
    needs_turns=False,
    seconds=1.0,
    tasks={},
    channels=None,
    track=None,
    is_whole=False,
    shortest=None,
    longest=None,
)


@pytest.fixture
def waveform():
    return Waveform.from_samples(make_noise(2))


def test_a_segment_is_clamped_and_split_by_the_context(waveform):
    segment = prepare_segment(waveform, [(8000, None)], "key", REQUESTS, None)
    assert segment.spans == [(8000, 32_000)]
    assert [len(chunk.waveform) for chunk in segment.chunks] == [12_000, 12_000]


def test_a_duration_that_training_excluded_is_rejected(waveform):
    with pytest.raises(AudioError, match=r"longer than 1\.5 s"):
        prepare_segment(waveform, [(0, None)], "key", REQUESTS, replace(RECIPE, longest=1.5))


def test_speech_is_detected_once_for_each_recording_and_only_if_required(waveform, monkeypatch):
    checked_waveforms = []

    def record_and_reject(checked_waveform):
        checked_waveforms.append(checked_waveform)
        return False

    monkeypatch.setattr(preparation, "has_speech", record_and_reject)
    for recipe in (None, RECIPE, replace(RECIPE, is_speech=True, speech=True)):
        prepare_segment(waveform, [(0, None)], "key", REQUESTS, recipe)
    assert checked_waveforms == []
    for spans in ([(0, 16_000)], [(16_000, None)]):
        with pytest.raises(AudioError, match="no speech"):
            prepare_segment(waveform, spans, "key", REQUESTS, replace(RECIPE, is_speech=True))
    assert checked_waveforms == [waveform]
