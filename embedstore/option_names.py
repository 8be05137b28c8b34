"""Name an option in a message as the caller writes it: in Python, in a shell or in a URL."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal

Interface = Literal["python", "cli", "http"]

# Process-wide, because thread pools do not inherit context variables.
_process_interface: Interface = "python"
_request_interface: ContextVar[Interface | None] = ContextVar("request_interface", default=None)
_NO_VALUE = object()
_FUNCTIONS_BY_COMMAND = {"import": "import_features", "export-model": "export_model"}


def get_interface() -> Interface:
    """Return the interface through which the running call arrived."""
    return _request_interface.get() or _process_interface


@contextmanager
def use_process_interface(interface: Interface) -> Iterator[None]:
    """Format options for `interface` in all threads of this process."""
    global _process_interface
    previous_interface = _process_interface
    _process_interface = interface
    try:
        yield
    finally:
        _process_interface = previous_interface


@contextmanager
def use_request_interface(interface: Interface) -> Iterator[None]:
    """Format options for `interface` in the current context only, such as one HTTP request."""
    token = _request_interface.set(interface)
    try:
        yield
    finally:
        _request_interface.reset(token)


def format_option(name: str, value: object = _NO_VALUE) -> str:
    """Format the Python parameter `name`, and optionally a `value`, for the current interface.

    | Arguments          | Python            | Command line    | HTTP            |
    |--------------------|-------------------|-----------------|-----------------|
    | `"last_layer"`     | `last_layer`      | `--last-layer`  | `last_layer`    |
    | `"channel", "mix"` | `channel='mix'`   | `--channel mix` | `channel=mix`   |
    | `"prune", True`    | `prune=True`      | `--prune`       | `prune=true`    |
    | `"errata", False`  | `errata=False`    | `--no-errata`   | `errata=false`  |

    The Python and HTTP forms include the backticks. Call it when the message is raised or logged,
    never at import time.
    """
    interface = get_interface()
    if interface == "cli":
        return _format_cli_option(name, value)
    if value is _NO_VALUE:
        return f"`{name}`"
    if interface == "http":
        return f"`{name}={str(value).lower() if isinstance(value, bool) else value}`"
    return f"`{name}={value!r}`"


def format_command(command: str, /, **options: object) -> str:
    """Format another command to run, such as `embedstore verify --repair`, in backticks.

    A Python caller gets the function call, such as `embedstore.verify(..., repair=True)`.
    """
    if get_interface() != "python":
        words = [_format_cli_option(name, value) for name, value in options.items()]
        return f"`{' '.join(['embedstore', command, *words])}`"
    function_name = f"embedstore.{_FUNCTIONS_BY_COMMAND.get(command, command)}"
    if not options:
        return f"`{function_name}`"
    keywords = ", ".join(f"{name}={value!r}" for name, value in options.items())
    return f"`{function_name}(..., {keywords})`"


def _format_cli_option(name: str, value: object) -> str:
    flag = name.replace("_", "-")
    if value is _NO_VALUE or value is True:
        return f"--{flag}"
    if value is False:
        return f"--no-{flag}"
    return f"--{flag} {shlex.quote(str(value))}"
