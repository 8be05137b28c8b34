"""Deterministic augmentation with synthetic reverberation, noise, band limits and compression."""

import hashlib
import io
from collections.abc import Callable

import numpy as np

from embedstore.audio import SAMPLE_RATE

RandomGenerator = np.random.Generator
Augmentation = Callable[[np.ndarray, RandomGenerator], np.ndarray]

# Part of the identity of augmented feature sets: increment it when any output here changes.
AUGMENTATION_VERSION = 1
MAX_AUGMENTATION_COUNT = 10

# Exponents of the noise spectrum, whose power is proportional to 1 / frequency ** exponent.
_WHITE_NOISE = 0
_PINK_NOISE = 1
_BROWN_NOISE = 2

FIXED_AUGMENTATIONS: dict[str, Augmentation] = {
    "telephone": lambda samples, rng: _apply_bandpass(samples, low_hz=300, high_hz=3400),
    "echo": lambda samples, rng: _add_reverberation(samples, rng, rt60_seconds=0.6, drr_db=0),
    "noise": lambda samples, rng: _add_noise(samples, rng, snr_db=15, exponent=_PINK_NOISE),
    "compression": lambda samples, rng: _apply_opus_codec(samples, bit_rate=12_000),
}


def augment_waveform(waveform: np.ndarray, name: str, key: str) -> np.ndarray:
    """Return an augmented float32 copy of `waveform`, seeded by `name` and the segment's `key`.

    `name` is a key of FIXED_AUGMENTATIONS, or the number of a random augmentation.
    """
    rng = np.random.default_rng(list(hashlib.sha256(f"{name}|{key}".encode()).digest()))
    centered = (waveform - waveform.mean()).astype(np.float32)
    if name in FIXED_AUGMENTATIONS:
        return FIXED_AUGMENTATIONS[name](centered, rng).astype(np.float32)
    # Consecutive numbers alternate between the two chains. Applying both to every copy is less
    # effective in training.
    is_room = (int(name) + hashlib.sha256(key.encode()).digest()[0]) % 2 == 0
    augmented = _simulate_room(centered, rng) if is_room else _simulate_transmission(centered, rng)
    gain_db = rng.uniform(-10, 5)
    return (augmented * 10 ** (gain_db / 20)).astype(np.float32)


def _simulate_room(samples: np.ndarray, rng: RandomGenerator) -> np.ndarray:
    samples = _add_reverberation(
        samples, rng, rt60_seconds=rng.uniform(0.2, 1), drr_db=rng.uniform(-15, 5)
    )
    if rng.random() < 0.4:
        samples = _add_noise(
            samples, rng, snr_db=rng.uniform(15, 40), exponent=_draw_noise_exponent(rng)
        )
    if rng.random() < 0.2:
        samples = _apply_wideband_filter(samples, rng)
    return samples


def _simulate_transmission(samples: np.ndarray, rng: RandomGenerator) -> np.ndarray:
    if rng.random() < 0.6:
        samples = _add_noise(
            samples, rng, snr_db=rng.uniform(10, 35), exponent=_draw_noise_exponent(rng)
        )
    if rng.random() < 0.7:  # narrowband telephony
        samples = _apply_bandpass(samples, rng.uniform(150, 400), rng.uniform(3000, 4000))
        if rng.random() < 0.5:
            samples = _add_noise(samples, rng, snr_db=rng.uniform(25, 60), exponent=_WHITE_NOISE)
    elif rng.random() < 0.5:
        samples = _apply_wideband_filter(samples, rng)
    if rng.random() < 0.4:
        samples = _apply_opus_codec(samples, bit_rate=int(rng.uniform(8_000, 32_000)))
    return samples


def _draw_noise_exponent(rng: RandomGenerator) -> float:
    return rng.uniform(_WHITE_NOISE, _BROWN_NOISE)


def _apply_wideband_filter(samples: np.ndarray, rng: RandomGenerator) -> np.ndarray:
    return _apply_bandpass(samples, rng.uniform(20, 200), rng.uniform(4000, 7500))


def _add_reverberation(
    samples: np.ndarray, rng: RandomGenerator, rt60_seconds: float, drr_db: float
) -> np.ndarray:
    """Convolve with a random impulse response whose direct-to-reverberant ratio is `drr_db`."""
    from scipy.fft import irfft, next_fast_len, rfft

    times = np.arange(int(rt60_seconds * SAMPLE_RATE)) / SAMPLE_RATE
    response = rng.standard_normal(len(times), np.float32) * 10 ** (-3 * times / rt60_seconds)
    response[: SAMPLE_RATE // 250] = 0  # the nearest wall is over half a metre away
    response *= 10 ** (-drr_db / 20) / np.linalg.norm(response)
    response[0] = 1
    fft_length = next_fast_len(len(samples) + len(response), real=True)
    spectrum = rfft(samples, fft_length) * rfft(response.astype(np.float32), fft_length)
    reverberant = irfft(spectrum, fft_length)[: len(samples)]
    return reverberant * (samples.std() / max(reverberant.std(), 1e-12))


def _add_noise(
    samples: np.ndarray, rng: RandomGenerator, snr_db: float, exponent: float
) -> np.ndarray:
    white_noise = rng.standard_normal(len(samples), np.float32)
    noise = _apply_filter(white_noise, lambda hertz: np.maximum(hertz, 50) ** (-exponent / 2))
    return samples + noise * (samples.std() / noise.std() * 10 ** (-snr_db / 20))


def _apply_bandpass(samples: np.ndarray, low_hz: float, high_hz: float) -> np.ndarray:
    def compute_gain(hertz: np.ndarray) -> np.ndarray:
        return ((1 + (low_hz / (hertz + 1)) ** 8) * (1 + (hertz / high_hz) ** 24)) ** -0.5

    return _apply_filter(samples, compute_gain)


def _apply_filter(
    samples: np.ndarray, compute_gain: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Apply a zero-phase filter. `compute_gain` maps frequencies in Hz to amplitude gains."""
    from scipy.fft import irfft, next_fast_len, rfft, rfftfreq

    fft_length = next_fast_len(len(samples) + SAMPLE_RATE // 10, real=True)
    gains = compute_gain(rfftfreq(fft_length, 1 / SAMPLE_RATE)).astype(np.float32)
    return irfft(rfft(samples, fft_length) * gains, fft_length)[: len(samples)]


def _apply_opus_codec(samples: np.ndarray, bit_rate: int) -> np.ndarray:
    """Encode and decode with Opus, the codec of video calls."""
    import av

    from embedstore.audio.decoding import decode_audio

    scale = 0.5 / max(np.abs(samples).max(), 1e-12)
    frame = av.AudioFrame.from_ndarray((samples * scale).astype(np.float32)[None], "flt", "mono")
    frame.sample_rate = SAMPLE_RATE
    file = io.BytesIO()
    with av.open(file, "w", "ogg") as container:
        stream = container.add_stream(
            "libopus", SAMPLE_RATE, {"compression_level": "0"}, layout="mono"
        )
        stream.codec_context.bit_rate = bit_rate
        container.mux([*stream.encode(frame), *stream.encode()])
    (waveform,) = decode_audio(file).values()
    decoded = waveform.read([(0, min(waveform.sample_count, len(samples)))])
    return np.pad(decoded, (0, len(samples) - len(decoded))) / scale
