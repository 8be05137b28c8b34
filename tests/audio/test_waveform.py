"""A waveform gives the same samples from memory and from its file."""

import numpy as np
import pytest

from embedstore.audio import waveform as waveform_module
from embedstore.audio.waveform import Waveform

SAMPLES = np.arange(100, dtype=np.float32)


@pytest.fixture(params=[1000, 50], ids=["memory", "file"])
def waveform(request, monkeypatch, tmp_path):
    monkeypatch.setattr(waveform_module, "_MAX_IN_MEMORY_SAMPLES", request.param)
    waveform = Waveform(tmp_path)
    for block in np.split(SAMPLES.copy(), 5):
        waveform.append_samples(block)
    return waveform


@pytest.mark.parametrize("method", [Waveform.read, Waveform.get_view])
@pytest.mark.parametrize("spans", [[(0, 100)], [(15, 65)], [(70, 90), (5, 25)], []])
def test_spans_are_concatenated(waveform, method, spans):
    expected = [index for start, end in spans for index in range(start, end)]
    assert method(waveform, spans).tolist() == expected


def test_read_returns_a_copy(waveform):
    waveform.read([(0, 100)])[:] = 0
    np.testing.assert_array_equal(waveform.read([(0, 100)]), SAMPLES)


def test_view_is_read_only(waveform):
    with pytest.raises(ValueError, match="read-only"):
        waveform.get_view([(0, 100)])[:] = 0


def test_samples_can_be_appended_after_a_read(waveform):
    waveform.read([(0, 10)])
    waveform.append_samples(SAMPLES[:10])
    np.testing.assert_array_equal(waveform.read([(0, 110)]), np.r_[SAMPLES, SAMPLES[:10]])


def test_from_samples_is_independent_of_its_argument():
    samples = SAMPLES.copy()
    waveform = Waveform.from_samples(samples)
    samples[:] = 0
    np.testing.assert_array_equal(waveform.read([(0, 100)]), SAMPLES)
