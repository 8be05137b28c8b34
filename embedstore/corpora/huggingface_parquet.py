"""One Parquet file of a Hugging Face dataset, whose rows embed their audio or link to it."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PureWindowsPath

import numpy as np
import pyarrow as pa

from embedstore import tables
from embedstore.audio import parquet_audio
from embedstore.corpora import audio_paths, manifest, time_columns
from embedstore.corpora.listing import ReadOptions, SourceListing
from embedstore.errors import SourceError, UsageError
from embedstore.message_log import MessageLog, SilentMessageLog, format_values
from embedstore.option_names import format_option
from embedstore.tables import TextTable, parquet

SPEAKER_ALIASES = (*manifest.COLUMN_ALIASES["speaker"], "client_id")


def has_audio_column(path: Path) -> bool:
    if path.suffix.lower() != ".parquet" or not path.is_file():
        return False
    import pyarrow.parquet as pq

    with suppress(pa.ArrowException, OSError):
        schema = pq.read_schema(path)
        return bool(parquet_audio.find_audio_columns(schema) or _has_decoded_audio(schema))
    # A shard that is cut short must be reported, and not passed over.
    return "-of-" in path.name


def list_shard(path: Path, root: Path, options: ReadOptions, notes: MessageLog) -> SourceListing:
    """List the rows of `path`, without keeping any audio in memory. Raises SourceError."""
    try:
        table, file_names, embedded_mask = _read_shard(path, notes)
    except (pa.ArrowException, OSError) as error:
        raise SourceError(f"{path} is not readable Parquet ({error}).") from error
    if embedded_mask.any():
        options = replace(options, times=_choose_time_unit(table, options.times, notes))

    paths = table["path"].map(audio_paths.make_recipe_path_resolver(path.parent)).astype("str")
    listing = manifest.list_table(table, options, notes, paths=paths, root=root)
    segments = listing.segments.copy()
    row_numbers = segments.index[embedded_mask[segments.index - 1]]
    segments.loc[row_numbers, "member"] = [
        parquet_audio.format_member(number - 1, PureWindowsPath(file_names[number - 1]).name)
        for number in row_numbers
    ]
    segments.loc[row_numbers, "name"] += "/" + segments.loc[row_numbers, "member"]
    return replace(listing, segments=segments)


def _has_decoded_audio(schema: pa.Schema) -> bool:
    return any(
        pa.types.is_struct(field.type) and {"array", "sampling_rate"} <= set(field.type.names)
        for field in schema
    )


def _read_shard(path: Path, notes: MessageLog) -> tuple[TextTable, list[str], np.ndarray]:
    """Return the table, and each row's file name and whether its audio is embedded.

    The `path` of an embedded row is the shard itself.
    """
    import pyarrow.parquet as pq

    schema = pq.read_schema(path)
    audio_column = _choose_audio_column(path, schema)
    other_fields = [field for field in schema if field.name != audio_column]
    label_names = [field.name for field in other_fields if _is_label_type(field.type)]
    if ignored_names := [field.name for field in other_fields if field.name not in label_names]:
        notes.info(f"Ignored the columns of arrays or files: {format_values(ignored_names)}.")
    has_file_names = pa.types.is_struct(schema.field(audio_column).type)
    path_columns = [f"{audio_column}.path"] if has_file_names else []
    try:
        columns = parquet.read_within_limits(path, [*label_names, *path_columns])
    except SourceError as error:
        raise SourceError(f"{path}: {error}.") from error

    embedded_mask = parquet_audio.find_embedded_rows(path)
    file_names = [""] * len(embedded_mask)
    if has_file_names:
        file_names = [name or "" for name in columns[audio_column].flatten()[0].to_pylist()]
    arrays = {
        "label_path" if name.lower() == "path" else name: _decode_classes(columns, name, schema)
        for name in label_names
    }
    arrays["path"] = pa.array(
        path.name if is_embedded else name
        for name, is_embedded in zip(file_names, embedded_mask, strict=True)
    )
    buffer = pa.BufferOutputStream()
    pq.write_table(pa.table(arrays), buffer)
    table = tables.read_table(
        path,
        ["path"],
        SilentMessageLog(),
        aliases={"speaker": SPEAKER_ALIASES},
        content=buffer.getvalue().to_pybytes(),
    )
    return table, file_names, embedded_mask


def _choose_audio_column(path: Path, schema: pa.Schema) -> str:
    names = parquet_audio.find_audio_columns(schema)
    if len(names) > 1:
        raise SourceError(
            f"{path} has several columns of audio: {format_values(names)}. Name one `audio`."
        )
    if not names:
        raise SourceError(
            f"{path} embeds its audio as arrays of samples, which are not read. Save the dataset "
            "again after `cast_column('audio', Audio())`."
        )
    return names[0]


def _is_label_type(data_type: pa.DataType) -> bool:
    """Return False for bytes and for lists of numbers, such as images and precomputed features."""
    if pa.types.is_struct(data_type):
        return all(_is_label_type(field.type) for field in data_type)
    if pa.types.is_nested(data_type):
        return data_type.num_fields == 1 and data_type.field(0).type in (
            pa.string(),
            pa.large_string(),
        )
    return "binary" not in str(data_type)


def _decode_classes(columns: pa.Table, name: str, schema: pa.Schema) -> pa.ChunkedArray | pa.Array:
    """Return the column `name`, with names for the indices of a ClassLabel. Its -1 is missing."""
    with suppress(LookupError, TypeError, ValueError):
        feature = json.loads(schema.metadata[b"huggingface"])["info"]["features"][name]
        if feature["_type"] == "ClassLabel":
            name_by_index = dict(enumerate(feature["names"])) | {-1: "", None: ""}
            return pa.array(str(name_by_index.get(i, i)) for i in columns[name].to_pylist())
    return columns[name]


def _choose_time_unit(table: TextTable, times: str | None, notes: MessageLog) -> str:
    """Return `times`, or else `labels`: embedded clips are cut already, as in AMI."""
    if times == "samples":
        raise UsageError(f"{format_option('times', times)} does not apply to embedded audio.")
    names = [name for name in table.cells if time_columns.get_column_kind(name) in ("start", "end")]
    if names and not times:
        notes.info(
            f"Each row's embedded audio is used whole, and {format_values(names)} are labels. To "
            f"cut it at those times, pass {format_option('times', 'seconds')}."
        )
    return times or time_columns.TIMES_AS_LABELS
