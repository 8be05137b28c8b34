"""Tiny random-weight checkpoints, and reference outputs from transformers."""

import functools
import json

import numpy as np
import torch
from torch.nn.functional import gelu

from helpers.audio import SAMPLE_RATE
from helpers.files import write_file

REAL_MODEL = "facebook/wav2vec2-base-960h"
HOP_LENGTH = 320  # samples per output frame

TRANSFORMER_CONFIG = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 48,
}
WAV2VEC2_CONFIG = TRANSFORMER_CONFIG | {
    "conv_dim": (16,) * 7,
    "num_conv_pos_embeddings": 16,
    "num_conv_pos_embedding_groups": 4,
}
XLSR_OVERRIDES = {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "conv_bias": True}
WHISPER_CONFIG = {
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads", "encoder_layers"), 2),
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim", "vocab_size"), 48),
    "d_model": 32,
    "decoder_layers": 1,
    "begin_suppress_tokens": None,
}
# Architecture name -> (class name prefix in transformers, configuration).
ARCHITECTURES = {
    "base": ("Wav2Vec2", WAV2VEC2_CONFIG),
    "xlsr": ("Wav2Vec2", WAV2VEC2_CONFIG | XLSR_OVERRIDES),
    "hubert": ("Hubert", WAV2VEC2_CONFIG),
    "wavlm": ("WavLM", WAV2VEC2_CONFIG | {"num_buckets": 32, "max_bucket_distance": 128}),
    "wavlm-large": ("WavLM", WAV2VEC2_CONFIG | XLSR_OVERRIDES | {"conv_bias": False}),
    "whisper": ("Whisper", WHISPER_CONFIG),
    "data2vec": ("Data2VecAudio", WAV2VEC2_CONFIG | {"num_conv_pos_embeddings": 2}),
    "w2v-bert": ("Wav2Vec2Bert", TRANSFORMER_CONFIG),
}


def make_random_model(architecture, class_suffix="Model", seed=0, **config_overrides):
    """Return a transformers model for a key of `ARCHITECTURES`, in evaluation mode."""
    import transformers

    torch.manual_seed(seed)
    class_prefix, config_defaults = ARCHITECTURES[architecture]
    config = getattr(transformers, f"{class_prefix}Config")(**config_defaults | config_overrides)
    model = getattr(transformers, class_prefix + class_suffix)(config).eval()
    # Norm weights initialize to 1 and biases to 0, which would hide swapped parameters.
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model


def save_tiny_model(directory, architecture, normalize=True, **model_options):
    """Save a random model and its preprocessor configuration, and return `directory`."""
    make_random_model(architecture, **model_options).save_pretrained(directory)
    if architecture == "whisper":
        preprocessor = {"feature_size": model_options.get("num_mel_bins", 80)}
    elif architecture == "w2v-bert":
        preprocessor = {"feature_size": 80, "feature_extractor_type": "SeamlessM4TFeatureExtractor"}
    else:
        preprocessor = {
            "do_normalize": normalize,
            "sampling_rate": SAMPLE_RATE,
            "feature_size": 1,
            "padding_value": 0,
        }
    write_file(directory / "preprocessor_config.json", json.dumps(preprocessor))
    return directory


@functools.cache
def _load_reference_model(model):
    from transformers import AutoFeatureExtractor, AutoModel

    return AutoModel.from_pretrained(model).eval(), AutoFeatureExtractor.from_pretrained(model)


@torch.inference_mode()
def compute_reference_states(model, waveform):
    """Return transformers' hidden states for one unbatched clip, as (layers, frames, dim).

    The last layer is taken after the final layer norm.
    """
    network, feature_extractor = _load_reference_model(str(model).removesuffix(":padded"))
    if network.config.model_type == "whisper":
        is_padded = str(model).endswith(":padded")
        return _compute_whisper_states(network.encoder, feature_extractor, waveform, is_padded)
    inputs = feature_extractor(waveform, sampling_rate=SAMPLE_RATE, return_tensors="pt")
    output = network(**inputs, output_hidden_states=True)
    states = torch.cat([*output.hidden_states[:-1], output.last_hidden_state]).numpy()
    if network.config.model_type == "wav2vec2-bert":  # its extractor pads an odd frame count
        return states[:, : int(inputs["attention_mask"].sum())]
    return states


def _compute_whisper_states(encoder, feature_extractor, waveform, is_padded):
    padding = "max_length" if is_padded else "longest"
    mel = feature_extractor(
        waveform, sampling_rate=SAMPLE_RATE, padding=padding, return_tensors="pt"
    ).input_features
    if is_padded:
        frame_count = -(-len(waveform) // HOP_LENGTH)
        states = encoder(mel, output_hidden_states=True).hidden_states
        return torch.cat(states)[:, :frame_count].numpy()
    features = gelu(encoder.conv2(gelu(encoder.conv1(mel)))).mT
    states = [features + encoder.embed_positions.weight[: features.shape[1]]]
    for layer in encoder.layers:
        states.append(layer(states[-1], None))
    return torch.cat([*states[:-1], encoder.layer_norm(states[-1])]).numpy()


def compute_relative_error(actual, expected):
    """Return the L2 norm of `actual - expected`, divided by that of `expected`."""
    return np.linalg.norm(np.float64(actual) - expected) / np.linalg.norm(expected)
