"""Plain WAV and FLAC files give exactly what the general decoder gives."""

import io

import av
import numpy as np
import pytest

from embedstore.audio import decoding, plain_formats
from embedstore.errors import AudioError


def encode_noise(codec, sample_rate=16_000, channel_count=1, seconds=1.3):
    """Return a file of noise: FLAC, or else WAV."""
    length = int(seconds * sample_rate)
    samples = np.random.default_rng(0).integers(-3000, 3000, (1, length * channel_count), np.int16)
    layout = "mono" if channel_count == 1 else "stereo"
    frame = av.AudioFrame.from_ndarray(samples, "s16", layout)
    frame.sample_rate = sample_rate
    file = io.BytesIO()
    with av.open(file, "w", "flac" if codec == "flac" else "wav") as container:
        stream = container.add_stream(codec, sample_rate, layout=layout)
        container.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()


def describe_decoding(content):
    """Return everything that probing and decoding `content` give, or their error."""
    try:
        info = decoding.probe_audio(io.BytesIO(content))
        waveforms = decoding.decode_audio(io.BytesIO(content), [-1, 0, 1])
    except AudioError as error:
        return str(error)
    return info, {
        channel: (
            waveform.read([(0, waveform.sample_count)]).tobytes(),
            waveform.gaps,
            waveform.source_format,
            waveform.error_message,
        )
        for channel, waveform in waveforms.items()
    }


def describe_general_decoding(content):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plain_formats, "parse_plain_header", lambda *_: None)
        return describe_decoding(content)


@pytest.mark.parametrize("codec", ["pcm_s16le", "flac"])
@pytest.mark.parametrize(
    ("sample_rate", "channel_count", "seconds"),
    [(16_000, 1, 9), (16_000, 2, 1), (8000, 1, 1), (44_100, 2, 3.5), (48_000, 1, 0.01)],
)
def test_plain_file_needs_no_demuxer(codec, sample_rate, channel_count, seconds, monkeypatch):
    content = encode_noise(codec, sample_rate, channel_count, seconds)
    expected = describe_general_decoding(content)
    monkeypatch.setattr(av, "open", None)
    assert describe_decoding(content) == expected


@pytest.mark.parametrize("codec", ["pcm_s16le", "flac"])
@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: content[:30],
        lambda content: content[:-1],
        lambda content: content[: len(content) // 2],
        lambda content: content[:15_000] + content[25_000:],
        lambda content: content[:20_000] + bytes(50) + content[20_050:],
        lambda content: content + content,
        lambda content: content + b"TAG" + bytes(125),
    ],
)
def test_corrupt_file_is_treated_as_by_the_general_decoder(codec, corrupt):
    content = corrupt(encode_noise(codec))
    assert describe_decoding(content) == describe_general_decoding(content)


def test_flac_with_an_understated_length_is_not_decoded_at_once(monkeypatch):
    content = bytearray(encode_noise("flac", seconds=20))
    content[22:26] = (1000).to_bytes(4)
    file = io.BytesIO(content)
    monkeypatch.setattr(av, "Packet", None)
    assert plain_formats.decode_flac_frames(file, plain_formats.parse_plain_header(file, 1)) is None
