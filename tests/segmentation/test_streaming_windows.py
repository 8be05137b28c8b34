import tracemalloc
from itertools import pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from embedstore.segmentation.streaming import StreamSegmenter
from embedstore.segmentation.windows import iter_windows
from helpers.audio import SAMPLE_RATE


@given(
    length=st.integers(1, 9000),
    window_length=st.integers(400, 3000),
    hop_length=st.integers(320, 4000),
    message_offsets=st.lists(st.integers(0, 36_000)),
)
def test_stream_windows_match_file_windows_for_any_message_sizes(
    length, window_length, hop_length, message_offsets
):
    samples = np.arange(length, dtype="<f4")
    data = samples.tobytes()
    segmenter = StreamSegmenter(
        window_length / SAMPLE_RATE, hop_length / SAMPLE_RATE, SAMPLE_RATE, "f32le", 1
    )
    windows = []
    for start, end in pairwise([0, *sorted(message_offsets), len(data)]):
        windows += segmenter.push_pcm(data[start:end])
    windows += segmenter.flush()
    expected_spans = iter_windows([(0, None)], length, window_length, hop_length)
    expected = [samples[start:end].tolist() for [(start, end)] in expected_spans]
    assert [window.samples.tolist() for window in windows] == expected


def test_peak_memory_is_independent_of_stream_duration():
    segmenter = StreamSegmenter(5, 2.5, SAMPLE_RATE, "s16le", 1)
    one_second = bytes(2 * SAMPLE_RATE)
    peak_bytes = {}
    tracemalloc.start()
    for seconds in (60, 3600):
        tracemalloc.reset_peak()
        window_count = sum(1 for _ in range(seconds) for _ in segmenter.push_pcm(one_second))
        assert window_count >= seconds / 2.5 - 1
        _, peak_bytes[seconds] = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes[3600] < 1.2 * peak_bytes[60]
