"""Synthetic waveforms, WAV encoding and pitch estimation."""

import io
import wave

import numpy as np
from scipy.signal import lfilter

SAMPLE_RATE = 16_000
VOICE_FREQUENCIES = {"low": 200, "high": 3000}  # Hz


def make_noise(seconds, seed=0, amplitude=0.2):
    """Return Gaussian noise of standard deviation `amplitude`, quantized to 16 bits."""
    samples = np.random.default_rng(seed).normal(0, amplitude, round(seconds * SAMPLE_RATE))
    return (np.round(samples.clip(-0.99, 0.99) * 32768) / 32768).astype(np.float32)


def make_tone(seconds, frequency, sample_rate=SAMPLE_RATE, amplitude=0.5):
    """Return a sine wave of `frequency` Hz."""
    phases = 2 * np.pi * frequency * np.arange(round(seconds * sample_rate)) / sample_rate
    return (amplitude * np.sin(phases)).astype(np.float32)


def make_voice(kind, seed, seconds=1.0):
    """Return a noisy tone. `kind` is "low" or "high"; `seed` shifts the frequency slightly."""
    tone = make_tone(seconds, VOICE_FREQUENCIES[kind] + 3 * seed, amplitude=0.3)
    return tone + make_noise(seconds, seed, amplitude=0.02)


def make_stereo_interview(kind, seed):
    """Return a quiet patient of `kind` on the right, and a clinician of the other on the left."""
    clinician_kind = "high" if kind == "low" else "low"
    return np.stack([make_voice(clinician_kind, seed), 0.05 * make_voice(kind, seed)], axis=1)


def make_tone_sequence(seconds, tones, seed=0):
    """Return low-level noise with a tone for each (start, end, frequency) in `tones`."""
    waveform = make_noise(seconds, seed, amplitude=0.001)
    for start, end, frequency in tones:
        offset = round(start * SAMPLE_RATE)
        tone = make_tone(end - start, frequency)
        waveform[offset : offset + len(tone)] = tone
    return waveform


def make_bursts(seconds=2, seed=0):
    """Return noise that is loud for 0.1 s of every 0.4 s, with abrupt onsets and offsets."""
    noise = make_noise(seconds, seed, amplitude=0.1)
    return np.float32(noise * np.where(np.arange(len(noise)) % 6400 < 1600, 1, 0.003))


def make_vowel(seconds, frequency, seed=0):
    """Return a sustained /a/: a pulse train with 1% pitch drift through three formant filters."""
    drift = np.random.default_rng(seed).normal(size=int(seconds * 8) + 1)
    drift = np.interp(np.arange(seconds * SAMPLE_RATE), np.arange(len(drift)) * 2000, drift)
    pitch = frequency * (1 + 0.01 * drift)
    pulses = np.diff(np.cumsum(pitch / SAMPLE_RATE) // 1, prepend=0)
    waveform = lfilter([1], [1, -0.95], pulses)
    for formant in (700, 1200, 2600):
        denominator = [1, -2 * 0.98 * np.cos(2 * np.pi * formant / SAMPLE_RATE), 0.98**2]
        waveform = lfilter([1], denominator, waveform)
    return np.float32((waveform - waveform.mean()) * 0.05 / waveform.std())


def estimate_pitch(waveform):
    """Return the frequency of the spectral peak, in Hz."""
    return np.abs(np.fft.rfft(waveform)).argmax() * SAMPLE_RATE / len(waveform)


def estimate_pitches(waveform, window_seconds=0.5):
    """Return the pitch of each consecutive window, rounded to 10 Hz."""
    windows = waveform.reshape(-1, round(window_seconds * SAMPLE_RATE))
    return [round(estimate_pitch(window), -1) for window in windows]


def encode_wav(waveform, sample_rate=SAMPLE_RATE, sample_width=2):
    """Return PCM WAV bytes. `waveform` is (frames,) or (frames, channels)."""
    integers = np.round(waveform.astype(float) * 2 ** (8 * sample_width - 1)).astype("<i4")
    sample_bytes = np.ascontiguousarray(integers).view("u1").reshape(-1, 4)[:, :sample_width]
    channel_count = 1 if waveform.ndim == 1 else waveform.shape[1]
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setparams((channel_count, sample_width, sample_rate, 0, "NONE", ""))
        file.writeframes(sample_bytes.tobytes())
    return buffer.getvalue()


def write_audio(path, waveform):
    """Write `waveform` as a 16-bit WAV file, creating parent directories, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encode_wav(waveform))
    return path
