"""Resemblyzer's speaker encoder (Apache 2.0), with the weights from the `resemblyzer` package.

It is a three-layer LSTM that was trained with the GE2E loss (Wan et al., 2018).
"""

import hashlib
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import nn

from embedstore.encoders.mel import HOP_LENGTH, WINDOW_LENGTH, build_mel_filterbank
from embedstore.errors import ModelError
from embedstore.paths import find_package_file

MODEL_NAME = "resemblyzer"
_EMBEDDING_DIM = 256
_MEL_BAND_COUNT = 40
_LSTM_LAYER_COUNT = 3
_TARGET_RMS = 10 ** (-26 / 20)  # the encoder is sensitive to level, so windows are normalized
# torch can read this checkpoint format only by unpickling it. Instead, the file is identified by
# its hash, and each list of tensors is read consecutively from its byte offset.
CHECKPOINT_SHA256 = "39373b86598fa3da9fcddee6142382efe09777e8d37dc9c0561f41f0070f134e"
_TENSOR_NAMES_BY_OFFSET = {
    6699: ["linear.bias"],
    7731: ["linear.weight"],
    269_883: [
        f"lstm.{parameter}_{connection}_l{layer}"
        for parameter in ("weight", "bias")
        for layer in range(_LSTM_LAYER_COUNT)
        for connection in ("ih", "hh")
    ],
}


@cache
def load_speaker_encoder() -> nn.ModuleDict:
    """Return the modules `lstm` and `linear`. Raises ModelError without the expected weights."""
    hint = "In the checkout, run: pip install '.[speakers]'"
    checkpoint = find_package_file("resemblyzer", "pretrained.pt", hint).read_bytes()
    if hashlib.sha256(checkpoint).hexdigest() != CHECKPOINT_SHA256:
        raise ModelError(f"The speaker encoder's weights are not Resemblyzer 0.1.4's. {hint}")
    with torch.device("meta"):  # initialization must not consume random numbers
        lstm = nn.LSTM(_MEL_BAND_COUNT, _EMBEDDING_DIM, _LSTM_LAYER_COUNT, batch_first=True)
        linear = nn.Linear(_EMBEDDING_DIM, _EMBEDDING_DIM)
    encoder = nn.ModuleDict({"lstm": lstm, "linear": linear})
    shapes = {name: tensor.shape for name, tensor in encoder.state_dict().items()}
    state_dict = {}
    for offset, names in _TENSOR_NAMES_BY_OFFSET.items():
        for name in names:
            values = np.frombuffer(checkpoint, "<f4", shapes[name].numel(), offset)
            state_dict[name] = torch.tensor(values).view(shapes[name])
            offset += values.nbytes
    encoder.load_state_dict(state_dict, assign=True)
    return encoder.eval()


def encode_windows(encoder: nn.ModuleDict, windows: Sequence[np.ndarray]) -> np.ndarray:
    """Return the embeddings of `windows`, which are 16 kHz waveforms of equal length."""
    waveforms = torch.from_numpy(np.stack(windows))
    waveforms = waveforms * (_TARGET_RMS / waveforms.std(1, keepdim=True).clamp(min=1e-9))
    stft_window = torch.hann_window(WINDOW_LENGTH)
    stft = torch.stft(waveforms, WINDOW_LENGTH, HOP_LENGTH, window=stft_window, return_complex=True)
    power = stft.real.square().addcmul_(stft.imag, stft.imag).mT  # (windows, frames, bins)
    filterbank = torch.from_numpy(np.float32(build_mel_filterbank(_MEL_BAND_COUNT)))
    _, (hidden_states, _) = encoder["lstm"](power @ filterbank)
    return encoder["linear"](hidden_states[-1]).relu().numpy()
