"""Batched training on a simulated GPU."""

import numpy as np
import pytest
import torch

from embedstore.heads.models import batched_training
from helpers.fake_cuda import simulate_gpu


def test_training_copies_to_the_gpu_once_per_epoch():
    training_set = batched_training.NeuralTrainingSet(np.arange(64), np.arange(64) % 2, np.ones(64))
    parameters = batched_training.init_head("linear", torch.randn(64, 1, 8), training_set, 2, 0)
    config = batched_training.OptimizerConfig(batch_size=16, steps_per_epoch=40)
    with simulate_gpu("H100") as record_calls, pytest.MonkeyPatch.context() as patch:
        patch.setattr(batched_training, "adamw", lambda *_, **__: None)
        inputs = torch.zeros(64, 1, 8, device="cuda:0")
        with record_calls() as calls:
            list(batched_training.train_heads(inputs, [training_set], [parameters], config, [2], 0))
    # Each of two epochs uploads its rows, targets and dropout masks.
    assert calls.upload_count == len(parameters) + 2 * 3
