"""A checkpoint, together with the settings that determine its embeddings."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from embedstore.audio import SAMPLE_RATE
from embedstore.audio.fingerprints import Fingerprint, compute_weights_fingerprint
from embedstore.audio.recordings import Recording
from embedstore.encoders.checkpoint import Checkpoint
from embedstore.errors import AudioError, ModelError, UsageError
from embedstore.message_log import logger
from embedstore.option_names import format_command, format_option

if TYPE_CHECKING:
    from embedstore.encoders.inference import BatchEncoder
    from embedstore.encoders.runtime.device import ComputeDevice

_MIN_CONTEXT_SECONDS = 1
_MAX_CONTEXT_SECONDS = 120  # the cost of attention is quadratic in the context
REQUIRED_HARDWARE = {
    "float16": "a GPU",
    "bfloat16": "an x86 CPU with bfloat16 instructions",
    "int8": "an x86 CPU with AVX2",
}
PRECISIONS = ("float32", *REQUIRED_HARDWARE)


def validate_encoder_settings(context: float | None, precision: str | None) -> None:
    """Raise UsageError for an invalid `context`, in seconds, or `precision`. None is valid."""
    if precision not in (None, *PRECISIONS):
        raise UsageError(f"Unknown precision {precision!r}. Use {', '.join(PRECISIONS)}.")
    if context is not None and not _MIN_CONTEXT_SECONDS <= context <= _MAX_CONTEXT_SECONDS:
        raise UsageError(
            f"{format_option('context')} must be from {_MIN_CONTEXT_SECONDS} to "
            f"{_MAX_CONTEXT_SECONDS} seconds, not {context}."
        )


class EmbeddingModel:
    """A checkpoint with a context and a precision. It imports torch only to load its encoder.

    A `precision` of None means the device's default. The weight files are hashed unless
    `known_fingerprints` has them.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        context_samples: int,
        precision: str | None,
        known_fingerprints: Mapping[Recording, Fingerprint | AudioError] | None = None,
    ) -> None:
        architecture = checkpoint.architecture
        if architecture.COLUMNS:  # a statistic of a segment is not the mean of its chunks' values
            context_samples = int(architecture.max_samples)
        if context_samples > architecture.max_samples:
            max_seconds = int(architecture.max_samples / SAMPLE_RATE)
            raise UsageError(
                f"{checkpoint.name} encodes at most {architecture.max_samples / SAMPLE_RATE:g} s "
                f"at once. Pass {format_option('context', max_seconds)}."
            )
        self.checkpoint = checkpoint
        self.architecture = architecture
        self.context_samples = context_samples
        self.precision = precision if architecture.supports_reduced_precision else "float32"
        # Feature-set ids hash this JSON object, so its keys are part of the store format.
        self.identity: dict[str, Any] = {
            "weights": compute_weights_digest(checkpoint.weights, known_fingerprints or {}),
            "architecture": architecture.identity,
            "rate": SAMPLE_RATE,
            "context": context_samples,
        }
        self._encoder: BatchEncoder | None = None

    @property
    def encoder(self) -> "BatchEncoder":
        """The encoder that `load_encoder` loaded."""
        if self._encoder is None:
            raise RuntimeError(f"The encoder of {self.checkpoint.name} is not loaded.")
        return self._encoder

    def count_chunks(self, sample_count: int) -> int:
        """Return how many chunks a segment has. Raises AudioError if it must not be split."""
        if self.architecture.COLUMNS and sample_count > self.context_samples:
            raise AudioError(
                f"too long: {self.checkpoint.name} measures a segment whole, up to "
                f"{self.context_samples / SAMPLE_RATE:g} s; cut it with {format_option('window')}"
            )
        return -(-sample_count // self.context_samples)

    def release_encoder(self) -> None:
        """Drop this model's reference to its encoder, so that `unload` can free the memory."""
        self._encoder = None

    def copy_without_encoder(self) -> "EmbeddingModel":
        """Return a plain model with the same settings, which another process can receive."""
        model = EmbeddingModel.__new__(EmbeddingModel)
        for name in ("checkpoint", "architecture", "context_samples", "precision", "identity"):
            setattr(model, name, getattr(self, name))
        model.release_encoder()
        return model

    def require_precision(self, device: "ComputeDevice", precision: str, hint: str = "") -> None:
        """Raise ModelError unless `device` supports `precision`. `hint` continues the sentence."""
        if not device.supports_precision(precision):
            hardware = REQUIRED_HARDWARE[precision]
            raise ModelError(f"{self.checkpoint.name} in {precision} needs {hardware}{hint}.")

    def try_load_encoder(
        self, device: "ComputeDevice", precision: str, force_parity_check: bool = False
    ) -> str | None:
        """Load the encoder and return None, or return why it fails the parity check on a GPU."""
        from embedstore.encoders.inference import BatchEncoder
        from embedstore.encoders.loading import load_cached_extractor
        from embedstore.encoders.parity_check import select_kernel_backend

        digest = self.identity["weights"]
        previous_encoder = self._encoder
        self.release_encoder()
        if (
            previous_encoder
            and previous_encoder.precision == precision
            and previous_encoder.device.torch_device == device.torch_device
        ):
            network = previous_encoder.network
        else:
            network = load_cached_extractor(self.checkpoint, digest, device, precision)
        encoder = BatchEncoder(network, device, precision)
        if device.is_gpu and self.checkpoint.weights:  # built-in models always run on the CPU
            error = select_kernel_backend(encoder, self.checkpoint, digest, force_parity_check)
            if error:
                return error
        self._encoder = encoder
        return None

    def load_encoder(self, device: "ComputeDevice", *precisions: str) -> str:
        """Load the encoder in the first of `precisions` that passes the parity check.

        Returns that precision. Raises ModelError if none passes.
        """
        for precision in precisions:
            error = self.try_load_encoder(device, precision)
            if not error:
                return precision
            message = (
                f"{self.checkpoint.name} in {precision} fails the parity check on the "
                f"{device.display_name}: {error}"
            )
            if precision != precisions[-1]:
                logger.warning("%s. Trying %s.", message, precisions[-1])
        if precision == "float32":
            hint = format_option("device", "cpu")
        else:
            hint = f"{format_option('precision', 'float32')} to start a new feature set"
        raise ModelError(
            f"{message}. Pass {hint}. {format_command('doctor')} gives details for a bug report."
        )

    def load_for_queries(self, device: "ComputeDevice") -> None:
        """Load the encoder in this model's precision if that works on `device`, else in float32."""
        candidates = dict.fromkeys([self.precision or device.default_precision, "float32"])
        self.load_encoder(device, *filter(device.supports_precision, candidates))


def compute_weights_digest(
    weights: Sequence[Path], known_fingerprints: Mapping[Recording, Fingerprint | AudioError]
) -> str:
    """Return the digest of a single weight file, or else the SHA-256 of all files' digests."""
    digests = []
    for path in weights:
        weight_file = Recording(str(path))
        fingerprint = known_fingerprints.get(weight_file)
        if not isinstance(fingerprint, Fingerprint):
            try:
                fingerprint = compute_weights_fingerprint(weight_file)
            except AudioError as error:
                raise ModelError(f"Cannot read {weight_file}: {error}.") from error
        digests.append(fingerprint.digest)
    if len(digests) == 1:
        return digests[0]
    return hashlib.sha256("".join(digests).encode()).hexdigest()
