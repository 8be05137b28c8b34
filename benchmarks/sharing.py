"""The slowdown of two concurrent jobs on one machine, with no threading variables set."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pandas as pd
from timing import CLI_PATH, MODEL, get_speech_directory, report_figure, run_steps, time_interleaved

import embedstore

_MAX_SLOWDOWN = 2.5
_THREADING_VARIABLE_PREFIXES = ("OMP_", "OPENBLAS_", "MKL_")
# Imports torch first, as a user's script may, so that embedstore cannot configure its start-up.
_PYTHON_SCRIPT = (
    "import json, sys, torch, embedstore; "
    "getattr(embedstore, sys.argv[1])(*json.loads(sys.argv[2]), **json.loads(sys.argv[3]))"
)


def build_argv(interface, command, arguments, options):
    """Return the argv that runs `command` through `interface`, which is "cli" or "python"."""
    if interface == "python":
        serialized = [json.dumps(arguments), json.dumps(options)]
        return [sys.executable, "-c", _PYTHON_SCRIPT, command, *serialized]
    flags = [
        f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items()
    ]
    return [CLI_PATH, command, *arguments, *flags]


def time_concurrent_processes(argvs):
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_THREADING_VARIABLE_PREFIXES)
    }
    start_time = time.perf_counter()
    processes = [
        subprocess.Popen(
            argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=environment
        )
        for argv in argvs
    ]
    for process in processes:
        if process.wait():
            sys.exit(f"{process.args} exited with status {process.returncode}.")
    return time.perf_counter() - start_time


def write_speechocean_manifest(directory, clips_per_speaker):
    corpus_directory = get_speech_directory() / "speechocean"
    table = pd.read_csv(corpus_directory / "labels.csv", dtype=str)
    table["path"] = [str(corpus_directory / path) for path in table["path"]]
    manifest = directory / f"{clips_per_speaker}.csv"
    table.groupby("speaker").head(clips_per_speaker).to_csv(manifest, index=False)
    return str(manifest)


def measure_two_jobs(directory):
    template_store = directory / "template"
    embedstore.extract(write_speechocean_manifest(directory, 6), template_store, model=MODEL)
    run_directory = embedstore.train(template_store, target="gender", heads="ridge")["run"]
    small_manifest = write_speechocean_manifest(directory, 1)
    speakers = pd.read_csv(small_manifest, dtype=str)["speaker"][:10]
    finetune_options = {
        "target": "age",
        "where": f"speaker in ({', '.join(speakers)})",
        "depth": 2,
        "schedule": "head:5,full:1",
    }
    # Each function maps a copy of the store to the command's (arguments, options).
    jobs = {
        "extract": lambda store: ([small_manifest, f"{store}-new"], {"model": MODEL}),
        "sweep": lambda store: ([store], {"target": "gender", "repeats": 1}),
        "predict": lambda _store: ([run_directory, small_manifest], {}),
        "similar": lambda store: ([store], {"duplicates": True}),
        "finetune": lambda store: ([store], finetune_options),
    }
    for command, build_arguments in jobs.items():
        slowdowns = []
        for interface in ("cli", "python"):
            argvs = []
            for index in range(3):
                store = shutil.copytree(
                    template_store, directory / f"{command}-{interface}-{index}"
                )
                argvs.append(build_argv(interface, command, *build_arguments(str(store))))
            single_seconds = time_concurrent_processes(argvs[:1])
            slowdowns.append(time_concurrent_processes(argvs[1:]) / single_seconds)
        report_figure(
            f"Two concurrent `{command}` jobs: time relative to one, in the worse interface",
            max(slowdowns),
            _MAX_SLOWDOWN,
            at_most=True,
        )


def measure_two_servers(directory):
    """Each server has one client, which sends its next clip as soon as it has a response."""
    speech_directory = get_speech_directory()
    paths = sorted((speech_directory / "emodb/audio").iterdir())[:40]
    bodies = [path.read_bytes() for path in paths]
    store = directory / "store"
    embedstore.extract(next(speech_directory.glob("speechocean/*/")), store, model=MODEL)

    def post_clips(url):
        with httpx.Client(trust_env=False, timeout=120) as client:
            for body in bodies:
                client.post(f"{url}/embed", content=body).raise_for_status()

    with ExitStack() as stack, ThreadPoolExecutor(2) as pool:
        urls = []
        for _ in range(2):
            argv = [CLI_PATH, "serve", store, "--port", "0", "--no-token"]
            server = stack.enter_context(subprocess.Popen(argv, stderr=subprocess.PIPE, text=True))
            stack.callback(server.terminate)
            urls.append(re.search(r"http://\S+", server.stderr.readline())[0])
        # Not interleaved: a server keeps its spin-wait disabled for a while after CPU contention.
        seconds = time_interleaved({"one": lambda: post_clips(urls[0])})
        seconds |= time_interleaved({"two": lambda: list(pool.map(post_clips, urls))})
    report_figure(
        "Two concurrent servers: time relative to one",
        seconds["two"] / seconds["one"],
        _MAX_SLOWDOWN,
        at_most=True,
    )


if __name__ == "__main__":
    run_steps({"two_jobs": measure_two_jobs, "two_servers": measure_two_servers})
