"""Extractors that return one row of named features per segment. One may be missing (NaN)."""

from dataclasses import dataclass
from typing import Any, ClassVar

from embedstore.audio import SAMPLE_RATE
from embedstore.audio.vad import timing
from embedstore.encoders.architecture import Architecture
from embedstore.encoders.handcrafted.egemaps_columns import EGEMAPS_COLUMNS


@dataclass(frozen=True)
class HandcraftedArchitecture(Architecture):
    """`FAMILY` also names the pip extra, and the module here that defines `compute_features`."""

    supports_reduced_precision = False
    LICENSE_TERMS: ClassVar[str] = ""  # of the optional dependency; completes "which is ..."
    # Increment it when a value changes. Stored sets of an earlier version are then outdated.
    VERSION: ClassVar[int] = 2
    MAX_SECONDS: ClassVar[int] = 3600  # bounds the memory, since a segment is measured whole

    @property
    def identity(self) -> dict[str, Any]:
        return super().identity | {"version": self.VERSION}

    @property
    def max_samples(self) -> float:
        return self.MAX_SECONDS * SAMPLE_RATE

    @property
    def block_count(self) -> int:
        return 0

    @property
    def embedding_dim(self) -> int:
        return len(self.COLUMNS)


@dataclass(frozen=True)
class ProsodyArchitecture(HandcraftedArchitecture):
    FAMILY = "prosody"
    LICENSE_TERMS = "under the GPL"
    CPU_COST = 1 / 80
    HAS_TIMING_COLUMNS = True
    COLUMNS = (
        "pitch_hz",
        "pitch_sd_semitones",
        "pitch_range_semitones",
        "loudness_sd_db",
        "speaking_rate",
        "voiced_share",
        "jitter",
        "shimmer",
        "hnr_db",
        *timing.TIMING_COLUMNS,
    )


@dataclass(frozen=True)
class PhonationArchitecture(HandcraftedArchitecture):
    FAMILY = "phonation"
    LICENSE_TERMS = "under the GPL"
    VERSION = 1
    MAX_SECONDS = 300  # a cepstrogram takes 2 MB a second
    CPU_COST = 1 / 5
    COLUMNS = (
        "pitch_hz",
        "pitch_sd_semitones",
        "pitch_range_semitones",
        "jitter",
        "jitter_seconds",
        "jitter_rap",
        "jitter_ppq5",
        "shimmer",
        "shimmer_db",
        "shimmer_apq3",
        "shimmer_apq5",
        "shimmer_apq11",
        "hnr_db",
        "cpps_db",
        "pitch_tremor_hz",
        "pitch_tremor_semitones",
        "amplitude_tremor_hz",
        "amplitude_tremor_db",
        "f1_hz",
        "f2_hz",
        "f3_hz",
        "phonation_seconds",
        "voice_break_share",
    )


@dataclass(frozen=True)
class EgemapsArchitecture(HandcraftedArchitecture):
    FAMILY = "egemaps"
    LICENSE_TERMS = "for research only"
    CPU_COST = 1 / 50
    COLUMNS = EGEMAPS_COLUMNS
