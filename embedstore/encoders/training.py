"""Optimizer steps through the packed forward pass, from waveforms or from stored activations."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from embedstore import defaults
from embedstore.audio import SAMPLE_RATE
from embedstore.encoders.nn.packing import PackedLayout, copy_to_device
from embedstore.encoders.nn.regularization import NO_REGULARIZATION, RegularizationConfig
from embedstore.encoders.nn.transformer import EncoderNetwork
from embedstore.encoders.runtime.device import ComputeDevice
from embedstore.encoders.runtime.threads import detect_cpu_contention
from embedstore.errors import ModelError
from embedstore.option_names import format_option

WEIGHT_DECAY = 0.01
# Below torch's default, because a step that overflows is skipped and schedules can be short.
_INITIAL_LOSS_SCALE = 1024.0
# Above the inference budget, because each micro-batch adds to every gradient tensor.
_CPU_MICRO_BATCH_SECONDS = 24


@dataclass(frozen=True)
class TrainableScope:
    """The part of a network that is trained: everything after `input_array`."""

    input_array: str  # "audio", "conv" or "frames/N"

    @property
    def starts_from_frames(self) -> bool:
        return "/" in self.input_array

    @property
    def first_layer(self) -> int:
        """The first layer that a forward pass yields."""
        return int(self.input_array.partition("/")[2] or 0)

    def list_trainable_parameters(self, network: EncoderNetwork) -> list[nn.Parameter]:
        if self.starts_from_frames:
            parameters = list(network.blocks[self.first_layer :].parameters())
            if network.pre_norm:
                parameters += network.norm.parameters()
            return parameters
        frozen = set(network.feature_encoder.parameters()) if self.input_array == "conv" else set()
        return [parameter for parameter in network.parameters() if parameter not in frozen]


class MicroBatchMemoryError(torch.OutOfMemoryError):
    """A step ran out of memory before it changed any state, so it can be retried."""


class EncoderTrainer:
    """AdamW on part of a network and on a head's parameters, in mixed precision on a GPU.

    The constructor moves `network` to `device`, and freezes the parameters outside `scope`.
    `max_gradient_norm=0` disables gradient clipping.
    """

    def __init__(
        self,
        network: EncoderNetwork,
        scope: TrainableScope,
        device: ComputeDevice,
        learning_rate: float,
        head_parameter_groups: Sequence[dict[str, Any]],
        max_gradient_norm: float = defaults.MAX_GRADIENT_NORM,
    ) -> None:
        self.network = network
        self.scope = scope
        self.device = device
        self._max_gradient_norm = max_gradient_norm
        if not device.is_gpu:
            device.max_batch_samples = _CPU_MICRO_BATCH_SECONDS * SAMPLE_RATE

        network.requires_grad_(False).to(device.torch_device)
        encoder_parameters = scope.list_trainable_parameters(network)
        for parameter in encoder_parameters:
            parameter.requires_grad_()
        self._optimizer = torch.optim.AdamW(
            [*_group_by_weight_decay(encoder_parameters), *head_parameter_groups],
            learning_rate,
            fused=True,
        )
        groups = self._optimizer.param_groups
        self._base_learning_rates = [group["lr"] for group in groups]
        # Saved states identify a parameter by its index here, so the order is a file format.
        self.parameters = [parameter for group in groups for parameter in group["params"]]
        self.autocast_dtype = torch.float16 if device.is_gpu else None  # as in extraction
        self._scaler = torch.amp.GradScaler(
            device.torch_device.type, _INITIAL_LOSS_SCALE, enabled=device.is_gpu
        )

    def compute_hidden_states(
        self,
        inputs: Sequence[np.ndarray],
        last_layer: int,
        regularization: RegularizationConfig = NO_REGULARIZATION,
    ) -> tuple[dict[int, Tensor], PackedLayout]:
        """Run the network on each clip's `scope.input_array`.

        Returns the packed hidden states from `scope.first_layer` to `last_layer`, and their layout.
        """
        device = self.device.torch_device
        first_layer = self.scope.first_layer
        with (
            detect_cpu_contention(),
            torch.autocast(device.type, self.autocast_dtype, self.autocast_dtype is not None),
        ):
            if self.scope.input_array == "audio":
                features, layout = self.network.extract_features(inputs, regularization.recompute)
            else:
                features = copy_to_device(np.concatenate(inputs), device).float()
                layout = PackedLayout(np.array([len(array) for array in inputs]), device)
            if self.scope.starts_from_frames:  # no time masking, which precedes layer 0
                hidden_states = self.network.iter_hidden_states_from(
                    first_layer, features, layout, regularization
                )
            else:
                hidden_states = self.network.iter_hidden_states(features, layout, regularization)
            layers = range(first_layer, last_layer + 1)
            return dict(zip(layers, hidden_states, strict=False)), layout

    def run_step(
        self, loss_functions: Iterable[Callable[[], Tensor]], learning_rate_factor: float = 1.0
    ) -> float:
        """Accumulate the gradients of `loss_functions`, take one step, and return the total loss.

        Raises MicroBatchMemoryError if memory runs out, and ModelError if training has diverged.
        """
        loss = self._accumulate_gradients(loss_functions)
        self._scaler.unscale_(self._optimizer)
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        gradient_norm = float(nn.utils.get_total_norm(gradients))
        # With loss scaling, a gradient that overflows only causes a skipped step.
        is_gradient_valid = np.isfinite(gradient_norm) or self._scaler.is_enabled()
        if not (np.isfinite(loss) and is_gradient_valid):
            raise ModelError(
                f"Training stopped: the loss is {loss:.3g} and the gradient norm is "
                f"{gradient_norm:.3g}, and both must be finite. Lower {format_option('rate')} or "
                f"{format_option('head_rate')}."
            )
        if self._max_gradient_norm and gradient_norm > self._max_gradient_norm:
            nn.utils.clip_grads_with_norm_(
                self.parameters, self._max_gradient_norm, torch.tensor(gradient_norm)
            )
        groups = self._optimizer.param_groups
        for group, base_learning_rate in zip(groups, self._base_learning_rates, strict=True):
            group["lr"] = base_learning_rate * learning_rate_factor
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        return loss

    def _accumulate_gradients(self, loss_functions: Iterable[Callable[[], Tensor]]) -> float:
        losses = []
        try:
            for compute_loss in loss_functions:
                loss = compute_loss()
                with detect_cpu_contention():
                    self._scaler.scale(loss).backward()
                losses.append(loss.detach())
        except torch.OutOfMemoryError as error:
            self._optimizer.zero_grad()
            raise MicroBatchMemoryError from error
        return float(torch.stack(losses).sum())

    def export_state(self, *, include_optimizer: bool) -> dict[str, Tensor]:
        """Return the training state as a flat dict for safetensors.

        The keys are "INDEX" for a parameter, "INDEX/NAME" for its optimizer state, and
        "scaler/NAME" for the gradient scaler.
        """
        state = {str(index): parameter.detach() for index, parameter in enumerate(self.parameters)}
        if include_optimizer:
            for index, parameter_state in self._optimizer.state_dict()["state"].items():
                state |= {f"{index}/{name}": tensor for name, tensor in parameter_state.items()}
            for name, value in self._scaler.state_dict().items():
                state[f"scaler/{name}"] = torch.tensor(value)
        return state

    def restore_state(self, state: Mapping[str, Tensor]) -> None:
        """Load a result of `export_state`. If it has no optimizer state, the optimizer is reset."""
        states_by_prefix: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in state.items():
            prefix, _, name = key.partition("/")
            if name:
                states_by_prefix[prefix][name] = tensor.clone()
            else:
                self.parameters[int(prefix)].detach().copy_(tensor)
        if scaler_state := states_by_prefix.pop("scaler", None):
            self._scaler.load_state_dict(
                {name: tensor.item() for name, tensor in scaler_state.items()}
            )
        optimizer_state = {int(index): tensors for index, tensors in states_by_prefix.items()}
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": optimizer_state})

    @contextmanager
    def use_seed(self, *entropy: int) -> Iterator[None]:
        """Seed torch temporarily from `entropy` alone, so that a resumed run repeats its draws."""
        with torch.random.fork_rng([self.device.torch_device] if self.device.is_gpu else []):
            seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
            torch.default_generator.manual_seed(seed)
            if self.device.is_gpu:
                with torch.cuda.device(self.device.torch_device):
                    torch.cuda.manual_seed(seed)
            yield


def _group_by_weight_decay(parameters: Sequence[nn.Parameter]) -> list[dict[str, Any]]:
    """Return two optimizer groups: matrices with weight decay, and vectors without."""
    matrices = [parameter for parameter in parameters if parameter.ndim > 1]
    vectors = [parameter for parameter in parameters if parameter.ndim <= 1]
    return [
        {"params": matrices, "weight_decay": WEIGHT_DECAY},
        {"params": vectors, "weight_decay": 0.0},
    ]
