"""Stores of synthetic vectors, written without audio or an encoder. Tests use them too."""

import hashlib

import numpy as np
import pandas as pd

from embedstore.audio.conditions import CONDITION_COLUMNS, CONDITION_GROUPS, FILE_FORMAT_GROUP
from embedstore.embedding.arrays import EncodedChunk
from embedstore.store import conditions, layout
from embedstore.store.catalog import write_delta
from embedstore.store.feature_sets import FeatureSetSpec, FeatureSetWriter
from embedstore.store.reader import Store

_SAMPLES_PER_SEGMENT = 16_000
# These limits give parts of about the size that extracting with wav2vec2-base writes.
_MAX_PART_ROWS = 800
_MAX_PART_BYTES = 96 << 20
_SOURCE_ID = "x"
_SOURCE_RECORD = {
    "name": "synthetic",
    "location": "synthetic",
    "corpus": "manifest",
    "options": {},
    "ordered": {},
    "turns": False,
    "finished": True,
    "population": None,
    "speaker_prefix": "",
}


def make_segment_key(number):
    return hashlib.sha256(b"%d" % number).hexdigest()[:32]


def write_store(
    path,
    table,
    pooled,
    name="synthetic",
    frames=None,
    format="zarr",
    extra=None,
    first_position=0,
    spec=None,
):
    """Add one segment for each row of `table` to the store at `path`, and return `path`.

    `table` has `speaker`, labels, and optionally `key` numbers. `pooled` yields each row's
    (layers, 3, dim) array, and `frames` maps a layer to each row's frames. Segment ids count from
    `first_position`. Without `spec`, the feature set is built from `name` and `extra`.
    """
    keys = [make_segment_key(number) for number in table.get("key", range(len(table)))]
    writer = None
    for row, (key, vectors) in enumerate(zip(keys, pooled, strict=True)):
        if writer is None:
            identity = {"name": name, "precision": "float32"}
            spec = spec or FeatureSetSpec(
                identity, name, name, None, len(vectors), vectors.shape[-1], extra or {}
            )
            writer = FeatureSetWriter(layout.create_store(path), spec, format)
        arrays = {f"frames/{layer}": rows[row] for layer, rows in (frames or {}).items()}
        frame_count = len(next(iter(arrays.values()))) if arrays else 1
        arrays["pooled"] = vectors
        writer.add_chunk(EncodedChunk(key, 0, 1, _SAMPLES_PER_SEGMENT, frame_count, arrays))
        if (row + 1) % _MAX_PART_ROWS == 0 or writer.buffered_bytes > _MAX_PART_BYTES:
            writer.flush()
    writer.flush()
    catalog_rows = _build_catalog_rows(table, keys, first_position)
    write_delta(path, listed=catalog_rows, sources={_SOURCE_ID: _SOURCE_RECORD})
    return path


def _build_catalog_rows(table, keys, first_position):
    labels = table.drop(columns="key", errors="ignore").astype("str")
    labels = labels.add_prefix("label:").rename(columns={"label:speaker": "speaker"})
    positions = range(first_position, first_position + len(table))
    ids = pd.RangeIndex(positions).astype("str")
    return labels.assign(
        source=_SOURCE_ID,
        id=ids,
        entry=ids,
        path="/" + ids,
        key=keys,
        channel=-1,
        name=ids,
        member="",
        spans="0:",
        digest=[key + key[::-1] for key in keys],
        position=positions,
        copy=0,
        start=0,
        end=_SAMPLES_PER_SEGMENT,
        samples=_SAMPLES_PER_SEGMENT,
    )


def add_conditions(path):
    """Give each speaker random recording conditions, so that sweeps check them. Return `path`."""
    segments = Store(path).segments
    speaker_indices = segments["speaker"].factorize()[0]
    shape = (speaker_indices.max() + 1, len(CONDITION_COLUMNS))
    speaker_conditions = np.random.default_rng(1).standard_normal(shape, "f4")
    format_columns = [CONDITION_COLUMNS.index(name) for name in CONDITION_GROUPS[FILE_FORMAT_GROUP]]
    speaker_conditions[:, format_columns] = 1
    conditions_by_key = dict(zip(segments["key"], speaker_conditions[speaker_indices], strict=True))
    conditions.write_conditions(path, conditions_by_key, "zarr")
    return path


def make_speaker_vectors(speakers, signal, layers=13, dim=768, seed=0):
    """Yield a (layers, 3, dim) array for each of the speaker indices `speakers`.

    As in an encoder's output, the columns are correlated, each layer depends on the previous one,
    and the speaker effect is strong. The effect of `signal` is weak and peaks in the middle layers.
    """
    rng = np.random.default_rng(seed)
    rotation, _ = np.linalg.qr(rng.normal(size=(dim, dim)))
    mixing_matrix = np.float32(rotation * np.arange(1, dim + 1)[:, None] ** -0.5)
    speaker_effects = rng.standard_normal((speakers.max() + 1, 3, dim), "f4")
    signal_direction = rng.standard_normal((3, dim), "f4") * 2.5 * dim**-0.5
    for rows in np.array_split(np.arange(len(speakers)), 1 + len(speakers) // 500):
        state = rng.standard_normal((len(rows), 3, dim), "f4")
        layer_outputs = []
        for layer in range(layers):
            state = 0.9 * state + 0.44 * rng.standard_normal(state.shape, "f4")
            strength = np.sin(np.pi * (layer + 1) / (layers + 1)) * signal[rows, None, None]
            latent = np.float32(
                state + 0.6 * speaker_effects[speakers[rows]] + strength * signal_direction
            )
            layer_outputs.append((latent.reshape(-1, dim) @ mixing_matrix).reshape(latent.shape))
        yield from np.stack(layer_outputs, axis=1)
