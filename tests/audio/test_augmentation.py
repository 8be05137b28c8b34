import numpy as np
import pytest

from embedstore.audio.augmentation import FIXED_AUGMENTATIONS, augment_waveform
from embedstore.encoders.synthetic_speech import make_test_signal
from helpers.audio import make_noise


@pytest.mark.parametrize("name", [*"12345678", *FIXED_AUGMENTATIONS])
def test_augmentation_is_deterministic_and_preserves_length(name):
    for waveform in (make_test_signal(), make_noise(0.025)):
        augmented = augment_waveform(waveform, name, "key")
        assert augmented.shape == waveform.shape
        assert augmented.dtype == np.float32
        assert np.isfinite(augmented).all()
        assert not np.allclose(augmented, waveform, atol=1e-4)
        np.testing.assert_array_equal(augmented, augment_waveform(waveform, name, "key"))
