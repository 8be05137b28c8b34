"""The mel filterbank of librosa and Whisper."""

import numpy as np

from embedstore.audio import SAMPLE_RATE

WINDOW_LENGTH = 400  # samples per spectrogram window
HOP_LENGTH = 160  # samples between spectrogram windows


def build_mel_filterbank(band_count: int) -> np.ndarray:
    """Return triangular filters of equal area, as (frequency bins, band_count).

    They follow Slaney's mel scale, which is linear up to 1 kHz (15 mels) and logarithmic above.
    """
    log_step = np.log(6.4) / 27  # per mel, above 1 kHz
    mels = np.linspace(0, 15 + np.log(SAMPLE_RATE / 2000) / log_step, band_count + 2)
    edges_hz = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp(log_step * (mels - 15)))
    bin_frequencies = np.fft.rfftfreq(WINDOW_LENGTH, 1 / SAMPLE_RATE)
    filters = [
        np.interp(bin_frequencies, (lower, center, upper), (0, 2 / (upper - lower), 0))
        for lower, center, upper in zip(edges_hz, edges_hz[1:], edges_hz[2:], strict=False)
    ]
    return np.stack(filters, axis=1)
