"""Silero VAD (MIT licence) in NumPy, with the weights from the `silero-vad` package.

Importing that package would load torch and set its thread count to one.
"""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from embedstore.paths import find_package_file

VAD_FRAME_LENGTH = 512  # samples
_CONTEXT_LENGTH = 64  # samples of the previous frame that the network also receives
_STFT_HOP_LENGTH = 128
_CONVOLUTION_STRIDES = (1, 2, 2, 1)
_HIDDEN_SIZE = 128


class SileroVad:
    """A detector whose recurrent state carries over between the blocks of one recording."""

    def __init__(self) -> None:
        self._weights = _load_weights()
        self._context = np.zeros(_CONTEXT_LENGTH, np.float32)
        self._hidden_state = np.zeros(_HIDDEN_SIZE, np.float32)
        self._cell_state = np.zeros(_HIDDEN_SIZE, np.float32)

    def process_block(self, samples: np.ndarray) -> np.ndarray:
        """Return the speech probability of each frame of `samples`, a whole number of frames."""
        signal = np.concatenate([self._context, samples])
        self._context = signal[-_CONTEXT_LENGTH:]
        frames = sliding_window_view(signal, _CONTEXT_LENGTH + VAD_FRAME_LENGTH)[::VAD_FRAME_LENGTH]
        hidden_states = self._run_lstm(self._encode_frames(frames))
        logits = np.maximum(hidden_states, 0) @ self._weights["final_conv.weight"].ravel()
        return _compute_sigmoid(logits + self._weights["final_conv.bias"])

    def _encode_frames(self, frames: np.ndarray) -> np.ndarray:
        """Map (frames, samples) to (frames, features)."""
        padded_frames = np.pad(frames, ((0, 0), (0, _CONTEXT_LENGTH)), "reflect")[..., None]
        spectra = _apply_conv1d(padded_frames, self._weights["stft_conv.weight"], _STFT_HOP_LENGTH)
        features = np.hypot(*np.split(spectra, 2, axis=-1))
        for layer, stride in enumerate(_CONVOLUTION_STRIDES, 1):
            features = np.pad(features, ((0, 0), (1, 1), (0, 0)))
            features = _apply_conv1d(features, self._weights[f"conv{layer}.weight"], stride)
            features = np.maximum(features + self._weights[f"conv{layer}.bias"], 0)
        return features[:, 0]

    def _run_lstm(self, features: np.ndarray) -> np.ndarray:
        """Advance the state over (frames, features), and return (frames, _HIDDEN_SIZE)."""
        projected_inputs = (
            features @ self._weights["lstm_cell.weight_ih"].T
            + self._weights["lstm_cell.bias_ih"]
            + self._weights["lstm_cell.bias_hh"]
        )
        recurrent_weight = self._weights["lstm_cell.weight_hh"]
        hidden_states = np.empty((len(features), _HIDDEN_SIZE), np.float32)
        for step, projected_input in enumerate(projected_inputs):
            gates = (projected_input + recurrent_weight @ self._hidden_state).reshape(4, -1)
            input_gate, forget_gate, _, output_gate = _compute_sigmoid(gates)
            self._cell_state = forget_gate * self._cell_state + input_gate * np.tanh(gates[2])
            self._hidden_state = output_gate * np.tanh(self._cell_state)
            hidden_states[step] = self._hidden_state
        return hidden_states


@cache
def _load_weights() -> dict[str, np.ndarray]:
    from safetensors.numpy import load_file

    hint = "Run: pip install --upgrade silero-vad"
    return load_file(find_package_file("silero_vad", "data/silero_vad_16k.safetensors", hint))


def _compute_sigmoid(logits: np.ndarray) -> np.ndarray:
    """`scipy.special.expit` would add SciPy's import time to every `extract`."""
    return 0.5 + 0.5 * np.tanh(0.5 * logits)


def _apply_conv1d(inputs: np.ndarray, weight: np.ndarray, stride: int) -> np.ndarray:
    """Convolve (frames, time, channels) with `weight`, which is (outputs, channels, kernel)."""
    patches = sliding_window_view(inputs, weight.shape[2], axis=1)[:, ::stride]
    outputs = patches.reshape(-1, weight[0].size) @ weight.reshape(len(weight), -1).T
    return outputs.reshape(*patches.shape[:2], -1)
