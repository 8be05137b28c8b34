"""Save a fine-tuned network as a directory that transformers' `from_pretrained` can load."""

import json
from collections.abc import Mapping
from pathlib import Path

from safetensors.torch import save_file

from embedstore.encoders.checkpoint import TUNING_METADATA_KEY, Checkpoint
from embedstore.encoders.nn.transformer import EncoderNetwork

_STALE_CONFIG_KEYS = ("_name_or_path", "torch_dtype", "architectures")


def save_encoder(
    network: EncoderNetwork,
    base_checkpoint: Checkpoint,
    tuning_metadata: Mapping[str, object],
    directory: Path,
) -> None:
    """Create `directory` with the weights of `network` and the settings of `base_checkpoint`.

    `tuning_metadata` has the encoder's `name`, and the values of `Checkpoint.seen_in_training`.
    """
    config = {
        key: value for key, value in base_checkpoint.config.items() if key not in _STALE_CONFIG_KEYS
    }
    config |= {"dtype": "float32", TUNING_METADATA_KEY: tuning_metadata}
    directory.mkdir()
    (directory / "config.json").write_text(json.dumps(config, indent=1))
    preprocessor_json = json.dumps(base_checkpoint.preprocessor, indent=1)
    (directory / "preprocessor_config.json").write_text(preprocessor_json)
    save_file(network.export_state_dict(), directory / "model.safetensors", {"format": "pt"})
