"""Labeled datasets and stores of synthetic vectors, for tests that need no encoder."""

import numpy as np
import pandas as pd
from synthetic import write_store

from embedstore.heads.evaluation.dataset import build_labeled_dataset
from embedstore.message_log import MessageLog

FAST_SWEEP_OPTIONS = {"heads": "ridge", "layers": "1,2"}
MARKUP_LABEL = "<script>$\\x$"  # needs escaping in HTML and in matplotlib's mathtext
# Unique strings, to search for in a store after `forget`.
WITHDRAWN_SPEAKER = "withdrawn-person"
PRIVATE_LABEL = "private-remark"


def make_dataset(speakers, labels, keys=None, columns=None, **options):
    """Return a labeled dataset whose target column `y` holds `labels`."""
    keys = range(len(labels)) if keys is None else keys
    base_columns = {"speaker": np.array(speakers).astype(str), "key": keys, "y": labels}
    return build_labeled_dataset(
        pd.DataFrame(base_columns | (columns or {})), "y", MessageLog(), **options
    )


def make_store(path, name="synthetic", signal_strength=3.0, flipped_fold=None, **store_options):
    """Write a store of 30 speakers with 8 segments each, and return its path.

    Layer 2 encodes `ill` where `task` is "talk", and layer 1 encodes `mood`. The `ill` labels
    of `flipped_fold` are inverted after the vectors are generated.
    """
    rng = np.random.default_rng(0)
    speakers = np.arange(240) // 8
    table = pd.DataFrame({"speaker": speakers, "ill": (speakers % 3 == 0).astype(int)})
    table["coin"] = rng.integers(0, 2, 30)[speakers]
    mood_indices = rng.integers(0, 3, 240)
    table["mood"] = np.array(["calm", "sad", MARKUP_LABEL])[mood_indices]
    table["task"] = np.tile(["talk", "read"], 120)
    table["sex"] = np.array(["f", "m"])[speakers % 2]
    table["age"] = 30 + 20 * table["ill"] + speakers % 5
    table["fold"] = speakers // 6
    table["phq"] = 14 * table["ill"] + speakers % 4

    vectors = rng.normal(size=(240, 4, 3, 24)) * 0.5  # (segments, layers, statistics, dim)
    vectors += rng.normal(size=(30, 4, 3, 24))[speakers]
    ill_signal = (table["ill"] * (table["task"] == "talk")).to_numpy()
    vectors[:, 2, :, :6] += signal_strength * ill_signal[:, None, None]
    mood_signal = np.repeat(np.eye(3)[mood_indices], 4, axis=1)
    vectors[:, 1, :, :12] += signal_strength * mood_signal[:, None]
    if flipped_fold is not None:
        table.loc[table["fold"] == flipped_fold, "ill"] = 1 - table["ill"]
    frames = {
        layer: [
            np.tile(segment_vectors[layer, 0], (3 + index % 4, 1))
            for index, segment_vectors in enumerate(vectors)
        ]
        for layer in (1, 2)
    }
    return write_store(path, table, np.float32(vectors), name, frames, **store_options)


def make_signal_store(path, table, signal, name="synthetic", layer_count=1, seed=0):
    """Write a store whose vectors are each row's `signal` plus noise, and return its path."""
    noise = np.random.default_rng(seed).normal(0, 0.3, (len(table), layer_count, 3, 4))
    return write_store(path, table, np.float32(noise + np.reshape(signal, (-1, 1, 1, 1))), name)
