"""Tasks for worker processes, which import this module, and finding those processes."""

import os

import numpy as np
import psutil


def iter_filled_arrays(numbers):
    return (np.full(20_000, number) for number in numbers)


def list_worker_processes(parent=None):
    """Return the worker processes of `parent`, by default this process."""
    children = (parent or psutil.Process()).children()
    live_children = [child for child in children if child.status() != "zombie"]
    return [child for child in live_children if "serve_tasks" in " ".join(child.cmdline())]


def raise_os_error(code):
    raise OSError(code, os.strerror(code))
