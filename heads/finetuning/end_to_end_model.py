"""An encoder with a neural head on top: the forward passes of a full phase."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from embedstore.audio import SAMPLE_RATE
from embedstore.embedding.arrays import (
    POOLING_STATISTICS,
    EncodedChunk,
    format_frames_array_name,
    parse_frame_layers,
)
from embedstore.embedding.encoding import InMemoryEmbeddings
from embedstore.encoders.checkpoint import Checkpoint
from embedstore.encoders.loading import load_network, unload
from embedstore.encoders.nn.kernel_backends import DEFAULT_BACKEND, set_kernel_backend
from embedstore.encoders.nn.packing import copy_to_device
from embedstore.encoders.nn.regularization import RegularizationConfig
from embedstore.encoders.nn.transformer import EncoderNetwork
from embedstore.encoders.runtime.device import ComputeDevice
from embedstore.encoders.training import EncoderTrainer, TrainableScope
from embedstore.extraction.feature_set_target import FeatureSetTarget
from embedstore.heads.finetuning.task import FinetuneTask
from embedstore.heads.finetuning.training_inputs import TrainingInputs
from embedstore.heads.models import networks
from embedstore.heads.models.inputs import add_depth_axis, load_head_input, sample_frame_indices


class TrainingExample(NamedTuple):
    """One chunk of a segment. A segment longer than the context has several."""

    example_index: int  # in the training or validation set
    row: int  # in the dataset
    encoder_input: np.ndarray


def load_trainable_network(
    checkpoint: Checkpoint, pretrained_target: FeatureSetTarget, device: ComputeDevice
) -> EncoderNetwork:
    """Unload all inference encoders to free their memory, and build the network of `checkpoint`."""
    backend = DEFAULT_BACKEND  # never "fused", which has no gradients
    if device.is_gpu:  # use flash attention only if it passed the parity check on this GPU
        pretrained_target.load_encoder(device, device.default_precision)
        if pretrained_target.encoder.backend == "grouped":
            backend = "grouped"
        pretrained_target.release_encoder()
    unload()
    network = load_network(checkpoint)
    set_kernel_backend(network, backend)
    return network


class EndToEndModel:
    """`network` and a copy of `head_parameters` on `device`, with the trainer that updates both."""

    def __init__(
        self,
        task: FinetuneTask,
        training_inputs: TrainingInputs,
        network: EncoderNetwork,
        head_parameters: dict[str, Tensor],
        device: ComputeDevice,
    ) -> None:
        options = task.options
        self.device = device
        self.head_parameters = {  # with a model axis of length 1; trained in place
            name: tensor[None].to(device.torch_device, copy=True)
            for name, tensor in head_parameters.items()
        }
        head_groups = networks.build_parameter_groups(self.head_parameters, options.head_rate)
        self.trainer = EncoderTrainer(
            network,
            TrainableScope(task.start_array),
            device,
            options.rate,
            head_groups,
            options.clip,
        )
        # The chunks in one forward pass. None leaves it to the device's budget of audio.
        self.max_batch_size = options.batch if device.is_gpu else None
        self._task = task
        self._head_input = task.head_input
        self._training_inputs = training_inputs
        self._durations = task.dataset.segments["duration"].to_numpy()
        self._statistic_indices = [
            POOLING_STATISTICS.index(name) for name in task.head_input.pooling.split("+")
        ]
        self._frozen_layer_cache: dict[int, np.ndarray] = {}

    def sample_example(self, example_index: int, row: int) -> TrainingExample:
        """Read one chunk of `row`, drawn from torch's default generator."""
        chunk_index = int(torch.randint(self._training_inputs.count_chunks(row), ()))
        return TrainingExample(
            example_index, row, self._training_inputs.read_chunk(row, chunk_index)
        )

    def iter_batches(self, examples: Iterable[TrainingExample]) -> Iterator[list[TrainingExample]]:
        def count_samples(example: TrainingExample) -> int:
            chunk_count = self._training_inputs.count_chunks(example.row)
            return int(self._durations[example.row] * SAMPLE_RATE / chunk_count)

        return self.device.iter_batches(examples, count_samples, self.max_batch_size)

    def forward(
        self, batch: Sequence[TrainingExample], regularization: RegularizationConfig
    ) -> Tensor:
        """Return (examples, outputs) in training mode.

        The head's input is that of `load_head_input`, computed differentiably.
        """
        head_input = self._head_input
        device = self.device.torch_device
        dropout_mask = networks.sample_dropout_mask(
            len(batch), self.head_parameters, torch.default_generator
        ).to(device)
        hidden_states, layout = self.trainer.compute_hidden_states(
            [example.encoder_input for example in batch], head_input.layers[-1], regularization
        )
        if head_input.form == "frames":
            frame_indices = np.stack([sample_frame_indices(length) for length in layout.lengths])
            frame_indices += layout.offsets[:-1, None]
            frames = hidden_states[head_input.layers[0]].float()
            x = frames.index_select(0, copy_to_device(frame_indices.ravel(), device))
            x = x.view(*frame_indices.shape, -1)
        else:
            vectors = []
            for layer in head_input.layers:
                if layer in hidden_states:
                    statistics = layout.pool_statistics(hidden_states[layer])
                    vectors.append(statistics[:, self._statistic_indices].flatten(1))
                else:
                    rows = [example.row for example in batch]
                    vectors.append(copy_to_device(self._load_frozen_layer(layer)[rows], device))
            is_stacked = head_input.form == "stacked"
            x = torch.stack(vectors, 1) if is_stacked else torch.cat(vectors, 1)[:, None]
        return networks.forward(self.head_parameters, x[None], dropout_mask)[0]

    @torch.no_grad()
    def predict(self, rows: np.ndarray) -> np.ndarray:
        """Return (rows, outputs). As in the store, a segment's chunks are pooled for the head."""
        examples = (
            TrainingExample(example_index, row, self._training_inputs.read_chunk(row, chunk_index))
            for example_index, row in enumerate(rows)
            for chunk_index in range(self._training_inputs.count_chunks(row))
        )
        encoded = chain.from_iterable(map(self._encode_batch, self.iter_batches(examples)))
        outputs = []
        for _, segment_chunks in groupby(encoded, lambda pair: pair[0].example_index):
            embeddings = InMemoryEmbeddings(
                replace(chunk, chunk_index=index) for index, (_, chunk) in enumerate(segment_chunks)
            )
            x = add_depth_axis(load_head_input(self._head_input, embeddings, np.zeros(1, int)))
            x_on_device = copy_to_device(x, self.device.torch_device).float()
            outputs.append(networks.forward(self.head_parameters, x_on_device[None])[0])
        return torch.cat(outputs).cpu().numpy()

    def _encode_batch(
        self, batch: Sequence[TrainingExample]
    ) -> Iterator[tuple[TrainingExample, EncodedChunk]]:
        """Yield each example with the arrays that extraction would store for the head's layers."""
        layers = self._head_input.layers
        hidden_states, layout = self.trainer.compute_hidden_states(
            [example.encoder_input for example in batch], layers[-1]
        )
        statistics_by_layer = {
            layer: layout.pool_statistics(states).cpu().numpy()
            for layer, states in hidden_states.items()
        }
        frames_by_array = {
            format_frames_array_name(layer): hidden_states[layer].half().cpu().numpy()
            for layer in parse_frame_layers(self._head_input.required_arrays)
        }
        _, statistic_count, dim = statistics_by_layer[layers[-1]].shape
        for index, example in enumerate(batch):
            pooled = np.zeros((layers[-1] + 1, statistic_count, dim), np.float32)
            for layer in layers:
                if layer in statistics_by_layer:
                    pooled[layer] = statistics_by_layer[layer][index]
                else:  # every chunk gets the segment's vector, which pooling them then preserves
                    vector = self._load_frozen_layer(layer)[example.row]
                    pooled[layer, self._statistic_indices] = vector.reshape(-1, dim)
            start, end = layout.offsets[index : index + 2]
            arrays = {name: frames[start:end] for name, frames in frames_by_array.items()}
            yield example, EncodedChunk("", 0, 1, 0, end - start, arrays | {"pooled": pooled})

    def _load_frozen_layer(self, layer: int) -> np.ndarray:
        """Return the stored vectors, for all rows, of a layer below the trainable part."""
        if layer not in self._frozen_layer_cache:
            self._frozen_layer_cache[layer] = self._task.features.pooled(
                layer, self._head_input.pooling, self._task.dataset.store_indices
            )
        return self._frozen_layer_cache[layer]
