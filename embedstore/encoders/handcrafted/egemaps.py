"""eGeMAPS version 2 (Eyben et al., 2016), computed by openSMILE."""

import re
import threading
import warnings

import numpy as np
import opensmile

from embedstore.audio import SAMPLE_RATE
from embedstore.encoders.handcrafted.egemaps_columns import EGEMAPS_COLUMNS

_smile = opensmile.Smile(opensmile.FeatureSet.eGeMAPSv02, opensmile.FeatureLevel.Functionals)
_smile_lock = threading.Lock()

_PITCH_COLUMN = "F0semitoneFrom27.5Hz_sma3nz_amean"
_VOICED_COLUMN_PATTERN = re.compile(r"(?!.*UV).*_sma3nz_.*")
_SEGMENT_COLUMN_PATTERN = re.compile(r".*oicedSegment.*")
_MAX_SEGMENT_COUNT = 1000  # openSMILE ignores the voiced and unvoiced segments after this many


def compute_features(waveform: np.ndarray) -> list[float]:
    """Return the values of `EGEMAPS_COLUMNS` for a 16 kHz waveform, NaN if not measured."""
    # openSMILE converts to int16, in which a sample above full scale would wrap around.
    waveform = waveform / max(float(np.abs(waveform).max()) * 32768 / 32767, 1)
    with _smile_lock, warnings.catch_warnings(action="ignore"):  # it warns about very short clips
        values = _smile(waveform, SAMPLE_RATE).ravel().tolist()
    features = dict(zip(EGEMAPS_COLUMNS, values, strict=True))
    seconds = len(waveform) / SAMPLE_RATE
    return [
        features[column] if _is_measured(column, features, seconds) else np.nan
        for column in EGEMAPS_COLUMNS
    ]


def _is_measured(column: str, features: dict[str, float], seconds: float) -> bool:
    """Return False if openSMILE had no frames for `column`, for which it writes 0 or -201."""
    if _VOICED_COLUMN_PATTERN.fullmatch(column) and not features[_PITCH_COLUMN]:
        return False
    segment_count = features["VoicedSegmentsPerSec"] * seconds
    if _SEGMENT_COLUMN_PATTERN.fullmatch(column) and segment_count > _MAX_SEGMENT_COUNT - 1.5:
        return False
    mean_column = _find_mean_column(column)
    return mean_column is None or features[mean_column] != 0


def _find_mean_column(column: str) -> str | None:
    """Return the mean of the same sample as `column`, if that mean is 0 only for an empty one."""
    if column.endswith("Slope"):
        return column.replace("_stddev", "_mean")
    if "SegmentLength" in column:
        return column.replace("Stddev", "Mean")
    if "_sma3nz_" in column:
        return column.rpartition("_")[0] + "_amean"
    return None
