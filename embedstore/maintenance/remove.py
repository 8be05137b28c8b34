"""`remove`: delete feature sets or runs."""

from collections.abc import Sequence
from pathlib import Path

from embedstore.errors import NotFoundError, UsageError
from embedstore.maintenance.results import RemoveResult
from embedstore.option_names import format_command, format_option
from embedstore.paths import PathLike
from embedstore.store import imported_sets, layout, storage
from embedstore.store.feature_sets import list_augmented_specs
from embedstore.store.reader import Store


def remove(
    store: PathLike,
    *,
    model: str | Sequence[str] = (),
    run: str | Sequence[str] = (),
    yes: bool = False,
) -> RemoveResult:
    """Delete feature sets or runs from a store.

    Parameters
    ----------
    store : str or path-like
        The store's directory.
    model : str or list of str
        The feature sets to delete, as `info` names them. Their augmented copies and search
        indexes are deleted with them.
    run : str or list of str
        The runs to delete, by name or path. Their fine-tuned feature sets are deleted with them.
    yes : bool
        Delete them. Otherwise, only report what would be deleted.

    Returns
    -------
    RemoveResult
        What is deleted, and its size.

    Raises
    ------
    StoreError
        If the store does not exist or is corrupt, or this user cannot delete all of the files.
    UsageError
        If neither `model` nor `run` is set, or one of them does not exist.
    """
    snapshot = Store(store)
    store_path = snapshot.path
    if yes:  # an interrupted call leaves what it was deleting under a temporary name
        for directory in (store_path / "features", store_path / layout.RUNS_DIRECTORY):
            storage.delete_stale_temp_files(directory)
    model_names = _to_list(model)
    run_directories = [_resolve_run(store_path, name) for name in _to_list(run)]
    if not model_names and not run_directories:
        raise UsageError(f"Specify {format_option('model')} or {format_option('run')} to remove.")
    run_names = {directory.name for directory in run_directories}
    specs = [snapshot.features(name).spec for name in model_names]
    for spec in snapshot.specs:
        if spec.is_finetuned and not run_names.isdisjoint(Path(spec.origin).parts):
            specs.append(spec)

    paths_by_description = {}
    search_indexes: list[Path] = []
    augmented_directories = []
    for spec in specs:
        description = f"the feature set {spec.qualified_name}"
        paths_by_description[description] = spec.get_directory(store_path)
        search_indexes += store_path.glob(f"cache/search/{spec.id}-*")
        for augmented_spec in list_augmented_specs(store_path, spec):
            augmented_directories.append(augmented_spec.get_directory(store_path))
    for directory in run_directories:
        paths_by_description[f"the run {directory.name}"] = directory

    data_paths = [*augmented_directories, *paths_by_description.values()]
    total_bytes = sum(map(storage.compute_size, data_paths))
    paths_to_delete = [*search_indexes, *data_paths]
    for path in paths_to_delete:
        layout.validate_deletable(path)
    if yes:
        for spec in specs:  # first, so that a replaced set does not reappear
            imported_sets.delete_hidden_sets(store_path, spec.name)
        for path in paths_to_delete:
            storage.delete_published(path)
    return {"removes": list(paths_by_description), "bytes": total_bytes, "done": yes}


def _to_list(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str | Path) else list(names)


def _resolve_run(store: Path, name_or_path: str) -> Path:
    name = Path(name_or_path).name
    for run_directory in layout.list_run_directories(store):
        if run_directory.name == name:
            return run_directory
    raise NotFoundError(f"The store has no run {name!r}. {format_command('runs')} lists them.")
