import numpy as np
import pytest

from embedstore.audio.conditions import BACKGROUND_COLUMNS, LEVEL_COLUMN
from helpers.audio import make_noise
from helpers.conditions import measure_whole_waveform, read_stored_conditions
from helpers.files import write_file


def test_background_level_is_measured_on_the_whole_recording(corpus, extract, store):
    quiet_noise = make_noise(2, seed=0, amplitude=0.001)
    loud_noise = make_noise(1, seed=1, amplitude=0.1)
    write_file(corpus / "a.wav", np.concatenate([quiet_noise, loud_noise]))
    extract(write_file(corpus / "m.csv", "path,start,end\na.wav,2,3"))
    (row,) = read_stored_conditions(store).to_dict("records")
    assert np.mean([row[name] for name in BACKGROUND_COLUMNS]) == pytest.approx(-60, abs=2)
    assert row[LEVEL_COLUMN] == pytest.approx(-20, abs=1)


@pytest.mark.parametrize("seconds", [0.03, 200])
def test_background_levels_are_finite_for_very_short_and_long_audio(seconds):
    conditions = measure_whole_waveform(make_noise(seconds))
    assert np.isfinite(conditions[: len(BACKGROUND_COLUMNS)]).all()
