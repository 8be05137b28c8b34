"""Download or inspect a CAM++ checkpoint, which is one file with no configuration beside it."""

from pathlib import Path

from embedstore.encoders.campplus.config import EMBEDDING_WEIGHT_NAME, CampplusArchitecture
from embedstore.errors import ModelError
from embedstore.option_names import format_option

MODEL_NAME = "campplus"
# As in 3D-Speaker's speakerlab/bin/infer_sv.py.
REPOSITORY = "iic/speech_campplus_sv_zh_en_16k-common_advanced"
REVISION = "v1.0.0"
FILENAME = "campplus_cn_en_common.pt"


def download_weights() -> Path:
    """Return the path of the default checkpoint, from ModelScope's cache or else from its hub."""
    from modelscope_hub import HubApi
    from modelscope_hub.errors import HubError

    try:
        return HubApi().download_file(REPOSITORY, "model", FILENAME, revision=REVISION)
    except (HubError, OSError) as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise ModelError(
            f"Cannot download the model {MODEL_NAME!r} from ModelScope: {reason}. Download "
            f"{FILENAME} from its repository {REPOSITORY} on another machine, and pass that file's "
            f"path in place of {MODEL_NAME}, as in {format_option('model', FILENAME)}."
        ) from error


def read_architecture(path: Path) -> CampplusArchitecture:
    """Return the architecture of the checkpoint file `path`. This imports torch."""
    from embedstore.encoders.nn.weights import CheckpointWeights

    weights = CheckpointWeights.from_files([path])
    if EMBEDDING_WEIGHT_NAME not in weights:
        raise ModelError(
            f"{path} is not a CAM++ checkpoint: it has no {EMBEDDING_WEIGHT_NAME}. For any other "
            "encoder, pass the directory that holds its config.json."
        )
    return CampplusArchitecture(weights.get_shape(EMBEDDING_WEIGHT_NAME)[0])
