"""Decoded audio follows the playback timeline, even if the file is corrupt or concatenated."""

import io
import struct

import numpy as np
import pytest

from embedstore import AudioError
from embedstore.audio import decoding
from helpers.audio import (
    SAMPLE_RATE,
    encode_wav,
    estimate_pitch,
    estimate_pitches,
    make_noise,
    make_tone,
)
from helpers.files import write_file
from helpers.media import decode_samples, make_stepped_tone, write_container
from helpers.results import has_note


@pytest.fixture
def encode_container(tmp_path):
    """`write_container`, returning the bytes of a file called `filename`."""

    def encode_to_bytes(filename, codec, waveform, **options):
        return write_container(tmp_path / filename, codec, waveform, **options).read_bytes()

    return encode_to_bytes


def estimate_pitch_at(samples, second):
    """Return the pitch in the middle of the second from `second`, rounded to 10 Hz."""
    start = round((second + 0.15) * SAMPLE_RATE)
    end = round((second + 0.85) * SAMPLE_RATE)
    return round(estimate_pitch(samples[start:end]), -1)


def probe_bytes(data):
    return decoding.probe_audio(io.BytesIO(data))


def encode_sphere(samples):
    """Return `samples` as a NIST SPHERE file."""
    lines = [
        "NIST_1A",
        "   1024",
        f"sample_count -i {len(samples)}",
        f"sample_rate -i {SAMPLE_RATE}",
        "channel_count -i 1",
        "sample_n_bytes -i 2",
        "sample_byte_format -s2 01",
        "end_head\n",
    ]
    return "\n".join(lines).encode().ljust(1024) + encode_wav(samples)[44:]


@pytest.mark.parametrize(
    ("filename", "codec", "options"),
    [
        ("a.mkv", "libopus", {"video_seconds": 6}),
        ("a.mp4", "aac", {"video_seconds": 6}),
        ("a.webm", "libopus", {}),
        ("a.webm", "libopus", {"live": "1"}),
        ("a.ts", "mp2", {"video_seconds": 6}),
    ],
)
def test_lost_packets_do_not_shift_later_audio(encode_container, filename, codec, options):
    data = encode_container(
        filename, codec, make_stepped_tone(6), dropped_interval=(1, 3), **options
    )
    samples = decode_samples(data)
    assert [estimate_pitch_at(samples, second) for second in (0, 3, 5)] == [400, 700, 900]
    assert not samples[round(1.2 * SAMPLE_RATE) : round(2.8 * SAMPLE_RATE)].any()
    assert probe_bytes(data).digest_suffix == "+clock"


@pytest.mark.parametrize(
    ("filename", "codec"), [("a.mkv", "aac"), ("a.mp4", "aac"), ("a.ts", "mp2")]
)
def test_audio_that_starts_after_the_video_keeps_its_offset(encode_container, filename, codec):
    data = encode_container(filename, codec, make_stepped_tone(3), video_seconds=5, start_seconds=2)
    assert estimate_pitch_at(decode_samples(data), 3) == 500


@pytest.mark.parametrize(("filename", "codec"), [("a.ts", "mp2"), ("a.ogg", "libopus")])
def test_nonzero_start_timestamp_is_the_origin(encode_container, filename, codec):
    data = encode_container(filename, codec, make_stepped_tone(3), start_seconds=500)
    samples = decode_samples(data)
    assert len(samples) / SAMPLE_RATE == pytest.approx(3, abs=0.1)
    assert estimate_pitch_at(samples, 1) == 500


def test_concatenated_mp3s_with_different_formats_decode_completely(encode_container):
    stereo = np.stack([make_stepped_tone(2, 22_050, 1000)] * 2)
    data = encode_container("a.mp3", "libmp3lame", make_stepped_tone(2))
    data += encode_container("b.mp3", "libmp3lame", stereo, sample_rate=22_050)
    samples = decode_samples(data)
    assert [estimate_pitch_at(samples, second) for second in range(4)] == [400, 500, 1000, 1100]
    assert probe_bytes(data).sample_count == pytest.approx(len(samples), abs=SAMPLE_RATE / 10)


def test_corruption_skips_only_the_affected_segments(
    corpus, extract, get_encoder_inputs, encode_container
):
    data = bytearray(encode_container("a.mp3", "libmp3lame", make_stepped_tone(8), bit_rate=64_000))
    data[8000:24_000] = bytes(16_000)  # from 1 s to 3 s
    write_file(corpus / "a.mp3", bytes(data))
    result = extract(write_file(corpus / "m.csv", "path,start,end\na.mp3,1.2,2.8\na.mp3,5,6"))
    assert [estimate_pitch_at(samples, 0) for samples in get_encoder_inputs()] == [900]
    assert "lost or corrupt" in result["skipped"][0]["reason"]
    assert has_note(result, "corrupt audio, at 0.9")


@pytest.mark.parametrize("declared_bytes", [0, 2**32 - 1, 96_016, 96_044, 32_000])
def test_incorrect_wav_length_loses_no_samples(declared_bytes):
    data = bytearray(encode_wav(make_noise(3)))
    struct.pack_into("<I", data, 4, min(declared_bytes + 36, 2**32 - 1))
    struct.pack_into("<I", data, 40, declared_bytes)
    np.testing.assert_array_equal(decode_samples(bytes(data)), make_noise(3))


def test_unfinalized_rf64_header_loses_no_samples(encode_container):
    data = bytearray(encode_container("a.wav", "pcm_s16le", make_stepped_tone(3), rf64="always"))
    struct.pack_into("<QQ", data, 28, 96_000, 48_000)
    assert len(decode_samples(bytes(data))) == 3 * SAMPLE_RATE


@pytest.mark.parametrize("extension", ["sph", "w64", "au", "caf", "avi"])
def test_truncated_pcm_file_is_rejected(encode_container, extension):
    if extension == "sph":
        data = encode_sphere(make_noise(3))
    else:
        codec = "pcm_s16be" if extension in ("au", "caf") else "pcm_s16le"
        data = encode_container(f"a.{extension}", codec, make_stepped_tone(3))
    assert len(decode_samples(data)) == 3 * SAMPLE_RATE
    with pytest.raises(AudioError, match="truncated"):
        decode_samples(data[: len(data) // 2])


@pytest.mark.parametrize(
    ("filename", "codec", "options"),
    [
        ("a.mp4", "aac", {"movflags": "empty_moov", "frag_duration": "1000000"}),
        ("a.flv", "aac", {}),
        ("a.mxf", "pcm_s16le", {"video_seconds": 4}),
    ],
)
def test_truncated_video_container_is_rejected(encode_container, filename, codec, options):
    data = encode_container(filename, codec, make_stepped_tone(4), **options)
    assert len(decode_samples(data)) / SAMPLE_RATE == pytest.approx(4, abs=0.1)
    with pytest.raises(AudioError, match="truncated"):
        decode_samples(data[: len(data) * 6 // 10])


def test_mix_of_out_of_phase_channels_is_skipped(corpus, extract, get_encoder_inputs):
    tone = make_tone(1, 440)
    write_file(corpus / "a.wav", np.stack([tone, make_noise(1, amplitude=0.002) - tone], 1))
    assert "channel='left'" in extract(corpus)["skipped"][0]["reason"]
    extract(corpus, channel="left")
    assert estimate_pitches(get_encoder_inputs()[0], 1) == [440]


def test_track_must_be_selected_and_changes_the_key(
    corpus, extract, get_encoder_inputs, read_column
):
    tracks = [make_stepped_tone(1), make_stepped_tone(1, base_frequency=900)]
    write_container(corpus / "a.mp4", "aac", *tracks, video_seconds=1)
    assert "`track=1` or `track=2`" in extract(corpus)["skipped"][0]["reason"]
    extract(corpus, track=1)
    first_track_keys = read_column("key")
    assert extract(corpus, track=2)["encoded"] == 1
    assert estimate_pitch_at(get_encoder_inputs()[0], 0) == 900
    assert read_column("key") != first_track_keys
    assert "no audio track 3" in extract(corpus, track=3)["skipped"][0]["reason"]


def test_camcorder_files_are_read_and_unsupported_files_are_counted(corpus, extract, read_column):
    for filename, codec, container_format, frequency, video_seconds in [
        ("a.MTS", "ac3", "mpegts", 600, 1),
        ("b.mpg", "mp2", "mpeg", 400, 1),
        ("c.m4v", "aac", "mp4", 400, 1),
        ("d.aifc", "pcm_s16be", "aiff", 400, 0),
    ]:
        tone = make_stepped_tone(1, base_frequency=frequency)
        options = {"container_format": container_format, "video_seconds": video_seconds}
        write_container(corpus / filename, codec, tone, **options)
    for filename in ("1.pdf", "2.PDF", "e.ds2"):
        write_file(corpus / filename, "x")
    assert has_note(extract(corpus), "2 .pdf, 1 .ds2")
    assert read_column("duration") == pytest.approx([1] * 4, abs=0.05)


@pytest.mark.parametrize(("filename", "codec"), [("a.ogg", "libopus"), ("a.ts", "mp2")])
def test_long_gap_is_not_treated_as_a_discontinuity(encode_container, filename, codec):
    data = encode_container(filename, codec, make_stepped_tone(16), dropped_interval=(2, 14))
    assert estimate_pitch_at(decode_samples(data), 15) == 1900


@pytest.mark.parametrize(("filename", "codec"), [("a.avi", "libmp3lame"), ("a.aac", "aac")])
def test_zeroed_bytes_never_silently_shift_later_audio(encode_container, filename, codec):
    data = bytearray(encode_container(filename, codec, make_stepped_tone(9), bit_rate=64_000))
    data[len(data) // 2 : len(data) // 2 + 8000] = bytes(8000)
    (waveform,) = decoding.decode_audio(io.BytesIO(data)).values()
    if codec == "aac":  # the stream does not record how much was lost
        assert waveform.unreliable_from_sample / SAMPLE_RATE == pytest.approx(4.5, abs=0.3)
    else:
        assert waveform.sample_count / SAMPLE_RATE == pytest.approx(9, abs=0.15)
    assert probe_bytes(data).digest_suffix == "+clock"


def test_concatenated_aac_with_two_sample_rates_has_its_full_duration(encode_container):
    data = encode_container("a.aac", "aac", make_stepped_tone(2))
    data += encode_container("b.aac", "aac", make_stepped_tone(2, 24_000), sample_rate=24_000)
    assert probe_bytes(data).sample_count / SAMPLE_RATE == pytest.approx(4, abs=0.2)
