"""Timing, reporting and the step runner that the benchmarks share. Standard library only."""

import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

CLI_PATH = str(Path(sys.executable).with_name("embedstore"))
MODEL = "facebook/wav2vec2-base-960h"
SAMPLE_RATE = 16_000
BENCHMARKS_PAGE = Path(__file__).resolve().parent.parent / "docs/benchmarks.md"
# The order of the scripts in the table of BENCHMARKS_PAGE.
SCRIPTS = (
    "study",
    "als",
    "encoder",
    "extract",
    "corpora",
    "interviews",
    "sweep",
    "calibration",
    "validity",
    "confounds",
    "transcripts",
    "finetune",
    "search",
    "copies",
    "service",
    "store",
    "interfaces",
    "sharing",
)

_CPU_FLAGS = ("avx2", "avx512f", "avx512_vnni", "avx512_bf16", "amx_tile")
_TABLE_HEADER = "| Step | Measure | Figure |\n|---|---|---|\n"
_MEASURE_SCRIPT = """
import os, subprocess, sys, time
start_time = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)
print(time.perf_counter() - start_time, usage.ru_maxrss, os.waitstatus_to_exitcode(status))
"""

# The (label, figure) pairs that the running step has reported.
_step_rows = []


class Measurement(NamedTuple):
    """A process's output, wall-clock time and peak resident memory."""

    output: object
    seconds: float
    peak_gb: float


def get_speech_directory():
    if "EMBEDSTORE_TEST_DATA" not in os.environ:
        sys.exit(
            "Set EMBEDSTORE_TEST_DATA to a directory that contains speech/emodb; "
            "see docs/benchmarks.md."
        )
    return Path(os.environ["EMBEDSTORE_TEST_DATA"], "speech")


def describe_hardware():
    cpuinfo_path = Path("/proc/cpuinfo")
    lines = cpuinfo_path.read_text().splitlines() if cpuinfo_path.exists() else []
    cpu_name = next(
        (line.split(": ")[1] for line in lines if "model name" in line), platform.machine()
    )
    all_flags = next((line.split() for line in lines if line.startswith("flags")), [])
    flags = ", ".join(flag for flag in _CPU_FLAGS if flag in all_flags)
    return f"{cpu_name}, {os.cpu_count()} cores ({flags}); torch {version('torch')}"


def time_call(function, *arguments):
    """Return the wall-clock seconds of `function(*arguments)`."""
    start_time = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_time


def time_interleaved(functions, rounds=3):
    """Return the median seconds of each function in the dict `functions`, under the same key.

    Each round calls every function once, so that drift in the machine's speed affects all equally.
    """
    durations = {name: [] for name in functions}
    for _ in range(rounds):
        for name, function in functions.items():
            durations[name].append(time_call(function))
    return {name: statistics.median(seconds) for name, seconds in durations.items()}


def measure_process(*arguments):
    """Run the program `arguments`, and return a Measurement whose output is its stdout."""
    arguments = [str(argument) for argument in arguments]
    # A child inherits its parent's peak memory, so a small intermediate process starts it.
    process = subprocess.run(
        [sys.executable, "-c", _MEASURE_SCRIPT, *arguments], capture_output=True, text=True
    )
    *output_lines, usage_line = process.stdout.splitlines()
    seconds, max_rss, exit_status = map(float, usage_line.split())
    if exit_status:
        sys.exit(f"{' '.join(arguments)} failed: {process.stderr[-2000:]}")
    peak_bytes = max_rss if sys.platform == "darwin" else max_rss * 1024
    return Measurement("\n".join(output_lines), seconds, peak_bytes / 1e9)


def measure_command(*arguments):
    """Run `embedstore ARGUMENTS --json`, and return a Measurement with the parsed output."""
    measurement = measure_process(CLI_PATH, *arguments, "--json")
    return measurement._replace(output=json.loads(measurement.output))


def _format_number(value):
    if value >= 100:
        return f"{value:,.0f}"
    digit_count = 4 if 0.99 < value < 1 else 3
    return f"{value:.{digit_count}g}"


def report_figure(label, value, target=None, unit="x", at_most=False):
    """Print `value`, a number or a list of numbers, and record it as a row of the running step.

    `target` is a lower bound, or an upper bound if `at_most`. It is printed but not recorded.
    """
    suffix = unit if unit in ("x", "") else f" {unit}"
    values = value if isinstance(value, list) else [value]
    figure = ", ".join(_format_number(number) + suffix for number in values)
    _step_rows.append((label, figure))

    line = f"{label} | {figure}"
    if target is not None:
        line += f" | target {'≤' if at_most else '≥'} {target:,g}"
        is_met = value <= target if at_most else value >= target
        if not is_met:
            line += ", MISSED"
    print(line, flush=True)


def run_steps(steps):
    """Run the steps that the command line names, or all of them.

    `steps` maps each step's name to a function that takes a temporary directory. With `--write`,
    the figures replace the step's rows in BENCHMARKS_PAGE.
    """
    selected_names = [argument for argument in sys.argv[1:] if argument != "--write"]
    for name in selected_names:
        if name not in steps:
            sys.exit(f"Unknown step {name!r}. The steps are: {', '.join(steps)}.")
    print(describe_hardware(), flush=True)
    for name, step in steps.items():
        if selected_names and name not in selected_names:
            continue
        _step_rows.clear()
        with tempfile.TemporaryDirectory() as directory:
            step(Path(directory))
        if "--write" in sys.argv:
            write_step_rows(f"{Path(sys.argv[0]).stem} {name}", _step_rows)


def write_step_rows(step_title, rows):
    """Replace the rows of `step_title` ("SCRIPT STEP") in the table that ends BENCHMARKS_PAGE."""
    preamble, table = BENCHMARKS_PAGE.read_text("utf-8").split(_TABLE_HEADER)
    # Only a step's first row has its title in the first column.
    blocks = {block.split("`")[1]: block for block in re.split(r"(?m)^(?=\| `)", table) if block}

    hardware = describe_hardware()
    if f"Hardware: {hardware}." not in preamble:
        rows = [*rows, (f"Measured on {hardware}", "")]
    lines = []
    for index, (label, figure) in enumerate(rows):
        title_cell = f"`{step_title}`" if index == 0 else ""
        lines.append(f"| {title_cell} | {label} | {figure} |\n")
    blocks[step_title] = "".join(lines)

    titles = sorted(blocks, key=lambda title: SCRIPTS.index(title.split()[0]))
    table = "".join(blocks[title] for title in titles)
    BENCHMARKS_PAGE.write_text(preamble + _TABLE_HEADER + table, "utf-8")
