"""Writing and inspecting files."""

from pathlib import Path

import numpy as np
import pandas as pd

from helpers.audio import write_audio

REPOSITORY_ROOT = Path(__file__).parents[2]


def write_file(path, content):
    """Write text, bytes, or a waveform as WAV, creating parent directories, and return `path`."""
    if isinstance(content, np.ndarray):
        return write_audio(path, content)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def get_modification_times(directory):
    """Map each file under `directory`, except those in a `cache` directory, to its mtime in ns."""
    return {
        str(path): path.stat().st_mtime_ns
        for path in Path(directory).rglob("*")
        if path.is_file() and path.parent.name != "cache"
    }


def find_files_containing(directory, byte_strings):
    """Return the files whose path, bytes or decoded Parquet table contain any of `byte_strings`."""
    matching_paths = []
    for path in directory.rglob("*"):
        if not path.is_file():
            continue
        content = str(path.relative_to(directory)).encode() + path.read_bytes()
        if path.suffix == ".parquet":
            content += pd.read_parquet(path).to_csv().encode()
        if any(byte_string in content for byte_string in byte_strings):
            matching_paths.append(path)
    return matching_paths
