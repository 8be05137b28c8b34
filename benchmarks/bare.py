"""Baselines without embedstore, on a directory with a Parquet table and a .npy file per layer.

Usage: `bare.py COMMAND DIRECTORY [ARGUMENT]`. Start-up is timed, so each command imports only what
it needs.
"""

import sys
from pathlib import Path

import numpy as np


def read_table(directory):
    import pandas as pd

    return pd.read_parquet(directory / "table.parquet")


def read_vectors(directory):
    """Return the mean-pooled vectors of layer 1."""
    return np.load(directory / "1.npy")[:, 0]


def export_arrays(directory):
    columns = {name: column.to_numpy(str) for name, column in read_table(directory).items()}
    np.savez(directory / "out.npz", x=read_vectors(directory), **columns)


def cross_validate_ridge(directory):
    """Fit ridge on one layer, selecting `alpha` within each fold's training speakers."""
    from sklearn.linear_model import RidgeClassifier
    from sklearn.model_selection import GridSearchCV, GroupKFold
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    table = read_table(directory)
    x = read_vectors(directory)
    y = table["group"].to_numpy(int)
    speakers = table["speaker"].factorize()[0]
    head = make_pipeline(StandardScaler(), RidgeClassifier(class_weight="balanced"))
    search = GridSearchCV(head, {"ridgeclassifier__alpha": [1e1, 1e3, 1e5]}, cv=GroupKFold(2))
    for train, test in GroupKFold(5).split(x, y, speakers):
        search.fit(x[train], y[train], groups=speakers[train]).predict(x[test])


def find_similar_speakers(directory, speaker):
    """Return the five speakers whose mean vectors are most cosine-similar to `speaker`'s."""
    import pandas as pd

    means = pd.DataFrame(read_vectors(directory)).groupby(read_table(directory)["speaker"]).mean()
    unit_vectors = means.to_numpy() / np.linalg.norm(means, axis=1, keepdims=True)
    query = unit_vectors[means.index.get_loc(speaker)]
    return list(means.index[np.argsort(-unit_vectors @ query)[1:6]])


# Keyed by the embedstore command that each one is compared with.
COMMANDS = {
    "export": export_arrays,
    "sweep": cross_validate_ridge,
    "similar": find_similar_speakers,
}

if __name__ == "__main__":
    COMMANDS[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
