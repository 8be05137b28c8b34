"""Inspecting the results of commands."""

from pathlib import Path

import pandas as pd

import embedstore


def has_note(result, text):
    """Return whether any message in `result["notes"]` contains `text`."""
    return any(text in note for note in result["notes"])


def read_predictions(result):
    """Return the predictions table of the run that `result` describes."""
    return pd.read_parquet(Path(result["run"], "predictions.parquet"))


def read_feature_table(store, model=None):
    """Return the named features of `model` in the store at `store`, as a DataFrame."""
    return embedstore.open(store).features(model).table()
