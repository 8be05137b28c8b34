import io

import numpy as np
import pytest

from embedstore import AudioError
from embedstore.audio import decoding
from helpers.audio import encode_wav, estimate_pitch, make_noise, make_tone, write_audio
from helpers.files import write_file
from helpers.media import CODECS_BY_EXTENSION, decode_samples, encode_audio_file


@pytest.mark.parametrize("extension", CODECS_BY_EXTENSION)
def test_each_format_decodes_and_truncation_is_detected(tmp_path, extension):
    data = encode_audio_file(tmp_path / f"a.{extension}", make_tone(4, 440, 48_000))
    samples = decode_samples(data)
    assert abs(len(samples) - 64_000) < 800
    assert abs(decoding.probe_audio(io.BytesIO(data)).sample_count - len(samples)) < 800
    assert abs(estimate_pitch(samples) - 440) < 1
    with pytest.raises(AudioError, match=r"truncated|corrupt"):
        decode_samples(data[: len(data) * 6 // 10])


def test_unusual_flac_files_decode_to_their_full_duration(real_data_directory):
    durations = {
        path.name[:2]: len(decode_samples(path.read_bytes())) / 16_000
        for path in (real_data_directory / "audio-formats").iterdir()
    }
    expected = {"19": 9.964, "22": 4.958, "43": 9.944, "45": 7.009}
    assert durations == pytest.approx(expected, abs=0.002)


def test_samples_at_16_khz_are_unchanged():
    np.testing.assert_array_equal(decode_samples(encode_wav(make_noise(9.1))), make_noise(9.1))


def test_quiet_24_bit_audio_is_not_rounded_to_16_bits():
    samples = decode_samples(
        encode_wav(make_tone(1, 440, 44_100, amplitude=1e-4), 44_100, sample_width=3)
    )
    assert np.abs(samples - make_tone(1, 440, amplitude=1e-4))[100:-100].max() < 2**-15 / 50


def test_resampling_does_not_alias():
    assert decode_samples(encode_wav(make_tone(1, 12_000, 48_000), 48_000))[100:-100].std() < 1e-3


def test_channels_are_averaged_or_selected():
    stereo = np.stack([make_noise(1, 1), make_noise(1, 2)], axis=1)
    np.testing.assert_allclose(decode_samples(encode_wav(stereo)), stereo.mean(1), atol=1e-7)
    np.testing.assert_array_equal(decode_samples(encode_wav(stereo), channels=[1]), stereo[:, 1])
    assert list(decoding.decode_audio(io.BytesIO(encode_wav(stereo)), [0, 2])) == [0]


@pytest.mark.parametrize("placeholder_length", [b"\xff\xff\xff\xff", b"\x00\xf0\xff\x7f"])
def test_wav_with_placeholder_length_decodes_completely(placeholder_length):
    data = encode_wav(make_noise(1))
    piped_data = data[:4] + placeholder_length + data[8:40] + placeholder_length + data[44:]
    assert len(decode_samples(piped_data)) == 16_000


def test_trailing_mp3_tag_is_ignored(tmp_path):
    data = encode_audio_file(tmp_path / "a.mp3", make_tone(2, 440, 48_000))
    assert abs(len(decode_samples(data + b"TAG" + b"x" * 125)) - 32_000) < 800


@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile a.wav\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\na.wav\n#EXT-X-ENDLIST\n",
    ],
)
def test_playlist_is_rejected_without_opening_its_entries(tmp_path, monkeypatch, playlist):
    monkeypatch.chdir(tmp_path)
    write_audio(tmp_path / "a.wav", make_noise(1))
    playlist_path = write_file(tmp_path / "list.m3u8", playlist)
    with playlist_path.open("rb") as file, pytest.raises(AudioError):
        decoding.decode_audio(file)


def test_overlong_recording_is_rejected_from_its_header():
    with pytest.raises(AudioError, match="longer than 48"):
        decoding.probe_audio(io.BytesIO(encode_wav(make_noise(11), sample_rate=1)))


def test_tags_in_a_legacy_encoding_are_ignored():
    data = encode_wav(make_tone(1, 440))
    tags = b"LIST\x10\0\0\0INFOINAM\x04\0\0\0\xe9\xff\xe9\0"
    assert len(decode_samples(data[:36] + tags + data[36:])) == 16_000
