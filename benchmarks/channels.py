"""Simulated recording channels, which share no code or method with embedstore's augmentation.

Each channel takes 16 kHz samples and a random generator, and returns the degraded samples.
"""

import io
import itertools
import wave

import av
import numpy as np
from scipy import signal

from embedstore.audio import decoding

SAMPLE_RATE = 16_000
_SPEED_OF_SOUND = 343  # m/s


def read_waveform(file):
    """Return the float64 samples of a mono `file`, which is a path or a binary file object."""
    with file if hasattr(file, "read") else open(file, "rb") as stream:
        (waveform,) = decoding.decode_audio(stream).values()
    return waveform.read([(0, waveform.sample_count)]).astype(float)


def write_wav(path, samples):
    """Write mono 16-bit PCM, scaling `samples` down if they would clip."""
    path.parent.mkdir(parents=True, exist_ok=True)
    pcm = np.round(samples * 32767 / max(np.abs(samples).max(), 1)).astype("<i2")
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        file.writeframes(pcm.tobytes())


def _add_noise(samples, noise, snr_db):
    return samples + noise * samples.std() / noise.std() * 10 ** (-snr_db / 20)


def add_hiss(samples, rng):
    """Add pink noise, as a sum of sample-and-hold noises with doubling hold lengths."""
    noise = 0
    for octave in range(10):
        hold_length = 2**octave
        values = rng.normal(size=len(samples) // hold_length + 1)
        noise = noise + values.repeat(hold_length)[: len(samples)]
    return _add_noise(samples, noise, snr_db=25)


def add_hum(samples, rng):
    """Add 50 Hz mains hum with two overtones."""
    phase = 2 * np.pi * 50 * np.arange(len(samples)) / SAMPLE_RATE + rng.uniform(0, 7)
    hum = np.sin(phase) + np.sin(2 * phase) / 2 + np.sin(3 * phase) / 3
    return _add_noise(samples, hum, snr_db=30)


def apply_lowpass(samples, rng):
    return signal.sosfilt(signal.butter(8, 5500, fs=SAMPLE_RATE, output="sos"), samples)


def _transcode(samples, codec, container_format, bit_rate):
    buffer = io.BytesIO()
    with av.open(buffer, "w", container_format) as container:
        stream = container.add_stream(codec, SAMPLE_RATE, layout="mono")
        stream.codec_context.bit_rate = bit_rate
        frame = av.AudioFrame.from_ndarray(np.float32(samples)[None], "flt", "mono")
        frame.rate = SAMPLE_RATE
        container.mux(stream.encode(frame) + stream.encode())
    return read_waveform(io.BytesIO(buffer.getvalue()))


def transcode_mp3(samples, rng):
    return _transcode(samples, "libmp3lame", "mp3", bit_rate=32_000)


def transcode_opus(samples, rng):
    return _transcode(samples, "libopus", "ogg", bit_rate=16_000)


def simulate_telephone(samples, rng):
    """Keep 300 to 3,400 Hz at 8 kHz, add line noise, and quantize to 8-bit mu-law."""
    bandpass = signal.ellip(5, 0.5, 60, (300, 3400), "bandpass", fs=SAMPLE_RATE, output="sos")
    narrowband = signal.sosfilt(bandpass, samples)[::2]
    narrowband = _add_noise(narrowband, rng.normal(size=len(narrowband)), snr_db=25)
    narrowband *= 0.8 / np.abs(narrowband).max()
    quantized = np.round(127 * np.log1p(255 * np.abs(narrowband)) / np.log(256)) / 127
    return signal.resample_poly(np.sign(narrowband) * (256**quantized - 1) / 255, 2, 1)


def add_reverberation(samples, rng):
    """Simulate an empty shoebox room (RT60 of about 0.7 s) by the image-source method."""
    room_size = rng.uniform((4, 3.5, 2.5), (7, 5, 3.2))  # metres
    source, microphone = rng.uniform(0.2, 0.8, (2, 3)) * room_size
    image_indices = np.array(list(itertools.product(range(-22, 23), repeat=3)))
    images = image_indices * room_size + np.where(image_indices % 2, room_size - source, source)
    distances = np.linalg.norm(images - microphone, axis=1)
    gains = (-0.92) ** np.abs(image_indices).sum(1) / distances
    delays = np.round((distances - distances.min()) / _SPEED_OF_SOUND * SAMPLE_RATE).astype(int)
    impulse_response = np.bincount(delays, gains)
    reverberant = signal.fftconvolve(samples, impulse_response)[: len(samples)]
    return reverberant * samples.std() / reverberant.std()
