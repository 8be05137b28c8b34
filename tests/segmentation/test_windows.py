import pytest

from embedstore.audio.spans import format_spans
from embedstore.segmentation.windows import iter_windows


@pytest.mark.parametrize(
    ("length", "window_length", "hop_length", "expected"),
    [
        (7, 10, 5, ["0:"]),
        (10, 10, 5, ["0:"]),
        (24, 10, 5, ["0:10", "5:15", "10:20"]),
        (24, 10, 10, ["0:10", "10:20"]),
        (25, 10, 10, ["0:10", "10:20", "20:25"]),
        (29, 10, 20, ["0:10", "20:29"]),
        (19, 10, 20, ["0:10"]),
    ],
)
def test_tail_window_needs_half_a_window_of_new_audio(length, window_length, hop_length, expected):
    windows = iter_windows([(0, None)], length, window_length, hop_length)
    assert list(map(format_spans, windows)) == expected
