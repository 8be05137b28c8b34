"""The `rows` argument of `Features`."""

import pytest

import embedstore
from embedstore import UsageError


def test_column_of_zeros_and_ones_is_rejected_as_ambiguous(trained_store):
    snapshot = embedstore.open(trained_store)
    features = snapshot.features()
    ill = snapshot.segments["ill"]
    for rows in (ill, ill.to_numpy(), ill.tolist()):
        with pytest.raises(UsageError, match="rows == 1"):
            features.pooled(1, rows=rows)
    assert len(features.pooled(1, rows=ill == 1)) == 80
    assert len(features.pooled(1, rows=[0, 1])) == 2
