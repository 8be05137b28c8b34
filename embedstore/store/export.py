"""Export a store's segments and pooled vectors to one file."""

import zipfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import IO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from embedstore import defaults
from embedstore.embedding.arrays import POOLING_STATISTICS, parse_layers
from embedstore.errors import UsageError
from embedstore.option_names import format_command, format_option
from embedstore.paths import PathLike, resolve_local_path
from embedstore.store.feature_sets import FeatureSetSpec
from embedstore.store.missing_codes import MissingCodesArgument
from embedstore.store.output_files import open_output_file
from embedstore.store.reader import Store
from embedstore.store.results import ExportResult
from embedstore.text import escape_formulas

_BLOCK_BYTES = 64 << 20

# For each exported array, a function that reads a slice of its rows.
type VectorReaders = dict[str, Callable[[slice], np.ndarray]]


def export(
    store: PathLike,
    out: PathLike,
    *,
    model: str | None = None,
    layers: str | int | Iterable[int] = defaults.LAYERS,
    stats: str | Iterable[str] | None = None,
    missing: MissingCodesArgument = None,
    force: bool = False,
) -> ExportResult:
    """Write a store's segments, labels and pooled vectors to one file.

    The arrays have names such as `layer6_mean`, and named features keep their column names. The
    columns `encoder_name` and `encoder_revision` say what produced them. The file is written
    atomically, and only its owner can read it.

    Parameters
    ----------
    store : str or path-like
        The store's directory.
    out : str or path-like
        The file to write. Its suffix selects the format: .npz, .h5, .hdf5, .parquet or .csv.
    model : str, optional
        The feature set to export, if the store has several.
    layers : str, int or list of int
        The layers to export, such as `"6,8"`, `"0-3"` or `"all"`.
    stats : str or list of str, optional
        Any of `mean`, `std` and `max`. By default all three, but only `mean` for CSV.
    missing : str, float or list of them, optional
        Codes that denote a missing label, as for `open`.
    force : bool
        Replace `out` if it exists.

    Returns
    -------
    ExportResult
        The file's path, its number of rows and the names of its arrays.

    Raises
    ------
    CoverageError
        If a segment has no vectors in the feature set.
    StoreError
        If the store does not exist or is corrupt.
    UsageError
        If `out` exists or has an unknown suffix, or a label has the name of an exported array.
    """
    path = resolve_local_path(out)
    suffix = path.suffix.lower()
    if suffix not in _WRITERS:
        raise UsageError(f"Cannot export to {path.name}. Use one of: {', '.join(_WRITERS)}.")
    if path.exists() and not force:
        raise UsageError(f"{out} exists. Pass {format_option('force', True)} to replace it.")
    snapshot = Store(store, missing)
    features = snapshot.features(model)
    segments = snapshot.segments
    statistics = _parse_statistics(stats, suffix)
    layer_indices = parse_layers(layers, features.layers, features.name)

    vector_readers: VectorReaders = {}
    if features.columns:
        named_features = features.table().set_axis(segments.index)
    else:
        named_features = segments[[]]
        vector_readers = {
            f"layer{layer}_{statistic}": partial(features.pooled, layer, statistic)
            for layer in layer_indices
            for statistic in statistics
        }
    array_names = [*vector_readers, *named_features]
    provenance = _build_provenance_columns(features.spec, segments.index)
    if conflicts := sorted({*array_names, *provenance} & set(segments)):
        raise UsageError(f"The label {conflicts[0]} has the name of an exported array. Rename it.")
    with open_output_file(path) as file:
        table = pd.concat([segments, provenance, named_features], axis=1)
        _WRITERS[suffix](file, table, vector_readers)
    return {"path": str(path), "segments": len(segments), "arrays": array_names}


def _build_provenance_columns(spec: FeatureSetSpec, index: pd.Index) -> pd.DataFrame:
    """Return constant columns, which CSV can hold too, and which survive a merge of exports."""
    revision = spec.revision
    if not revision:  # a local checkpoint, or features without weights
        revision = f"sha256:{spec.weights_hash}" if spec.weights_hash else f"set:{spec.id}"
    return pd.DataFrame({"encoder_name": spec.public_name, "encoder_revision": revision}, index)


def _parse_statistics(stats: str | Iterable[str] | None, suffix: str) -> list[str]:
    if stats is None:
        return ["mean"] if suffix == ".csv" else list(POOLING_STATISTICS)
    return stats.replace(" ", "").split(",") if isinstance(stats, str) else list(stats)


def _iter_arrays(
    segments: pd.DataFrame, vector_readers: VectorReaders
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each column as a NumPy array. A null is an empty string, or NaN among numbers."""
    for name, column in segments.items():
        escaped_name = name.replace("%", "%25").replace("/", "%2F")  # a slash would start a group
        if not pd.api.types.is_numeric_dtype(column):
            yield escaped_name, column.astype("str").fillna("").to_numpy(object).astype(str)
        elif column.hasnans:
            yield escaped_name, column.to_numpy(float, na_value=np.nan)
        else:
            yield escaped_name, column.to_numpy()
    for name, read_vectors in vector_readers.items():
        yield name, read_vectors(slice(None))


def _iter_row_blocks(
    segments: pd.DataFrame, vector_readers: VectorReaders
) -> Iterator[tuple[pd.DataFrame, dict[str, np.ndarray]]]:
    """Yield at least one block of rows, each with about `_BLOCK_BYTES` of vectors."""
    row_bytes = sum(read(slice(0, 0)).shape[1] * 4 for read in vector_readers.values())
    rows_per_block = max(1, _BLOCK_BYTES // max(row_bytes, 1))
    for start in range(0, max(len(segments), 1), rows_per_block):
        rows = slice(start, start + rows_per_block)
        yield segments.iloc[rows], {name: read(rows) for name, read in vector_readers.items()}


def _write_npz(file: IO[bytes], segments: pd.DataFrame, vector_readers: VectorReaders) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in _iter_arrays(segments, vector_readers):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def _write_hdf5(file: IO[bytes], segments: pd.DataFrame, vector_readers: VectorReaders) -> None:
    import h5py

    with h5py.File(file, "w") as root_group:
        for name, array in _iter_arrays(segments, vector_readers):
            if array.dtype.kind != "U":
                root_group[name] = array
            elif "\0" in "".join([name, *array.tolist()]):
                raise UsageError(
                    f"The column {name!r} contains a NUL character, which HDF5 cannot store. "
                    f"Correct it with {format_command('label')}, or export to .parquet."
                )
            else:
                root_group[name] = array.astype(h5py.string_dtype())


def _write_parquet(file: IO[bytes], segments: pd.DataFrame, vector_readers: VectorReaders) -> None:
    def iter_tables() -> Iterator[pa.Table]:
        for rows, arrays in _iter_row_blocks(segments, vector_readers):
            table = pa.Table.from_pandas(rows, preserve_index=False)
            for name, array in arrays.items():
                vectors = pa.FixedSizeListArray.from_arrays(array.reshape(-1), array.shape[1])
                table = table.append_column(name, vectors)
            yield table

    tables = iter_tables()
    first_table = next(tables)
    with pq.ParquetWriter(file, first_table.schema, use_dictionary=list(segments)) as writer:
        writer.write_table(first_table)
        for table in tables:
            writer.write_table(table)


def _write_csv(file: IO[bytes], segments: pd.DataFrame, vector_readers: VectorReaders) -> None:
    import pyarrow.csv

    file.write("\ufeff".encode())  # without a byte-order mark, Excel assumes a legacy encoding
    for block_index, (rows, arrays) in enumerate(_iter_row_blocks(segments, vector_readers)):
        columns = {}
        for name, column in rows.items():
            header = escape_formulas(pd.Series([name]))[0]
            is_numeric = pd.api.types.is_numeric_dtype(column)
            columns[header] = column if is_numeric else escape_formulas(column)
        for name, array in arrays.items():
            for dimension, values in enumerate(np.ascontiguousarray(array.T)):
                columns[f"{name}_{dimension}"] = values
        options = pyarrow.csv.WriteOptions(include_header=block_index == 0)
        pyarrow.csv.write_csv(pa.table(columns), file, options)


_WRITERS = {
    ".npz": _write_npz,
    ".h5": _write_hdf5,
    ".hdf5": _write_hdf5,
    ".parquet": _write_parquet,
    ".csv": _write_csv,
}
