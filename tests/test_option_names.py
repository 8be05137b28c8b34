"""Messages name an option as the caller's interface spells it."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from embedstore.option_names import (
    format_command,
    format_option,
    use_process_interface,
    use_request_interface,
)


@pytest.mark.parametrize(
    ("arguments", "python", "cli", "http"),
    [
        (["last_layer"], "`last_layer`", "--last-layer", "`last_layer`"),
        (["channel", "mix"], "`channel='mix'`", "--channel mix", "`channel=mix`"),
        (["where", "a == 1"], "`where='a == 1'`", "--where 'a == 1'", "`where=a == 1`"),
        (["track", 1], "`track=1`", "--track 1", "`track=1`"),
        (["prune", True], "`prune=True`", "--prune", "`prune=true`"),
        (["errata", False], "`errata=False`", "--no-errata", "`errata=false`"),
    ],
)
def test_option_is_spelled_for_each_interface(arguments, python, cli, http):
    assert format_option(*arguments) == python
    with use_process_interface("cli"):
        assert format_option(*arguments) == cli
        with use_request_interface("http"):
            assert format_option(*arguments) == http
    assert format_option(*arguments) == python


def test_command_is_a_function_call_in_python():
    assert format_command("verify", repair=True) == "`embedstore.verify(..., repair=True)`"
    assert format_command("import") == "`embedstore.import_features`"
    with use_process_interface("cli"):
        assert format_command("verify", repair=True) == "`embedstore verify --repair`"


def test_process_interface_applies_to_worker_threads():
    with use_process_interface("cli"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(format_option, "dry_run").result() == "--dry-run"
