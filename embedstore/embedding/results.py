"""The result types of `doctor`."""

from typing import TypedDict


class PrecisionCheck(TypedDict):
    """The accuracy and speed of the encoder in one precision."""

    precision: str
    """float32, float16, bfloat16 or int8."""
    cosine: float | None
    """The lowest cosine similarity to float32 on the CPU; None if a GPU's parity check failed."""
    speed: float | None
    """Seconds of audio encoded per second; None if a GPU's parity check failed."""
    kernels: str | None
    """On a GPU, the backend that passed the parity check: fused, flash or grouped. Else None."""
    fault: str
    """Why the check failed, or an empty string if it passed."""


class DoctorResult(TypedDict):
    """The result of `doctor`. It contains no user name and no directory."""

    versions: dict[str, str]
    """The versions of Python, the system, the main packages and PyTorch's CUDA."""
    devices: dict[str, str]
    """A description of each device, or the reason why it is unusable."""
    device: str
    """The device that was checked, or the requested device if no check could start."""
    model: str
    """The model's name, without its parent directories."""
    checks: list[PrecisionCheck]
    """One entry for each precision that both the device and the model support."""
    problems: list[str]
    """The messages of all errors and failed checks."""
    ok: bool
    """Whether there are no problems."""
