"""Encoding and decoding synthetic recordings in any container format."""

import io

import av
import numpy as np

from embedstore.audio import decoding
from helpers.audio import make_tone

CODECS_BY_EXTENSION = {
    "flac": "flac",
    "mp3": "libmp3lame",
    "m4a": "aac",
    "ogg": "libopus",
    "webm": "libopus",
    "aiff": "pcm_s16be",
    "wav": "pcm_f32le",
}
VIDEO_FRAME_RATE = 25


def make_stepped_tone(seconds, sample_rate=48_000, base_frequency=400):
    """Return a waveform whose nth second is a tone of `base_frequency` + 100 n Hz."""
    tones = [make_tone(1, base_frequency + 100 * second, sample_rate) for second in range(seconds)]
    return np.concatenate(tones)


def encode_audio_file(path, waveform, sample_rate=48_000):
    """Write a mono file with the codec for the extension of `path`, and return its bytes."""
    with av.open(path, "w") as container:
        codec = CODECS_BY_EXTENSION[path.suffix[1:]]
        stream = container.add_stream(codec, sample_rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(waveform[None], "flt", "mono")
        frame.rate = sample_rate
        frame.pts = 0
        container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path.read_bytes()


def write_container(
    path,
    codec,
    *tracks,
    sample_rate=48_000,
    video_seconds=0,
    start_seconds=0,
    dropped_interval=(0, 0),
    bit_rate=None,
    container_format=None,
    **muxer_options,
):
    """Write one audio stream for each waveform in `tracks`, and return `path`.

    The audio begins at `start_seconds`. Packets inside `dropped_interval` (seconds) are omitted.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    drop_start, drop_end = dropped_interval
    with av.open(str(path), "w", format=container_format, options=muxer_options) as container:
        if video_seconds:
            video_stream = container.add_stream("mpeg2video", VIDEO_FRAME_RATE, width=16, height=16)
        layouts = ["mono" if track.ndim == 1 else "stereo" for track in tracks]
        streams = [container.add_stream(codec, sample_rate, layout=layout) for layout in layouts]
        if bit_rate:
            for stream in streams:
                stream.codec_context.bit_rate = bit_rate
        if video_seconds:
            for frame_index in range(VIDEO_FRAME_RATE * video_seconds):
                video_frame = av.VideoFrame.from_ndarray(np.zeros((24, 16), "u1"), "yuv420p")
                video_frame.pts = frame_index
                container.mux(video_stream.encode(video_frame))
            container.mux(video_stream.encode())
        for stream, track, layout in zip(streams, tracks, layouts, strict=True):
            frame = av.AudioFrame.from_ndarray(np.atleast_2d(track), "fltp", layout)
            frame.rate = sample_rate
            frame.pts = start_seconds * sample_rate
            for packet in stream.encode(frame) + stream.encode():
                if not drop_start < packet.pts * packet.time_base < drop_end:
                    container.mux(packet)
    return path


def decode_samples(source, **decode_options):
    """Return all samples of `source`, which is a path or the bytes of a file."""
    content = source if isinstance(source, bytes) else source.read_bytes()
    (waveform,) = decoding.decode_audio(io.BytesIO(content), **decode_options).values()
    return waveform.read([(0, waveform.sample_count)])
