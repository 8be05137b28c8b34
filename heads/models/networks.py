"""The neural heads, as functions of a dict of tensors whose keys are those of `model.npz`.

Every tensor has a leading model axis, so that many models train as one batch.

- linear: pooling, dropout, linear (Huang et al.)
- mlp: linear to 256, ReLU, dropout, linear (Zhou et al.)
- weighted: a learned weighted sum of layers (`mix`), then as linear
- attention: attention pooling over frames (`query`), then as linear
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from embedstore.encoders.runtime.threads import use_single_thread

DROPOUT_PROBABILITY = 0.1
MLP_HIDDEN_SIZE = 256
LEARNING_RATE = 1e-3
WEIGHT_DECAY = 0.01
# Each of a dozen layer logits must move further than each of thousands of weights.
_LEARNING_RATE_MULTIPLIERS = {"mix": 30}
_PREDICTION_BATCH_ELEMENTS = 2_000_000

HeadParameters = Mapping[str, Tensor]
# Statistics of the training rows, which are not trained. `size` is each layer's inverse RMS.
SCALER_KEYS = ("mean", "scale", "size")


class _Activations(NamedTuple):
    """The intermediate results of a forward pass. Each has a leading model axis."""

    depth_weights: Tensor | None  # the softmax over layers (1, depth) or frames (rows, 1, depth)
    standardized: Tensor  # (rows, width)
    hidden: Tensor  # the input of the last layer, after dropout
    outputs: Tensor  # (rows, outputs)


def init_parameters(
    head: str, depth: int, width: int, output_count: int, seed: int
) -> dict[str, Tensor]:
    """Return one model's trainable parameters, without the model axis."""
    parameters = {}
    if head == "weighted":
        parameters["mix"] = torch.zeros(1, depth)
    elif head == "attention":
        parameters["query"] = torch.zeros(1, width)
    elif head == "mlp":
        generator = torch.Generator().manual_seed(seed)
        uniform = 2 * torch.rand(MLP_HIDDEN_SIZE, width, generator=generator) - 1
        parameters["hidden"] = uniform * width**-0.5
        parameters["hidden_bias"] = torch.zeros(1, MLP_HIDDEN_SIZE)
        width = MLP_HIDDEN_SIZE
    parameters["weight"] = torch.zeros(output_count, width)
    parameters["bias"] = torch.zeros(1, output_count)
    return parameters


def fit_scaler(head: str, x: Tensor, sample_weights: Tensor) -> dict[str, Tensor]:
    """Return one model's scaler, from (rows, depth, width) training inputs. NaN is imputed."""
    fractions = sample_weights / sample_weights.sum()

    def average_rows(values: Tensor) -> Tensor:
        return torch.tensordot(fractions, values, 1)

    mean = average_rows(x)
    if mean.isnan().any():
        mean = average_rows(x.nan_to_num()) / average_rows((~x.isnan()).float()).clamp(min=1e-12)
        x = torch.where(x.isnan(), mean, x)
    if head == "weighted":  # layers differ in magnitude, so normalize each before mixing
        x = x - mean
        layer_variances = average_rows(torch.linalg.vector_norm(x, dim=2).square()) / x.shape[2]
        layer_scales = layer_variances[None].add(1e-12).rsqrt()
        centered = (layer_scales[None] @ x)[:, 0] / x.shape[1]
    else:
        mean = mean.mean(0, keepdim=True)
        layer_scales = torch.ones(1, 1)
        centered = x.mean(1) - mean
    std = average_rows(centered.square())[None].sqrt()
    return {"mean": mean, "scale": torch.where(std > 1e-6, 1 / std, 0.0), "size": layer_scales}


def forward(parameters: HeadParameters, x: Tensor, dropout_mask: Tensor | None = None) -> Tensor:
    """Map (models, rows, depth, width) inputs to (models, rows, outputs)."""
    return _compute_activations(parameters, x, dropout_mask).outputs


def _compute_activations(
    parameters: HeadParameters, x: Tensor, dropout_mask: Tensor | None
) -> _Activations:
    mean = parameters["mean"]
    scale = parameters["scale"]
    depth_weights = None
    if "mix" in parameters:
        depth_weights = parameters["mix"].softmax(-1)
        layer_weights = depth_weights * parameters["size"]
        pooled = (layer_weights[:, None] @ x)[:, :, 0]
        mean = layer_weights @ mean
    elif "query" in parameters:
        logits = (parameters["query"] * scale) @ x.flatten(1, 2).mT * x.shape[-1] ** -0.25
        depth_weights = logits.view(*x.shape[:2], 1, -1).softmax(-1)
        pooled = (depth_weights @ x)[:, :, 0]
    else:
        pooled = x[:, :, 0]
    hidden = standardized = (pooled - mean) * scale
    if not standardized.requires_grad:  # impute missing features with the mean
        standardized.nan_to_num_(0, torch.inf, -torch.inf)
    if "hidden" in parameters:
        hidden = F.relu(torch.baddbmm(parameters["hidden_bias"], hidden, parameters["hidden"].mT))
    if dropout_mask is not None:
        hidden = hidden * dropout_mask
    outputs = (parameters["weight"] @ hidden.mT).mT + parameters["bias"]
    return _Activations(depth_weights, standardized, hidden, outputs)


def fill_gradients(
    gradients: HeadParameters,
    parameters: HeadParameters,
    x: Tensor,
    y: Tensor,
    dropout_mask: Tensor,
) -> None:
    """Overwrite `gradients` with those of each model's mean `compute_row_losses`.

    For networks this small, autograd's bookkeeping and allocations take most of a step's time.
    """
    depth_weights, standardized, hidden, outputs = _compute_activations(parameters, x, dropout_mask)
    if y.is_floating_point():
        output_gradient = 2 * (outputs - y[..., None])
    else:
        output_gradient = outputs.softmax(-1).scatter_(-1, y[..., None], -1.0, reduce="add")
    output_gradient /= y.shape[1]
    torch.bmm(output_gradient.mT, hidden, out=gradients["weight"])
    torch.sum(output_gradient, 1, keepdim=True, out=gradients["bias"])
    if len(gradients) == 2:
        return
    hidden_gradient = torch.bmm(output_gradient, parameters["weight"]).mul_(dropout_mask)
    if depth_weights is None:
        hidden_gradient *= hidden.sign()  # the derivative of the ReLU
        torch.bmm(hidden_gradient.mT, standardized, out=gradients["hidden"])
        torch.sum(hidden_gradient, 1, keepdim=True, out=gradients["hidden_bias"])
        return
    pooled_gradient = hidden_gradient.mul_(parameters["scale"])
    depth_gradient = pooled_gradient[:, :, None] @ x.mT  # (models, rows, 1, depth)
    if "mix" in parameters:
        mean_gradient = pooled_gradient.sum(1, keepdim=True) @ parameters["mean"].mT
        depth_gradient = (depth_gradient.sum(1) - mean_gradient) * parameters["size"]
    depth_gradient -= (depth_gradient * depth_weights).sum(-1, keepdim=True)
    logit_gradient = depth_gradient * depth_weights  # through the softmax
    if "mix" in parameters:
        gradients["mix"].copy_(logit_gradient)
    else:
        query_gradient = logit_gradient.flatten(1)[:, None] @ x.flatten(1, 2)
        torch.mul(
            query_gradient, parameters["scale"] * x.shape[-1] ** -0.25, out=gradients["query"]
        )


def sample_dropout_mask(
    row_count: int, parameters: HeadParameters, generator: torch.Generator
) -> Tensor:
    """Return a scaled (rows, width) mask for `forward`."""
    width = parameters["weight"].shape[-1]
    mask = torch.rand(row_count, width, generator=generator) >= DROPOUT_PROBABILITY
    return mask / (1 - DROPOUT_PROBABILITY)


def compute_row_losses(outputs: Tensor, y: Tensor) -> Tensor:
    """Return the squared error for a floating-point `y`, and otherwise the cross-entropy."""
    if y.is_floating_point():
        return (outputs[..., 0] - y).square()
    return outputs.logsumexp(-1) - outputs.gather(-1, y[..., None])[..., 0]


def scale_learning_rate(parameter_name: str, learning_rate: float) -> float:
    return learning_rate * _LEARNING_RATE_MULTIPLIERS.get(parameter_name, 1)


def build_parameter_groups(
    parameters: HeadParameters, learning_rate: float
) -> list[dict[str, Any]]:
    """Enable gradients on the trainable tensors, and return an optimizer group for each."""
    return [
        {
            "params": [tensor.requires_grad_()],
            "lr": scale_learning_rate(name, learning_rate),
            "weight_decay": WEIGHT_DECAY,
        }
        for name, tensor in parameters.items()
        if name not in SCALER_KEYS
    ]


def convert_to_arrays(parameters: HeadParameters) -> dict[str, np.ndarray]:
    return {name: tensor.detach().cpu().numpy() for name, tensor in parameters.items()}


@use_single_thread()
@torch.no_grad()
def predict(parameters: HeadParameters, x: np.ndarray | Tensor, rows: np.ndarray) -> np.ndarray:
    """Return the (models, rows, outputs) outputs for `x[rows]`, where `x` is (_, depth, width)."""
    x = torch.as_tensor(x)
    model_count = len(parameters["weight"])
    batch_size = max(1, _PREDICTION_BATCH_ELEMENTS // x[0].numel())
    outputs = []
    for batch_rows in torch.as_tensor(rows).split(batch_size):
        batch = x.index_select(0, batch_rows.to(x.device)).to(parameters["weight"])
        outputs.append(forward(parameters, batch.expand(model_count, -1, -1, -1)))
    return torch.cat(outputs, 1).cpu().numpy()
