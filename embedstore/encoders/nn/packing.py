"""Variable-length sequences, packed without padding as consecutive rows of one matrix."""

from collections.abc import Sequence
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from embedstore.encoders.nn.kernel_backends import DEFAULT_BACKEND, KernelBackend

_MIN_BUCKET_LENGTH = 128


def copy_to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy `array` to a GPU without synchronizing. On the CPU, the result shares its memory."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def pack_waveforms(
    waveforms: Sequence[np.ndarray], offsets: np.ndarray, device: torch.device
) -> Tensor:
    """Return a float32 signal on `device`: waveform i at `offsets[i]`, then zeros up to the next.

    `offsets` ends with the total length. For a GPU, the samples go straight to pinned memory.
    """
    padding_lengths = (np.diff(offsets) - list(map(len, waveforms))).tolist()
    zeros = np.zeros(max(padding_lengths), np.float32)
    pieces: list[np.ndarray] = []
    for waveform, padding_length in zip(waveforms, padding_lengths, strict=True):
        pieces += (waveform, zeros[:padding_length])
    signal = torch.empty(
        int(offsets[-1]), dtype=torch.float32, device="cpu", pin_memory=device.type == "cuda"
    )
    np.concatenate(pieces, out=signal.numpy())
    return signal.to(device, non_blocking=True)


def gather_rows(x: Tensor, row_indices: np.ndarray) -> Tensor:
    """Return `x[row_indices]` for a one-dimensional host array, without synchronizing."""
    return x.index_select(0, copy_to_device(row_indices, x.device))


def gather_rows_or_zeros(x: Tensor, row_indices: np.ndarray, is_valid: np.ndarray) -> Tensor:
    """Return the rows of the matrix `x` at the flattened `row_indices`, or zeros where invalid."""
    zero_row_index = len(x)
    row_indices = np.where(is_valid, row_indices, zero_row_index)
    return gather_rows(F.pad(x, (0, 0, 0, 1)), row_indices.ravel())


class LengthBucket(NamedTuple):
    """Sequences that are padded to the same length, by repeating their last row."""

    row_indices: Tensor  # (sequences, padded length), into the packed matrix
    is_valid: Tensor  # (sequences, padded length); false for padding


class LengthBuckets(NamedTuple):
    buckets: list[LengthBucket]
    unpadding_indices: Tensor  # of each packed row, into the concatenated rows of all buckets


class PackedLayout:
    """The mapping between the rows of a packed matrix and its sequences.

    `lengths` is (sequences,), and `offsets` is (sequences + 1,). `sequence_ids` and `position_ids`
    give each row's sequence, and its index in that sequence. `cu_seqlens` and
    `device_sequence_ids` are `offsets` and `sequence_ids` on the device.
    """

    def __init__(self, lengths: np.ndarray, device: torch.device) -> None:
        self.lengths = lengths
        self.offsets = np.concatenate([[0], np.cumsum(lengths)])
        self.sequence_ids = np.repeat(np.arange(len(lengths)), lengths)
        self.position_ids = np.arange(self.offsets[-1]) - self.offsets[self.sequence_ids]
        self.cu_seqlens = copy_to_device(self.offsets.astype(np.int32), device)
        self.device_sequence_ids = copy_to_device(self.sequence_ids, device)
        self._row_indices = torch.arange(len(self.sequence_ids), dtype=torch.int32, device=device)

    def locate_rows(self, sequence_offsets: np.ndarray) -> np.ndarray:
        """Return each row's index in another matrix, whose sequences start at these offsets."""
        return sequence_offsets[self.sequence_ids] + self.position_ids

    @cached_property
    def length_buckets(self) -> LengthBuckets:
        """The sequences, grouped by their length rounded up to a power of two."""
        device = self.device_sequence_ids.device
        exponents = np.ceil(np.log2(np.maximum(self.lengths, _MIN_BUCKET_LENGTH))).astype(int)
        padded_lengths = 2**exponents
        padded_offsets = np.zeros_like(padded_lengths)
        padded_row_count = 0
        buckets = []
        for padded_length in np.unique(padded_lengths):
            sequence_ids = np.flatnonzero(padded_lengths == padded_length)
            positions = np.arange(padded_length)
            lengths = self.lengths[sequence_ids, None]
            row_indices = self.offsets[sequence_ids, None] + np.minimum(positions, lengths - 1)
            is_valid = positions < lengths
            buckets.append(
                LengthBucket(copy_to_device(row_indices, device), copy_to_device(is_valid, device))
            )
            bucket_offsets = np.arange(len(sequence_ids)) * padded_length
            padded_offsets[sequence_ids] = padded_row_count + bucket_offsets
            padded_row_count += row_indices.size
        return LengthBuckets(buckets, copy_to_device(self.locate_rows(padded_offsets), device))

    def reduce_sequences(self, x: Tensor, mode: Literal["sum", "mean", "max"]) -> Tensor:
        """Reduce (rows, dim) to (sequences, dim), in one deterministic kernel."""
        return F.embedding_bag(self._row_indices, x, self.cu_seqlens[:-1], mode=mode)

    def pool_statistics(self, x: Tensor, backend: KernelBackend = DEFAULT_BACKEND) -> Tensor:
        """Reduce (rows, dim) to float32 (sequences, 3, dim): mean, population std and maximum."""
        if backend == "fused":
            from embedstore.encoders.nn.triton_kernels import pool_statistics

            return pool_statistics(x, self.cu_seqlens)
        x = x.float()
        mean = self.reduce_sequences(x, "mean")
        variance = self.reduce_sequences(
            mean.index_select(0, self.device_sequence_ids).sub_(x).square_(), "mean"
        )
        if x.requires_grad:  # one frame has zero variance, where sqrt is not differentiable
            variance = variance.clamp(min=1e-12)
        return torch.stack([mean, variance.sqrt(), self.reduce_sequences(x, "max")], dim=1)


def pack_sequences(sequences: Sequence[Tensor]) -> tuple[Tensor, PackedLayout]:
    lengths = np.array([len(sequence) for sequence in sequences])
    return torch.cat(list(sequences)), PackedLayout(lengths, sequences[0].device)
