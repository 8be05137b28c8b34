"""SpeechBrain's data manifests: a JSON object of utterances by id, or a CSV with `ID` and `wav`."""

import json
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from embedstore import tables
from embedstore.corpora import audio_paths, manifest
from embedstore.corpora.listing import CorpusReader, ReadOptions, SourceListing
from embedstore.corpora.time_values import parse_seconds
from embedstore.errors import SourceError
from embedstore.message_log import MessageLog
from embedstore.tables import TextTable
from embedstore.tables.json_records import JsonRecord

_JSON_PATTERN = re.compile(
    rb'[^!-~]*\{\s*"[^"]*"\s*:\s*\{.{0,4000}?("wav"\s*:|"\{data_(root|folder)\}|"file_path"\s*:)',
    re.DOTALL,
)
_DETECTION_BYTES = 1 << 13
# `{data_root}/` in JSON and `$data_root/` in CSV. Each recipe chooses the name.
_PLACEHOLDER_PATTERN = r"^(?:\$?\{\w+\}|\$\w+)[/\\]*"
_DURATION_COLUMNS = ("duration", "length")
# A span of over this many times the duration in seconds is in samples.
_MIN_SAMPLES_RATIO = 20


def is_supported_source(source: Path) -> bool:
    suffix = tables.get_format_suffix(source)
    if suffix == ".json":
        return bool(_JSON_PATTERN.match(tables.read_file_prefix(source, _DETECTION_BYTES)))
    return suffix == ".csv" and bool(tables.read_first_row(source, _is_header))


def read_source(source: Path, options: ReadOptions, notes: MessageLog) -> SourceListing:
    content = _flatten_json(source) if tables.get_format_suffix(source) == ".json" else None
    table = tables.read_table(
        source, ["path"], notes, aliases=manifest.MANIFEST_ALIASES, content=content
    )
    if options.times in (None, "samples") and _has_sample_offsets(table):
        # SpeechBrain reads to the end of the file if `stop` equals `start`, or is -1.
        is_open = (table["stop"] == table["start"]) | (table["stop"] == "-1")
        table = replace(table, cells=table.cells.assign(stop=table["stop"].mask(is_open, "")))
        options = replace(options, times="samples")
    return manifest.list_table(table, options, notes, paths=_resolve_paths(table))


def _is_header(cells: list[str]) -> bool:
    return {"id", "wav", "duration"} <= set(map(tables.normalize_column_name, cells))


def _flatten_json(path: Path) -> bytes:
    """Return the utterances as JSON Lines, with `start` and `stop` moved out of `wav`."""

    def build_object(pairs: list[tuple[str, Any]]) -> JsonRecord:
        record = dict(pairs)
        if len(record) < len(pairs):
            keys = pd.Index(key for key, _ in pairs)
            raise ValueError(f"the key {keys[keys.duplicated()][0]!r} occurs twice")
        return record

    lines = []
    try:
        utterances = json.loads(tables.read_text(path), object_pairs_hook=build_object)
        for utterance_id, fields in utterances.items():
            record = {"id": utterance_id, **fields}
            if isinstance(audio := record.get("wav"), dict):
                if "file" not in audio:
                    raise ValueError(f"{utterance_id!r} has several files; give `wav` one `file`")
                record |= {"wav": audio["file"], "start": audio.get("start", 0)}
                record |= {"stop": audio.get("stop", record["start"])}
            lines.append(json.dumps(record))
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise SourceError(f"{path} is not a SpeechBrain manifest: {error}.") from error
    return "\n".join(lines).encode()


def _has_sample_offsets(table: TextTable) -> bool:
    """Return whether `start` and `stop` count samples, as they do in all but a few recipes."""
    if "start" not in table or "stop" not in table:
        return False
    offsets = table.cells[["start", "stop"]]
    if (offsets["stop"] == "").all() or not offsets.stack().str.fullmatch(r"-?\d*(\.0)?").all():
        return False
    starts, stops = (pd.to_numeric(offsets[name], errors="coerce") for name in offsets)
    lengths = (stops - starts).where(stops > starts)
    for name in _DURATION_COLUMNS:
        if name in table:
            ratios = lengths / parse_seconds(table, name)
            return not ratios.median() < _MIN_SAMPLES_RATIO
    return True


def _resolve_paths(table: TextTable) -> pd.Series:
    """Resolve the paths as a recipe's. Raises SourceError if a placeholder fits no directory."""
    relative_paths = table["path"].str.replace(_PLACEHOLDER_PATTERN, "", regex=True)
    paths = relative_paths.map(audio_paths.make_recipe_path_resolver(table.base_directory))
    placeholder_mask = relative_paths != table["path"]
    if placeholder_mask.any() and not any(map(os.path.isfile, paths[placeholder_mask])):
        table.raise_for_invalid_rows(
            placeholder_mask,
            "path",
            "is not in the manifest's directory, the three above it or the working directory. Run "
            "the command from the directory that the placeholder stands for",
        )
    return paths.astype("str")


READER = CorpusReader(is_supported_source, read_source)
