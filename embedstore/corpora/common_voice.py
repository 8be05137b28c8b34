"""Mozilla's Common Voice: a language's directory of scripted or spontaneous speech, or a table."""

from dataclasses import replace
from pathlib import Path

from embedstore import tables
from embedstore.corpora import audio_paths, manifest
from embedstore.corpora.listing import CorpusReader, ReadOptions, SourceListing, merge_listings
from embedstore.errors import SourceError
from embedstore.message_log import MessageLog, SilentMessageLog
from embedstore.tables import TextTable

_COLUMN_ALIASES = {"path": ("audio_file",), "speaker": ("client_id",)}
_MAIN_TABLE_PATTERNS = ("validated.tsv", "ss-corpus-*.tsv")
_AUDIO_DIRECTORY_NAMES = ("clips", "audios")
_SPLITS = ("train", "dev", "test")


def is_supported_source(source: Path) -> bool:
    return any(tables.read_first_row(path, _is_header) for path in _find_tables(source))


def read_source(source: Path, options: ReadOptions, notes: MessageLog) -> SourceListing:
    table_paths = _find_tables(source)
    if not table_paths:
        raise SourceError(f"{source} has no validated.tsv and no ss-corpus-*.tsv.")
    root = source if source.is_dir() else source.parent
    if source.is_dir():
        notes.info(f"Only the clips in {table_paths[0].name} are read. Pass a table for others.")
    return merge_listings([_list_table(path, root, options, notes) for path in table_paths])


def _is_header(cells: list[str]) -> bool:
    names = set(map(tables.normalize_column_name, cells))
    return all(
        names.intersection(alternatives)
        for alternatives in (["client_id"], ["path", "audio_file"], ["sentence", "prompt"])
    )


def _find_tables(source: Path) -> list[Path]:
    """Return `source`, or the main table of its language or of each language below it."""
    if not source.is_dir():
        return [source] if tables.get_format_suffix(source) in (".tsv", ".csv", ".txt") else []
    for prefix in ("", "*/"):
        paths = [path for name in _MAIN_TABLE_PATTERNS for path in source.glob(prefix + name)]
        if paths:
            return sorted(paths)
    return []


def _list_table(path: Path, root: Path, options: ReadOptions, notes: MessageLog) -> SourceListing:
    table = tables.read_table(path, ["path"], notes, aliases=_COLUMN_ALIASES)
    if path.name == "validated.tsv" and "split" not in table:
        table = _add_splits(table)
    clip_paths = table["path"]
    for name in _AUDIO_DIRECTORY_NAMES:
        if (path.parent / name).is_dir():
            clip_paths = clip_paths.mask(
                ~clip_paths.str.contains(r"[/\\]"), f"{name}/" + clip_paths
            )
    paths = audio_paths.resolve_paths(clip_paths, path.parent)
    return manifest.list_table(table, options, notes, paths=paths, root=root)


def _add_splits(table: TextTable) -> TextTable:
    """Add the column `split` from the tables beside `table`. Many clips are in none of them."""
    split_by_clip: dict[str, str] = {}
    for split in _SPLITS:
        path = table.base_directory / f"{split}.tsv"
        if tables.read_first_row(path, _is_header):
            split_table = tables.read_table(
                path, ["path"], SilentMessageLog(), use_columns=["path"]
            )
            split_by_clip |= dict.fromkeys(split_table["path"], split)
    if not split_by_clip:
        return table
    splits = table["path"].map(split_by_clip).fillna("").astype("str")
    return replace(table, cells=table.cells.assign(split=splits))


READER = CorpusReader(is_supported_source, read_source)
