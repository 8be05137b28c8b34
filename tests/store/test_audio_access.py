"""`Store.audio`."""

import numpy as np
import pytest

import embedstore
from embedstore import SourceError, UsageError
from helpers.audio import SAMPLE_RATE, make_noise, write_audio
from helpers.files import write_file


def test_audio_returns_the_encoded_samples_while_the_file_is_unchanged(extract, corpus, store):
    path = write_file(corpus / "a.wav", np.stack([make_noise(3, 1), make_noise(3, 2)], axis=1))
    extract(path, window=2, channel="right")
    snapshot = embedstore.open(store)
    segment_id = "corpus/a.wav#2-3@1"
    np.testing.assert_array_equal(snapshot.audio(segment_id), make_noise(3, 2)[2 * SAMPLE_RATE :])
    with pytest.raises(UsageError, match="no segment"):
        snapshot.audio("a.wav")
    write_audio(path, make_noise(3, 3))
    with pytest.raises(SourceError, match="has changed"):
        snapshot.audio(segment_id)
