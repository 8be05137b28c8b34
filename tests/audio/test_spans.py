import hashlib

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from embedstore.audio.spans import compute_segment_key, split_spans_evenly


def list_sample_indices(spans):
    return [index for start, end in spans for index in range(start, end)]


def test_segment_key_format_is_stable():
    assert compute_segment_key("ab", "0:", -1) == hashlib.sha256(b"ab|0:|-1").hexdigest()[:32]


@given(st.lists(st.integers(1, 50), min_size=2, max_size=8), st.integers(1, 40))
def test_chunks_are_equal_and_contain_every_sample_once(increments, max_length):
    bounds = np.cumsum(increments).tolist()
    spans = list(zip(bounds[::2], bounds[1::2], strict=False))
    chunks = [list_sample_indices(chunk) for chunk in split_spans_evenly(spans, max_length)]
    chunk_lengths = [len(chunk) for chunk in chunks]
    assert [index for chunk in chunks for index in chunk] == list_sample_indices(spans)
    assert max(chunk_lengths) <= max_length
    assert max(chunk_lengths) <= min(chunk_lengths) + 1
