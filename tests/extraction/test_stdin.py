"""`extract` from standard input."""

import json
import subprocess

import numpy as np
import pandas as pd
import pytest

import embedstore
from embedstore import UsageError
from helpers.audio import make_noise, write_audio
from helpers.cli import CLI_COMMAND, extract_from_stdin
from helpers.files import write_file
from helpers.models import compute_relative_error
from helpers.polling import wait_until

WAV_HEADER_BYTES = 44


def read_vectors(store):
    return embedstore.open(store).features().pooled(2)


@pytest.mark.slow
def test_windows_are_stored_before_the_stream_ends(corpus, extract, store, tiny_model, tmp_path):
    wav_bytes = write_audio(corpus / "a.wav", make_noise(3.6)).read_bytes()
    extract(corpus, store_path=tmp_path / "offline", window=1)
    options = ["--model", tiny_model, "--window", "1", "--speaker", "007", "--json"]
    command = [*CLI_COMMAND, "extract", "-", store, *options]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(wav_bytes[WAV_HEADER_BYTES:40_001])
        process.stdin.flush()
        wait_until(lambda: list(store.glob("catalog/*.ok")))
        assert len(embedstore.open(store).segments) == 1
        assert json.loads(process.communicate(wav_bytes[40_001:])[0])["encoded"] == 4
    segments = embedstore.open(store).segments
    assert segments["speaker"].tolist() == ["007"] * 4
    assert segments["end"].tolist() == [1, 2, 3, 3.6]
    assert compute_relative_error(read_vectors(store), read_vectors(tmp_path / "offline")) < 1e-5

    second_result = json.loads(subprocess.run(command, input=wav_bytes, capture_output=True).stdout)
    assert second_result["reused"] == 4
    assert len(embedstore.open(store).segments) == 4


def test_channel_selects_one_channel_of_the_stream(extract, store, tiny_model, tmp_path):
    stereo = np.stack([make_noise(1, 1), make_noise(1, 2)], 1)
    extract_from_stdin(store, stereo, "--channel", "right", "--model", tiny_model)
    extract(write_file(tmp_path / "a.wav", stereo[:, 1]), tmp_path / "file")
    np.testing.assert_allclose(read_vectors(store), read_vectors(tmp_path / "file"), atol=1e-4)
    assert embedstore.open(store).segments["channel"].tolist() == [1]


def test_dataframe_is_rejected_as_the_speaker_of_a_stream(extract, store):
    with pytest.raises(UsageError, match="takes a speaker id"):
        extract("-", speaker=pd.DataFrame({"path": ["a.wav"], "role": ["participant"]}))
    assert not store.exists()
