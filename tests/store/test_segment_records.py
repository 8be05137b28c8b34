"""The JSON form of segments."""

import json

import numpy as np
import pandas as pd

from embedstore.store.segments import to_json_records


def test_records_are_json_serializable_for_every_label_type():
    segments = pd.DataFrame(
        {"id": ["a", "b"], "speaker": "s", "start": 0.0, "end": 1.0, "duration": 1.0}
        | {"age": [30, 40], "phq": pd.array([None, 3], "Int64"), "site": ["x", None]}
    )
    records = json.loads(json.dumps(to_json_records(segments, np.array([1, 0]))))
    assert records[0]["labels"] == {"age": 40, "phq": 3}
    assert records[1]["labels"] == {"age": 30, "site": "x"}
