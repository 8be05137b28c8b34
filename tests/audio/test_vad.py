import subprocess
import sys

import numpy as np
import pytest
from conversations import is_audible, load_clip

from embedstore.audio.vad.detection import detect_speech, has_speech
from embedstore.audio.vad.silero import SileroVad
from embedstore.audio.waveform import Waveform
from helpers.audio import SAMPLE_RATE, make_noise, make_tone, make_vowel
from helpers.speech import join_with_pauses

pytestmark = pytest.mark.real_vad

# Runs in a subprocess, because importing silero_vad changes torch's thread count.
REFERENCE_SCRIPT = """
import numpy as np, silero_vad, torch
samples = torch.from_numpy(np.load("samples.npy"))
model = silero_vad.load_silero_vad(onnx=True)
np.save("expected.npy", model.audio_forward(samples[None], 16000)[0].numpy())
"""


def compute_speech_mask(samples):
    is_speech = np.zeros(len(samples), bool)
    for start, end in detect_speech(Waveform.from_samples(np.float32(samples))).intervals:
        is_speech[start:end] = True
    return is_speech


def test_silero_matches_the_reference_implementation(speech_paths_by_speaker, tmp_path):
    samples, _ = join_with_pauses(speech_paths_by_speaker["emodb-03"][:2])
    samples = samples[: 200 * 512]
    np.save(tmp_path / "samples.npy", samples)
    subprocess.run([sys.executable, "-c", REFERENCE_SCRIPT], cwd=tmp_path, check=True)
    detector = SileroVad()
    blocks = np.split(samples, [77 * 512])
    probabilities = np.concatenate([detector.process_block(block) for block in blocks])
    np.testing.assert_allclose(probabilities, np.load(tmp_path / "expected.npy"), atol=1e-3)


def test_quiet_sad_speech_is_detected(real_data_directory):
    recalls = []
    for path in sorted(real_data_directory.glob("speech/emodb/audio/?????T*.flac")):
        samples = np.pad(load_clip(path) * (10 ** (-45 / 20) / 0.05), SAMPLE_RATE)
        noise = np.random.default_rng(0).normal(0, 10 ** (-65 / 20), len(samples))
        recalls.append(compute_speech_mask(samples + noise)[is_audible(samples)].mean())
    assert len(recalls) > 50
    assert np.mean(recalls) > 0.96
    assert min(recalls) > 0.8


@pytest.mark.parametrize("frequency", [90, 130, 220])
def test_sustained_vowel_is_detected(frequency):
    samples = np.pad(make_vowel(8, frequency), SAMPLE_RATE) + make_noise(
        10, seed=1, amplitude=0.002
    )
    assert compute_speech_mask(samples)[SAMPLE_RATE:-SAMPLE_RATE].mean() > 0.95


def test_noise_and_tones_are_not_speech():
    hum = sum(make_tone(5, 100 * harmonic, amplitude=0.1 / harmonic) for harmonic in range(1, 8))
    signals = {
        "long tone": make_tone(5, 440),
        "short tone": make_tone(0.4, 200),
        "loud noise": make_noise(5),
        "quiet noise": make_noise(5, seed=1, amplitude=0.001),
        "hum": hum,
        "silence": np.zeros(SAMPLE_RATE),
    }
    for name, samples in signals.items():
        assert not has_speech(Waveform.from_samples(np.float32(samples))), name
