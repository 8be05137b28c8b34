"""`import_features`: store a table of numbers, such as text embeddings, as a feature set."""

import hashlib
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from embedstore import tables
from embedstore.columns import LABEL_PREFIX
from embedstore.corpora.listing import get_label_column
from embedstore.encoders.registry import BUILT_IN_MODELS, MODEL_ALIASES
from embedstore.errors import SourceError, UsageError
from embedstore.extraction import speaker_identity
from embedstore.maintenance import feature_tables
from embedstore.maintenance.label import list_skipped_rows
from embedstore.maintenance.results import ImportFeaturesResult
from embedstore.message_log import MessageLog, format_count, format_values
from embedstore.option_names import format_option
from embedstore.paths import PathLike
from embedstore.store import imported_sets, leases, step_history
from embedstore.store.catalog import Catalog
from embedstore.store.feature_sets import FeatureSetSpec, make_vector_chunk
from embedstore.store.missing_codes import (
    MissingCodeDeclaration,
    MissingCodes,
    MissingCodesArgument,
    SuspectedMissingCodes,
)
from embedstore.store.reader import Store
from embedstore.store.segments import NA_STRINGS
from embedstore.tables import TableSource

_MAX_ABSOLUTE_VALUE = 1e30
_MAX_LISTED_COLUMNS = 20
_TRUTH_VALUES = {"true": "1", "false": "0"}


@leases.with_writer_lease
@step_history.with_table_record("import")
def import_features(
    store: PathLike,
    table: TableSource,
    *,
    name: str,
    on: str | None = None,
    exclude: str | Sequence[str] | None = None,
    allow: str | Sequence[str] | None = None,
    same_speakers: bool = False,
    missing: MissingCodesArgument = None,
    force: bool = False,
) -> ImportFeaturesResult:
    """Store the numeric columns of a table, such as text embeddings, as a feature set.

    Commands use an imported feature set only where their `model` names it.

    Parameters
    ----------
    store : str or path-like
        The store's directory.
    table : str, path-like or pandas.DataFrame
        A CSV, TSV, Excel, JSON, Parquet or ARFF table with a column for each feature.
    name : str
        The name of the feature set: up to 60 letters, digits, dots and dashes.
    on : str, optional
        The columns to join on, as for `label`. By default, the table is joined on its segment ids,
        its path column, its speaker column or openSMILE's instance names.
    exclude : str or list of str, optional
        The columns that are not features, such as `"age,sex,diagnosis"`. `*` matches any text.
    allow : str or list of str, optional
        The columns that are measured from the audio alone, even if they reproduce a target.
        Otherwise such a column stops `sweep` and `train`.
    same_speakers : bool
        Confirm that each id is one person, although the table gives it another sex or a far-apart
        age.
    missing : str, float or list of them, optional
        Codes that denote a missing value in the table, as for `open`.
    force : bool
        Replace an imported feature set that has the same name.

    Returns
    -------
    ImportFeaturesResult
        The feature set's columns, and the number of segments that it covers.

    Raises
    ------
    SourceError
        If the table cannot be read or joined, or a column is not numeric or is one of the store's
        labels.
    StoreError
        If the store does not exist or is corrupt.
    UsageError
        If `name` is invalid or taken, or a value looks like an undeclared missing-value code.
    """
    snapshot = Store(store)
    notes = MessageLog()
    _validate_name(name)
    rows = Catalog(snapshot.path).get_distinct_rows()
    segment_ids = snapshot.segments["id"]
    source = tables.resolve_source(table)
    feature_table = feature_tables.read_feature_table(source, on, exclude, segment_ids, notes)
    table_name = feature_table.labels.table.source_path
    all_cells = feature_tables.join_features(feature_table, rows, segment_ids, notes, same_speakers)
    # A column that the join infers to be a key, such as the visit, has no cells.
    cells = all_cells.filter(map(get_label_column, feature_table.feature_names))
    _validate_no_labels(cells, rows, table_name)
    declaration = MissingCodeDeclaration.from_argument(missing)
    speaker_identity.validate_table_cells(
        rows,
        all_cells,
        MissingCodes(snapshot.path, declaration, all_cells),
        table_name,
        notes,
        same_speakers=same_speakers,
    )

    covered_mask = cells.notna().any(axis=1)
    if not covered_mask.any():
        raise SourceError(f"{table_name} has no features for any segment.")
    values = _parse_numbers(cells[covered_mask], declaration, table_name).astype(np.float32)
    columns = list(values)
    keyed_values = values.assign(_key=rows["key"]).drop_duplicates()
    conflict_mask = keyed_values["_key"].duplicated()
    if conflict_mask.any():
        segment_id = segment_ids[conflict_mask.idxmax()]
        raise SourceError(f"{segment_id} has the same audio as another segment, but other values.")

    allowed_columns = feature_tables.resolve_column_names(allow, columns, "allow")
    spec = _build_spec(name, columns, allowed_columns, keyed_values)
    _validate_replacement(snapshot.specs, spec, force)
    vectors = keyed_values[columns].to_numpy()
    sample_counts = rows["samples"][keyed_values.index]
    chunks = map(make_vector_chunk, keyed_values["_key"], vectors, sample_counts)
    imported_sets.publish_imported_set(snapshot.path, spec, chunks)

    if uncovered_count := int((~covered_mask).sum()):
        notes.warn(
            f"The table has no features for {format_count(uncovered_count, 'segment')}. "
            f"Exclude them with {format_option('where')}."
        )
    return {
        "name": name,
        "columns": columns,
        "segments": int(covered_mask.sum()),
        "skipped": list_skipped_rows(feature_table.labels),
        "notes": list(notes),
    }


def _validate_name(name: str) -> None:
    if not re.fullmatch(r"\w[\w.-]{0,59}", name):
        raise UsageError(
            f"{format_option('name')} takes up to 60 letters, digits, dots and dashes, "
            f"not {name!r}."
        )
    if name.lower() in (*BUILT_IN_MODELS, *MODEL_ALIASES):
        raise UsageError(f"{name} is the name of a model. Choose another.")


def _validate_no_labels(cells: pd.DataFrame, rows: pd.DataFrame, table_name: str) -> None:
    labels = [
        column.removeprefix(LABEL_PREFIX)
        for column in cells
        if column in rows and (rows[column] != "").any()
    ]
    if labels:
        raise SourceError(
            f"{table_name} has {format_values(labels)}, which the store has as labels. As a "
            "feature, a label would leak the target. Pass "
            f"{format_option('exclude', ','.join(labels))}, or rename those columns."
        )


def _parse_numbers(
    cells: pd.DataFrame, declaration: MissingCodeDeclaration, table_name: str
) -> pd.DataFrame:
    """Convert text cells to numbers, with NaN for blanks and declared missing-value codes."""
    missing_codes = MissingCodes(None, declaration, cells)
    text = missing_codes.mask_missing_values(cells.fillna(""))
    text = text.rename(columns=lambda column: column.removeprefix(LABEL_PREFIX))
    values = text.apply(pd.to_numeric, errors="coerce").astype(float)
    examples = {}
    for column in values.columns[~(values.abs() <= _MAX_ABSOLUTE_VALUE).all()]:
        words = text[column].str.lower()
        values[column] = pd.to_numeric(words.replace(_TRUTH_VALUES), errors="coerce")
        is_valid = (values[column].abs() <= _MAX_ABSOLUTE_VALUE) | words.isin(["", *NA_STRINGS])
        if not is_valid.all():
            examples[column] = text[column][~is_valid].iloc[0]
    if examples:
        column, example = next(iter(examples.items()))
        names = ",".join(list(examples)[:_MAX_LISTED_COLUMNS])
        raise SourceError(
            f"{table_name}: {column} contains {example!r}, which is not a number. Pass "
            f"{format_option('exclude', names)}. If a column identifies a row's segments, name it "
            f"in {format_option('on')}."
        )
    suspected_codes = SuspectedMissingCodes(values, missing_codes)
    for column in values:
        suspected_codes.validate_rows(column, np.arange(len(values)))
    return values


def _build_spec(
    name: str, columns: list[str], allowed_columns: list[str], keyed_values: pd.DataFrame
) -> FeatureSetSpec:
    row_hashes = pd.util.hash_pandas_object(keyed_values, index=False).to_numpy()
    digest = hashlib.sha256(row_hashes.tobytes()).hexdigest()
    identity = {"table": digest, "name": name, "columns": columns, "precision": "float32"}
    if allowed_columns:
        identity["allow"] = sorted(allowed_columns)
    return FeatureSetSpec(
        identity=identity,
        name=name,
        origin=name,
        revision=None,
        layers=1,
        dim=len(columns),
        extra={"columns": columns},
    )


def _validate_replacement(
    specs: list[FeatureSetSpec], new_spec: FeatureSetSpec, force: bool
) -> None:
    """Raise UsageError if another feature set has the name of `new_spec`, and must stay."""
    conflicts = [spec for spec in specs if spec.name == new_spec.name and spec.id != new_spec.id]
    is_replaceable = all(spec.is_imported for spec in conflicts)
    if conflicts and not (force and is_replaceable):
        hint = f", or pass {format_option('force', True)} to replace it" if is_replaceable else ""
        raise UsageError(
            f"The store has a feature set called {new_spec.name}. Choose another name{hint}."
        )
