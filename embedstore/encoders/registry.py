"""The table of encoder families, and the aliases of well-known checkpoints."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from embedstore.encoders.architecture import Architecture
from embedstore.encoders.campplus.config import CampplusArchitecture
from embedstore.encoders.generic.config import GenericArchitecture
from embedstore.encoders.handcrafted.config import (
    EgemapsArchitecture,
    PhonationArchitecture,
    ProsodyArchitecture,
)
from embedstore.encoders.mfcc.config import MfccArchitecture
from embedstore.encoders.wav2vec2.config import Wav2Vec2Architecture
from embedstore.encoders.wavlm.config import WavLMArchitecture
from embedstore.encoders.whisper.config import WhisperArchitecture
from embedstore.errors import ModelError


class EncoderFamily(NamedTuple):
    """A configuration class, and the class that computes its hidden states.

    `implementation` is "module:Class", relative to this package. It is a string because the module
    imports torch. An `EncoderNetwork` subclass is constructed from (architecture, weights), and
    any other `HiddenStateExtractor` from (checkpoint, device).
    """

    architecture_class: type[Architecture]
    implementation: str
    model_types: tuple[str, ...] = ()  # values of `model_type` in config.json
    built_in_name: str | None = None  # the model name, if the family has no checkpoint files


FAMILIES = (
    EncoderFamily(
        Wav2Vec2Architecture, "wav2vec2.modeling:Wav2Vec2Network", ("wav2vec2", "hubert")
    ),
    EncoderFamily(WavLMArchitecture, "wavlm.modeling:WavLMNetwork", ("wavlm",)),
    EncoderFamily(WhisperArchitecture, "whisper.modeling:WhisperNetwork", ("whisper",)),
    EncoderFamily(CampplusArchitecture, "campplus.modeling:CampplusExtractor"),
    EncoderFamily(GenericArchitecture, "generic.modeling:TransformersExtractor"),
    EncoderFamily(MfccArchitecture, "mfcc.modeling:MfccExtractor", built_in_name="mfcc"),
    EncoderFamily(
        ProsodyArchitecture, "handcrafted.modeling:HandcraftedExtractor", built_in_name="prosody"
    ),
    EncoderFamily(
        PhonationArchitecture,
        "handcrafted.modeling:HandcraftedExtractor",
        built_in_name="phonation",
    ),
    EncoderFamily(
        EgemapsArchitecture, "handcrafted.modeling:HandcraftedExtractor", built_in_name="egemaps"
    ),
)
BUILT_IN_MODELS: dict[str, Architecture] = {
    family.built_in_name: family.architecture_class() for family in FAMILIES if family.built_in_name
}


class PretrainedModel(NamedTuple):
    hub_name: str
    architecture: Architecture  # only the width and depth, to size a store without the hub


_BASE = Wav2Vec2Architecture()
_LARGE = Wav2Vec2Architecture(hidden_size=1024, num_hidden_layers=24)
PRETRAINED_MODELS = {
    "wav2vec2-base": PretrainedModel("facebook/wav2vec2-base", _BASE),
    "xlsr-53": PretrainedModel("facebook/wav2vec2-large-xlsr-53", _LARGE),
    "xlsr-53-chinese": PretrainedModel(
        "jonatasgrosman/wav2vec2-large-xlsr-53-chinese-zh-cn", _LARGE
    ),
    "xls-r-300m": PretrainedModel("facebook/wav2vec2-xls-r-300m", _LARGE),
    "xls-r-1b": PretrainedModel("facebook/wav2vec2-xls-r-1b", Wav2Vec2Architecture(1280, 48)),
    "hubert-base": PretrainedModel("facebook/hubert-base-ls960", _BASE),
    "hubert-large": PretrainedModel("facebook/hubert-large-ll60k", _LARGE),
    "wavlm-base": PretrainedModel("microsoft/wavlm-base", WavLMArchitecture()),
    "wavlm-base-plus": PretrainedModel("microsoft/wavlm-base-plus", WavLMArchitecture()),
    "wavlm-large": PretrainedModel("microsoft/wavlm-large", WavLMArchitecture(1024, 24)),
    "whisper-tiny": PretrainedModel("openai/whisper-tiny", WhisperArchitecture(384, 4)),
    "whisper-base": PretrainedModel("openai/whisper-base", WhisperArchitecture(512, 6)),
    "whisper-small": PretrainedModel("openai/whisper-small", WhisperArchitecture(768, 12)),
    "whisper-medium": PretrainedModel("openai/whisper-medium", WhisperArchitecture(1024, 24)),
    "whisper-large-v3": PretrainedModel("openai/whisper-large-v3", WhisperArchitecture(1280, 32)),
}
MODEL_ALIASES = {alias: model.hub_name for alias, model in PRETRAINED_MODELS.items()}

_PADDED_VARIANT = ":padded"


def get_family(architecture: Architecture) -> EncoderFamily:
    """Return the row of `FAMILIES` for the class of `architecture`."""
    return {family.architecture_class: family for family in FAMILIES}[type(architecture)]


def split_variant(model: str) -> tuple[str, str]:
    """Split "whisper-base:padded" into "whisper-base" and ":padded". The variant may be empty."""
    base_name = model.removesuffix(_PADDED_VARIANT)
    return base_name, model[len(base_name) :]


def resolve_hub_name(model: str) -> str:
    """Replace an alias with its hub name, keeping the variant. Other names are unchanged."""
    base_name, variant = split_variant(model)
    return MODEL_ALIASES.get(base_name, base_name) + variant


def parse_architecture(config: Mapping[str, Any], variant: str = "") -> Architecture:
    """Parse a transformers configuration, and apply `variant`.

    A model that no family would compute exactly gets a `GenericArchitecture`.
    """
    try:
        architecture = _get_architecture_class(config.get("model_type")).from_config(config)
    except ModelError:
        architecture = GenericArchitecture.from_config(config)
    if not variant:
        return architecture
    if not isinstance(architecture, WhisperArchitecture):
        raise ModelError(f"only Whisper supports the variant {variant}")
    return replace(architecture, padded=True)


def restore_architecture(architecture: Architecture, identity: Mapping[str, Any]) -> Architecture:
    """Apply the choices in a stored `identity`, so that new vectors match the stored ones."""
    if isinstance(architecture, GenericArchitecture):
        drops_masked_frames = identity.get("drops_masked_frames", False)
        architecture = replace(architecture, drops_masked_frames=drops_masked_frames)
    return architecture.with_last_layer(identity.get("last_layer"))


def _get_architecture_class(model_type: str | None) -> type[Architecture]:
    for family in FAMILIES:
        if model_type in family.model_types:
            return family.architecture_class
    return GenericArchitecture
