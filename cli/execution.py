"""Run a command: its log messages, errors, `--json` output and exit status."""

import functools
import json
import logging
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import click
from click.core import ParameterSource

from embedstore.cli.output import print_line
from embedstore.errors import EmbedstoreError, UsageError
from embedstore.message_log import logger
from embedstore.option_names import use_process_interface

EXIT_SUCCESS = 0
EXIT_FAILURE = 1
EXIT_USAGE_ERROR = 2
EXIT_INPUTS_SKIPPED = 3


def report_result[R: Mapping[str, Any]](
    print_result: Callable[..., None], *display_option_names: str
) -> Callable[[Callable[..., R]], Callable[..., None]]:
    """Decorate a function as a command that prints its result with `print_result`, or as JSON.

    The options in `display_option_names` are passed to `print_result` instead of the function.
    """

    def decorator(function: Callable[..., R]) -> Callable[..., None]:
        @click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
        @functools.wraps(function)
        @use_process_interface("cli")
        def run_command(as_json: bool, **options: Any) -> None:
            display_options = {name: options.pop(name) for name in display_option_names}
            with _log_to_stderr(), _exit_on_error(as_json):
                result = function(**_select_explicit_options(options))
            for entry in result.get("skipped", []):
                print_line(f"Skipped {entry['path']}: {entry['reason']}", to_stderr=True)
            if as_json:
                print(json.dumps(result, indent=2, allow_nan=False))
            else:
                print_result(result, **display_options)
            sys.exit(_get_exit_status(result))

        return run_command

    return decorator


def _select_explicit_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that the user typed.

    click converts a default to the option's type, such as 5 to "5" for `--folds`. That would give a
    run another name than the same call from Python, so the function applies its own defaults.
    """
    context = click.get_current_context()
    return {
        name: value
        for name, value in options.items()
        if context.get_parameter_source(name) is not ParameterSource.DEFAULT
    }


def _get_exit_status(result: Mapping[str, Any]) -> int:
    if result.get("ok") is False:
        return EXIT_FAILURE
    return EXIT_INPUTS_SKIPPED if result.get("skipped") else EXIT_SUCCESS


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        print_line(prefix + record.getMessage(), to_stderr=True)


@contextmanager
def _log_to_stderr() -> Iterator[None]:
    handler = _StderrHandler()
    previous_level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)


@contextmanager
def _exit_on_error(as_json: bool) -> Iterator[None]:
    try:
        yield
    except (EmbedstoreError, OSError, KeyboardInterrupt) as error:
        message = str(error) or "Interrupted. Run the same command to resume."
        print_line(f"Error: {message}", to_stderr=True)
        if as_json:
            print(json.dumps({"error": message}))
        sys.exit(EXIT_USAGE_ERROR if isinstance(error, UsageError) else EXIT_FAILURE)
