import numpy as np
import pytest
from conversations import write_wav

import embedstore
from helpers.audio import SAMPLE_RATE, encode_wav, make_noise
from helpers.cli import extract_from_stdin
from helpers.results import has_note, read_feature_table
from helpers.service import serve_store, stream_audio
from helpers.speech import join_with_pauses

pytestmark = pytest.mark.real_vad


def read_segment_times(store):
    return embedstore.open(store).segments[["start", "end"]].to_numpy()


def test_speech_is_split_at_pauses_and_encoded_once(
    speech_paths_by_speaker, corpus, extract, store, tmp_path
):
    clip_paths = speech_paths_by_speaker["emodb-08"][:5]
    samples, expected_times = join_with_pauses(clip_paths, pause_seconds=4)
    write_wav(corpus / "a.wav", samples)
    write_wav(corpus / "noise.wav", make_noise(3))
    assert has_note(extract(corpus, tmp_path / "all", window=5), "pass `speech=True`")
    result = extract(corpus, speech=True)
    assert [skipped["reason"] for skipped in result["skipped"]] == ["no speech was found in it"]
    np.testing.assert_allclose(read_segment_times(store), expected_times, atol=0.3)
    assert extract(corpus, speech=True)["encoded"] == 0
    (store / "cache").rename(tmp_path / "cache")
    assert extract(corpus, speech=True)["encoded"] == 0

    extract(corpus, tmp_path / "windows", speech=True, window=2)
    durations = embedstore.open(tmp_path / "windows").segments["duration"]
    assert durations.max() == 2
    assert durations.sum() == pytest.approx(np.diff(read_segment_times(store)).sum(), abs=1)


def test_vad_is_not_suggested_for_continuous_speech(speech_paths_by_speaker, corpus, extract):
    samples, _ = join_with_pauses(speech_paths_by_speaker["emodb-08"][:5], pause_seconds=0.1)
    result = extract(write_wav(corpus / "a.wav", np.tile(samples, 3)), window=5)
    assert not has_note(result, "speech=True")


def test_sharded_extraction_yields_the_same_speech_segments(
    speech_paths_by_speaker, corpus, extract, store, tmp_path
):
    for index in range(3):
        samples, _ = join_with_pauses(speech_paths_by_speaker["emodb-09"][index::20])
        write_wav(corpus / f"{index}.wav", samples)
    extract(corpus, tmp_path / "unsharded", speech=True, window=1)
    for shard in ("1/2", "2/2"):
        extract(corpus, speech=True, window=1, shard=shard)
    expected_ids = embedstore.open(tmp_path / "unsharded").segments["id"]
    assert sorted(embedstore.open(store).segments["id"]) == sorted(expected_ids)


def test_crosstalk_from_the_other_channel_is_excluded(
    speech_paths_by_speaker, corpus, extract, store
):
    clip_paths = [
        speech_paths_by_speaker[speaker][index]
        for index in range(2)
        for speaker in ("emodb-08", "emodb-10")
    ]
    samples, turn_times = join_with_pauses(clip_paths)
    turn_boundaries = [end + 1 for _, end in turn_times]
    is_left_turn = np.searchsorted(turn_boundaries, np.arange(len(samples)) / SAMPLE_RATE) % 2 == 0
    left = samples * np.where(is_left_turn, 1, 0.3)
    right = samples * np.where(is_left_turn, 0.3, 1)
    write_wav(corpus / "a.wav", np.stack([left, right], 1))
    extract(corpus, speech=True, channel="right")
    np.testing.assert_allclose(read_segment_times(store), turn_times[1::2], atol=0.3)
    extract(corpus, speech=True, channel="right", model="prosody")
    prosody = read_feature_table(store, "prosody")
    assert prosody["pause_share"].max() < 0.2  # the other speaker's turn is not a pause
    np.testing.assert_allclose(prosody["response_delay"], 2, atol=0.4)


def test_pipes_and_streams_keep_only_speech(speech_paths_by_speaker, store, tiny_model):
    samples, expected_times = join_with_pauses(speech_paths_by_speaker["emodb-08"][:3])
    command = extract_from_stdin(store, samples, "--speech", "--window", 5, "--model", tiny_model)
    assert command.exit_code == 0
    np.testing.assert_allclose(read_segment_times(store), expected_times, atol=0.3)
    pcm = encode_wav(samples)[44:]
    with serve_store(store) as client:
        for message_bytes in (777, 10**6):
            *windows, _ = stream_audio(client, "speech=true&window=5", pcm, message_bytes)
            streamed_times = [(window["start"], window["end"]) for window in windows]
            np.testing.assert_allclose(streamed_times, read_segment_times(store))
