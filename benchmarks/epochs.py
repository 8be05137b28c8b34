"""The time of a fine-tuning epoch, against transformers' Wav2Vec2ForSequenceClassification.

Both take the clips in the same unsorted order, accumulate gradients over 8 clips, clip them, and
use fused AdamW without dropout or masking. Requires only torch, transformers and numpy.
"""

import copy
from functools import partial

import peers
import torch
from timing import report_figure, time_interleaved
from torch.nn.functional import cross_entropy
from transformers import Wav2Vec2ForSequenceClassification

from embedstore.encoders.runtime.device import ComputeDevice
from embedstore.encoders.training import EncoderTrainer, TrainableScope

# (label, trainable part of the network, target speedup on a CPU)
SCOPES = (
    ("all parameters", TrainableScope("audio"), 1.3),
    ("convolutions frozen", TrainableScope("conv"), 2),
    ("top 4 blocks", TrainableScope("frames/8"), 3),
)
_BATCH_SIZE = 4
_CLIPS_PER_STEP = 8
_LEARNING_RATE = 1e-5
_NO_REGULARIZATION = {
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
    "activation_dropout": 0.0,
    "feat_proj_dropout": 0.0,
    "layerdrop": 0.0,
    "apply_spec_augment": False,
}


def compute_training_inputs(model, waveforms, scope, device):
    """Return each clip's input to the trainable part. `finetune` caches these in the store."""
    if scope.input_array == "audio":
        return waveforms
    encoder = peers.make_batch_encoder(model, device)
    layer = scope.first_layer
    inputs = []
    for batch in device.iter_batches(waveforms, len):
        if scope.starts_from_frames:
            outputs = encoder.encode_waveforms(batch, max_layer=layer, frame_layers=[layer])
            inputs += [output.frames[layer] for output in outputs]
        else:
            outputs = encoder.encode_waveforms(batch, max_layer=layer, return_conv_features=True)
            inputs += [output.conv_features for output in outputs]
    return inputs


def make_embedstore_epoch(model, waveforms, scope, device_name):
    """Return a function that trains for one epoch with EncoderTrainer."""
    device = ComputeDevice(device_name)
    inputs = compute_training_inputs(model, waveforms, scope, device)
    last_layer = model.config.num_hidden_layers
    head = torch.nn.Linear(model.config.hidden_size, 2).to(device.torch_device)
    head_parameter_groups = [{"params": list(head.parameters())}]
    trainer = EncoderTrainer(
        peers.convert_model(model), scope, device, _LEARNING_RATE, head_parameter_groups
    )
    max_batch_size = _BATCH_SIZE if device.is_gpu else None

    def compute_loss(indices):
        batch = [inputs[index] for index in indices]
        hidden_states, layout = trainer.compute_hidden_states(batch, last_layer)
        logits = head(layout.pool_statistics(hidden_states[last_layer])[:, 0])
        return cross_entropy(logits, torch.tensor(indices, device=device.torch_device) % 2)

    def run_epoch():
        for start in range(0, len(inputs), _CLIPS_PER_STEP):
            indices = range(start, min(start + _CLIPS_PER_STEP, len(inputs)))
            batches = device.iter_batches(
                indices, lambda index: len(waveforms[index]), max_batch_size
            )
            trainer.run_step(partial(compute_loss, batch) for batch in batches)

    return run_epoch


def make_transformers_epoch(model, waveforms, scope, device_name):
    """Return a function that trains for one epoch with transformers, on padded batches."""
    config = copy.deepcopy(model.config)
    config.update(_NO_REGULARIZATION)
    classifier = Wav2Vec2ForSequenceClassification(config).to(device_name).train()
    classifier.wav2vec2.load_state_dict(model.state_dict())
    if scope.input_array != "audio":
        classifier.freeze_feature_encoder()
    if scope.starts_from_frames:
        classifier.freeze_base_model()
        classifier.wav2vec2.encoder.layers[scope.first_layer :].requires_grad_()
    parameters = [parameter for parameter in classifier.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, _LEARNING_RATE, fused=True)

    def run_epoch():
        for start in range(0, len(waveforms), _BATCH_SIZE):
            stop = start + _BATCH_SIZE
            clips = [
                torch.from_numpy(peers.normalize_waveform(waveform))
                for waveform in waveforms[start:stop]
            ]
            inputs = torch.nn.utils.rnn.pad_sequence(clips, batch_first=True).to(device_name)
            labels = torch.arange(len(clips), device=device_name) % 2
            with torch.autocast("cuda", torch.bfloat16, enabled=device_name != "cpu"):
                loss = classifier(inputs, labels=labels).loss
            loss.backward()
            if stop % _CLIPS_PER_STEP == 0 or stop >= len(waveforms):
                torch.nn.utils.clip_grad_norm_(parameters, 1.0)
                optimizer.step()
                optimizer.zero_grad()
        loss.item()  # waits for the GPU

    return run_epoch


def compare_epochs(model, waveforms, device_name):
    """Report embedstore's speedup over transformers for each of SCOPES."""
    for label, scope, cpu_target in SCOPES:
        target = cpu_target if device_name == "cpu" else max(cpu_target, 2)
        seconds = time_interleaved(
            {
                "embedstore": make_embedstore_epoch(model, waveforms, scope, device_name),
                "transformers": make_transformers_epoch(model, waveforms, scope, device_name),
            }
        )
        report_figure(
            f"One epoch, {label} ({seconds['embedstore']:.2f} s): speedup over transformers",
            seconds["transformers"] / seconds["embedstore"],
            target,
        )
