"""Kaldi's log mel filterbank features, with its default settings and no dither."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from embedstore.audio import SAMPLE_RATE
from embedstore.encoders.mel import HOP_LENGTH, WINDOW_LENGTH
from embedstore.encoders.nn.packing import PackedLayout, copy_to_device, gather_rows

BAND_COUNT = 80
_FFT_SIZE = 512
_PREEMPHASIS = 0.97
_MIN_FREQUENCY_HZ = 20
_POVEY_EXPONENT = 0.85  # of a Hann window


class KaldiFilterbank(nn.Module):
    """Computes all clips at once on the module's device, which torchaudio's function cannot."""

    window: Tensor
    filters: Tensor

    def __init__(self) -> None:
        super().__init__()
        window = torch.hann_window(WINDOW_LENGTH, periodic=False) ** _POVEY_EXPONENT
        self.register_buffer("window", window)
        self.register_buffer("filters", torch.from_numpy(_build_filters()).float())

    def forward(self, waveforms: Sequence[np.ndarray]) -> tuple[Tensor, PackedLayout]:
        """Return (10 ms frames of all clips, bands) less each clip's mean, and the layout."""
        device = self.window.device
        sample_counts = np.array([len(waveform) for waveform in waveforms])
        layout = PackedLayout((sample_counts - WINDOW_LENGTH) // HOP_LENGTH + 1, device)
        clip_starts = np.cumsum(sample_counts) - sample_counts
        frame_starts = clip_starts[layout.sequence_ids] + layout.position_ids * HOP_LENGTH
        signal = copy_to_device(np.concatenate(waveforms), device)
        frames = gather_rows(signal.unfold(0, WINDOW_LENGTH, 1), frame_starts)

        frames -= frames.mean(1, keepdim=True)
        frames -= _PREEMPHASIS * torch.cat([frames[:, :1], frames[:, :-1]], 1)
        spectrum = torch.fft.rfft(frames * self.window, _FFT_SIZE)
        power = spectrum.real.square().addcmul_(spectrum.imag, spectrum.imag)
        features = (power @ self.filters).clamp_(min=torch.finfo(torch.float32).eps).log_()
        means = layout.reduce_sequences(features, "mean")
        return features - means.index_select(0, layout.device_sequence_ids), layout


def _build_filters() -> np.ndarray:
    """Return (frequency bins, bands): triangles of height 1, evenly spaced on HTK's mel scale."""

    def convert_to_mel(frequencies: np.ndarray) -> np.ndarray:
        return 1127 * np.log1p(frequencies / 700)

    min_mel, max_mel = convert_to_mel(np.array([_MIN_FREQUENCY_HZ, SAMPLE_RATE / 2]))
    edges, spacing = np.linspace(min_mel, max_mel, BAND_COUNT + 2, retstep=True)
    bin_mels = convert_to_mel(np.fft.rfftfreq(_FFT_SIZE, 1 / SAMPLE_RATE))
    return np.maximum(1 - np.abs(bin_mels[:, None] - edges[1:-1]) / spacing, 0)
