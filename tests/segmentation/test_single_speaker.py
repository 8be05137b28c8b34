"""A recording of one speaker is trimmed, or cut into turns, like the training audio."""

from dataclasses import replace
from itertools import chain, pairwise

import numpy as np
import pytest

from embedstore.audio.vad.detection import SpeechActivity
from embedstore.audio.waveform import Waveform
from embedstore.segmentation.recipe import SegmentationRecipe, SilenceProfile
from embedstore.segmentation.silence import measure_silence
from embedstore.segmentation.single_speaker import cut_recording
from embedstore.segmentation.windows import count_dropped_tail, iter_windows
from helpers.audio import SAMPLE_RATE, make_noise
from helpers.files import REPOSITORY_ROOT
from helpers.media import decode_samples

CLIP_RECIPE = SegmentationRecipe(
    corpus="folder",
    window=None,
    hop=None,
    join=None,
    needs_turns=False,
    seconds=2,
    tasks={},
    channels=[-1],
    track=None,
    is_whole=False,
    shortest=None,
    longest=None,
    is_speech=True,
    max_seconds=4,
    silence=SilenceProfile(0.05, 0.05, 0.3, 0.3, 0.5),
)
TURN_RECIPE = replace(CLIP_RECIPE, needs_turns=True)


@pytest.fixture(scope="module")
def speech():
    """Two seconds from the middle of a synthetic sentence."""
    samples = decode_samples(REPOSITORY_ROOT / "data/clinic/interviews/p02/visit1.ogg")
    return samples[6 * SAMPLE_RATE : 8 * SAMPLE_RATE]


def make_silence(seconds, amplitude=0.0005):
    return make_noise(seconds, amplitude=amplitude)


def join_audio(*parts):
    return Waveform.from_samples(np.float32(np.concatenate(parts)))


def cut_to_seconds(waveform, recipe):
    return np.array(cut_recording(waveform, recipe)) / SAMPLE_RATE


def test_silence_like_that_of_training_is_kept(speech):
    waveform = join_audio(make_silence(0.1), speech, make_silence(0.1))
    assert cut_recording(waveform, CLIP_RECIPE) == [[(0, None)]]
    assert cut_recording(waveform, TURN_RECIPE) == [[(0, None)]]


def test_longer_silence_is_trimmed_to_the_typical_length(speech):
    waveform = join_audio(make_silence(5), speech, make_silence(2))
    np.testing.assert_allclose(cut_to_seconds(waveform, CLIP_RECIPE), [[(4.95, 7.05)]], atol=0.08)
    profile = measure_silence([join_audio(make_silence(1), speech, make_silence(0.5))])
    recipe = replace(CLIP_RECIPE, silence=profile)
    np.testing.assert_allclose(cut_to_seconds(waveform, recipe), [[(4, 7.5)]], atol=0.08)


def test_digital_silence_is_removed_exactly(speech):
    waveform = join_audio(np.zeros(33_333), make_silence(0.1), speech, np.zeros(20_000))
    assert cut_recording(waveform, CLIP_RECIPE) == [[(33_333, waveform.sample_count - 20_000)]]


def test_loud_sound_beside_the_detected_speech_is_kept(speech, monkeypatch):
    activity = SpeechActivity([(3 * SAMPLE_RATE, 4 * SAMPLE_RATE)], 0)  # it misses the second half
    monkeypatch.setattr("embedstore.segmentation.silence.detect_speech", lambda _: activity)
    door = make_noise(0.3)
    waveform = join_audio(make_silence(3), speech, make_silence(2), door, make_silence(1))
    np.testing.assert_allclose(cut_to_seconds(waveform, CLIP_RECIPE), [[(2.95, 5.05)]], atol=0.15)


def test_a_long_pause_ends_a_turn_but_not_a_joined_segment(speech):
    waveform = join_audio(speech[:24_000], make_silence(3), speech[:24_000])
    assert cut_to_seconds(waveform, TURN_RECIPE).shape == (2, 1, 2)
    assert cut_to_seconds(waveform, replace(TURN_RECIPE, join=5)).shape == (1, 2, 2)
    assert cut_recording(waveform, CLIP_RECIPE) == [[(0, None)]]


def test_speech_longer_than_any_training_turn_is_split_without_loss(speech):
    waveform = join_audio(*[speech] * 5)
    intervals = list(chain.from_iterable(cut_recording(waveform, TURN_RECIPE)))
    assert all(1 <= (end - start) / SAMPLE_RATE <= 4.1 for start, end in intervals)
    assert all(end == start for (_, end), (start, _) in pairwise(intervals))
    assert intervals[0][0] == 0
    assert intervals[-1][1] == waveform.sample_count


def test_a_split_prefers_a_pause(speech):
    waveform = join_audio(speech[:24_000], make_silence(0.7), speech, speech[:8000])
    ((_, first_end),), ((second_start, _),) = cut_to_seconds(waveform, TURN_RECIPE)
    assert 1.2 < first_end < 1.65
    assert second_start == pytest.approx(2.15, abs=0.1)


def test_the_silence_of_a_windowed_source_is_estimated_only_if_it_is_mostly_speech():
    recipe = replace(CLIP_RECIPE, window=2)
    assert recipe.estimate_silence(None) is None
    assert recipe.estimate_silence(0.6) is None
    assert recipe.estimate_silence(0.95) is not None


@pytest.mark.parametrize("hop", [3, 10, 14])
def test_a_dropped_tail_is_what_follows_the_last_window(hop):
    for length in range(11, 60):
        *_, last_window = iter_windows([(0, None)], length, 10, hop)
        ((last_start, last_end),) = last_window
        expected = max(length - max(last_end, last_start + hop), 0)
        assert count_dropped_tail([(0, None)], length, 10, hop) == expected
