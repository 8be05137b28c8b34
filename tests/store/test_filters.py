"""The filter expressions of `where`."""

import numpy as np
import pandas as pd
import pytest

from embedstore import UsageError
from embedstore.store.filters import compute_filter_mask

SEGMENTS = pd.DataFrame(
    {
        "speaker": ["007", "7", "NA", "x"],
        "age": pd.array([20, 30, None, 40], "Int64"),
        "phq-9": [1.5, 2, 3, 4],
        "my task": ["read aloud", "talk", "talk", None],
        "grade": pd.Categorical(
            ["low", "high", "low", "mid"], ["low", "mid", "high"], ordered=True
        ),
    }
)


@pytest.mark.parametrize(
    ("expression", "expected_rows"),
    [
        ("speaker == 007", [0]),
        ("Speaker='NA' or age>=40", [2, 3]),
        ("age != 20", [1, 3]),
        ("not age < 30", [1, 3]),
        ("`my task` in ['read aloud', talk] AND phq-9 > 1.5", [1, 2]),
        ("speaker not in (7, x)", [0, 2]),
        ("grade >= mid", [1, 3]),
        ("age is missing or `my task` is not missing and age > 20", [1, 2]),
        ("(age is missing or age = 20) and phq-9 < 2", [0]),
    ],
)
def test_expression_selects_rows(expression, expected_rows):
    assert np.flatnonzero(compute_filter_mask(SEGMENTS, expression)).tolist() == expected_rows


@pytest.mark.parametrize(
    "expression",
    [
        "",
        "age",
        "age >",
        "age > old",
        "agee > 1",
        "speaker == 07",
        "speaker > x",
        "age > 1 age",
        "(age > 1",
        "speaker == 'x",
        "__import__('os').system('true')",
        "age.max() > 1",
        "not " * 2000 + "age > 1",
    ],
    ids=lambda text: text[:30],
)
def test_invalid_expression_is_rejected(expression):
    with pytest.raises(UsageError):
        compute_filter_mask(SEGMENTS, expression)


def test_ordering_names_the_values_that_are_not_numbers():
    with pytest.raises(UsageError, match=r"numbers, but also '89\+'"):
        compute_filter_mask(pd.DataFrame({"age": ["70", "89+"]}), "age >= 65")
