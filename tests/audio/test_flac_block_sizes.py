"""FLAC streams whose block size varies, in the current framing and in the one before 2007."""

import gc
import io
import itertools
import struct
import warnings

import numpy as np
import pytest

from embedstore.audio import SAMPLE_RATE, decoding
from embedstore.audio.spans import MIX_CHANNEL
from embedstore.audio.waveform import Waveform

VARIABLE_BLOCK_SIZES = [4608, 2304, 576, 4608, 1152, 2304] * 3 + [1000]
SAMPLES = np.random.default_rng(0).integers(1, 100, 50)


def compute_crc(data, polynomial, bit_count):
    crc = 0
    for byte in data:
        crc ^= byte << bit_count - 8
        for _ in range(8):
            crc = crc << 1 ^ (polynomial if crc >> bit_count - 1 else 0)
    return crc.to_bytes(bit_count // 8)


def encode_flac(block_sizes, framing, lost_index=None):
    """Return a mono 16-bit stream in which each block repeats one of SAMPLES."""
    properties = SAMPLE_RATE << 44 | 15 << 36 | sum(block_sizes)
    data = b"fLaC\x80\0\0\x22" + struct.pack(
        ">HH6xQ16x", min(block_sizes), max(block_sizes), properties
    )
    starts = itertools.accumulate(block_sizes, initial=0)
    for index, (block_size, start) in enumerate(zip(block_sizes, starts, strict=False)):
        number = index if framing == "fixed" else start
        header = bytes([0xFF, 0xF9 if framing == "variable" else 0xF8, 0x70, 0x08])
        header += chr(number).encode(errors="surrogatepass") + (block_size - 1).to_bytes(2)
        frame = header + compute_crc(header, 0x107, 8) + b"\0" + int(SAMPLES[index]).to_bytes(2)
        if index != lost_index:
            data += frame + compute_crc(frame, 0x18005, 16)
    return io.BytesIO(data)


def decode_integers(file):
    waveform = decoding.decode_audio(file)[MIX_CHANNEL]
    return np.rint(waveform.read([(0, waveform.sample_count)]) * 32768)


@pytest.mark.parametrize(
    ("framing", "block_sizes"),
    [
        ("legacy", VARIABLE_BLOCK_SIZES),
        ("variable", VARIABLE_BLOCK_SIZES),
        ("fixed", [4096] * 12 + [1000]),  # its header counts the last block as the minimum
    ],
)
def test_every_framing_decodes_to_the_encoded_samples(framing, block_sizes):
    expected = np.repeat(SAMPLES[: len(block_sizes)], block_sizes)
    np.testing.assert_array_equal(decode_integers(encode_flac(block_sizes, framing)), expected)


def test_lost_frame_of_legacy_stream_does_not_shift_later_audio():
    block_values = SAMPLES[: len(VARIABLE_BLOCK_SIZES)].copy()
    block_values[6] = 0
    decoded = decode_integers(encode_flac(VARIABLE_BLOCK_SIZES, "legacy", lost_index=6))
    np.testing.assert_array_equal(decoded, np.repeat(block_values, VARIABLE_BLOCK_SIZES))


def test_discarded_waveform_closes_its_file():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        Waveform.from_samples(np.zeros(10, np.float32))
        gc.collect(0)
    assert not caught
