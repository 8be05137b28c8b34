"""Fine-tuning when the device runs out of memory."""

import pytest
import torch

from embedstore import ModelError
from embedstore.encoders.nn.regularization import NO_REGULARIZATION
from embedstore.encoders.training import EncoderTrainer


def test_out_of_memory_reduces_the_batch_and_then_enables_gradient_checkpointing(
    extract_finetuning_corpus, run_finetune, monkeypatch
):
    extract_finetuning_corpus()
    compute_hidden_states = EncoderTrainer.compute_hidden_states
    max_batch_size = 1

    def compute_with_limited_memory(trainer, inputs, last_layer, regularization=NO_REGULARIZATION):
        is_training = regularization is not NO_REGULARIZATION
        if is_training and (len(inputs) > max_batch_size or not regularization.recompute):
            raise torch.OutOfMemoryError
        return compute_hidden_states(trainer, inputs, last_layer, regularization)

    monkeypatch.setattr(EncoderTrainer, "compute_hidden_states", compute_with_limited_memory)
    assert run_finetune()["encoder"]
    max_batch_size = 0
    with pytest.raises(ModelError, match=r"too little free memory for this training.*`depth`"):
        run_finetune(seed=1)
