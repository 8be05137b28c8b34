"""Convert in-memory audio to the waveform that a file of the same samples would decode to."""

import io
import wave
from typing import Any

import numpy as np

from embedstore.audio import SAMPLE_RATE
from embedstore.audio.spans import MIX_CHANNEL, make_missing_channel_error
from embedstore.audio.waveform import ChannelMixer, Waveform, convert_frame_to_array
from embedstore.errors import UsageError

MAX_CHANNEL_COUNT = 8
SAMPLE_RATE_RANGE = (4000, 384_000)


def to_float_samples(clip: Any) -> np.ndarray:
    """Convert `clip`, an array, tensor or list of numbers, to float32 with a full scale of 1."""
    if hasattr(clip, "detach"):
        clip = clip.detach().cpu()
        if clip.is_floating_point():
            clip = clip.float()
    try:
        samples = np.asarray(clip)
    except (ValueError, TypeError):
        samples = None
    if samples is None or samples.dtype.kind not in "fiu" or samples.ndim not in (1, 2):
        raise UsageError(
            "A clip must be a path, or an array or tensor of samples with one or two axes. This "
            f"{type(clip).__name__} is neither."
        )
    if samples.dtype.kind == "f":
        return samples.astype(np.float32, copy=False)
    if samples.dtype not in (np.uint8, np.int16, np.int32):
        raise UsageError(
            f"Samples of type {samples.dtype} have no known scale. Pass floats from -1 to 1."
        )
    full_scale = 2 ** (8 * samples.dtype.itemsize - 1)
    zero_level = full_scale if samples.dtype == np.uint8 else 0
    return (samples.astype(np.float32) - zero_level) / np.float32(full_scale)


def convert_to_waveform(samples: np.ndarray, sample_rate: int, channel: int) -> Waveform:
    """Resample `channel` of float32 `samples`. If there are two axes, the shorter is the channels.

    Raises UsageError for an implausible shape, and AudioError if `channel` does not exist.
    """
    samples = np.atleast_2d(samples) if samples.ndim == 1 else _to_channels_first(samples)
    if not 0 < len(samples) <= MAX_CHANNEL_COUNT:
        raise UsageError(
            f"A clip of shape {samples.shape} would have {len(samples)} channels, and must have "
            f"1 to {MAX_CHANNEL_COUNT}."
        )
    if channel >= len(samples):
        raise make_missing_channel_error(channel)
    if channel != MIX_CHANNEL:
        samples = samples[[channel]]
    resampled = np.stack([_resample_channel(row, sample_rate) for row in samples])
    mixer = ChannelMixer()
    waveform = Waveform.from_samples(mixer.mix_block(resampled))
    waveform.error_message = mixer.error_message
    return waveform


def encode_wav(samples: np.ndarray, sample_rate: int = SAMPLE_RATE) -> bytes:
    """Return mono `samples` as a 16-bit WAV file, attenuated if they exceed full scale."""
    scale = 32768 / np.abs(samples).max(initial=1)
    pcm = np.round(samples * scale).clip(max=32767).astype("<i2")
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setparams((1, 2, sample_rate, 0, "NONE", ""))
        file.writeframes(pcm.tobytes())
    return buffer.getvalue()


def _to_channels_first(samples: np.ndarray) -> np.ndarray:
    return samples if samples.shape[0] <= samples.shape[1] else samples.T


def _resample_channel(samples: np.ndarray, sample_rate: int) -> np.ndarray:
    if sample_rate == SAMPLE_RATE or not len(samples):
        return samples
    import av

    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples[None]), "flt", "mono")
    frame.sample_rate = sample_rate
    resampler = av.AudioResampler("flt", rate=SAMPLE_RATE)
    output_frames = resampler.resample(frame) + resampler.resample(None)
    blocks = [convert_frame_to_array(output_frame)[0] for output_frame in output_frames]
    return np.concatenate(blocks) if blocks else samples[:0]
