from embedstore.audio.coherence import compare_waveforms
from embedstore.audio.waveform import Waveform
from helpers.audio import make_noise


def test_waveform_shorter_than_a_block_matches_nothing():
    waveform = Waveform.from_samples(make_noise(0.05))
    assert compare_waveforms(waveform, waveform, [(0, 0)]).matched_seconds == 0
