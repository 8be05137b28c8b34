"""Running the command line."""

import io
import sys
from pathlib import Path

from click.testing import CliRunner

from helpers.audio import encode_wav

CLI_COMMAND = [str(Path(sys.executable).with_name("embedstore"))]  # argv prefix for subprocesses


def run_cli(*arguments, **invoke_options):
    """Run `embedstore ARGUMENTS` in this process, and return click's `Result`."""
    from embedstore.cli import main

    argv = [str(argument) for argument in arguments]
    return CliRunner().invoke(main, argv, catch_exceptions=False, **invoke_options)


def extract_from_stdin(store, waveform, *arguments):
    """Run `embedstore extract - STORE ARGUMENTS` with `waveform` as a WAV stream on stdin."""
    stdin = io.BufferedReader(io.BytesIO(encode_wav(waveform)))
    return run_cli("extract", "-", store, *arguments, input=stdin)
