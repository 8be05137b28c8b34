"""The command line's options mirror the Python functions' parameters."""

import inspect

import click
import pytest

import embedstore
from embedstore.cli import main
from helpers.cli import run_cli

DISPLAY_OPTIONS = {"as_json", "explore"}


def get_function(command_name):
    name = {"import": "import_features"}.get(command_name, command_name.replace("-", "_"))
    return getattr(embedstore, name)


def list_options(command_name):
    parameters = main.commands[command_name].params
    return [parameter for parameter in parameters if isinstance(parameter, click.Option)]


@pytest.mark.parametrize("command_name", main.commands)
def test_options_and_python_parameters_have_the_same_names(command_name):
    option_names = {parameter.name for parameter in main.commands[command_name].params}
    parameter_names = set(inspect.signature(get_function(command_name)).parameters)
    assert option_names - DISPLAY_OPTIONS == parameter_names


@pytest.mark.parametrize("command_name", main.commands)
def test_options_and_python_parameters_have_the_same_defaults(command_name):
    parameters = inspect.signature(get_function(command_name)).parameters
    for option in list_options(command_name):
        if option.name not in DISPLAY_OPTIONS and not option.required:
            option_default = option.to_info_dict()["default"]
            # None, False and () all mean that the option was not given.
            assert (option_default or None) == (parameters[option.name].default or None), option


@pytest.mark.parametrize("command_name", main.commands)
def test_every_option_has_a_help_sentence(command_name):
    for option in list_options(command_name):
        words = option.help.split()
        assert len(words) >= 4, option
        assert words[0][0].isupper() or words[0][0].isdigit(), option
        assert words[:2] != ["As", "for"], option


def test_repeated_single_value_option_is_rejected(store):
    result = run_cli("sweep", store, "--target", "y", "--where", "a == 1", "--where", "b == 2")
    assert result.exit_code == 2
    assert "--where is given twice" in result.stderr


def test_error_names_the_option_as_the_caller_wrote_it(corpus, clip_waveforms, store):
    with pytest.raises(embedstore.UsageError, match="`with_whole") as error:
        embedstore.extract(corpus, store, with_whole=True)
    assert "--" not in str(error.value)
    result = run_cli("extract", corpus, store, "--with-whole")
    assert "--with-whole" in result.stderr
    assert "with_whole" not in result.stderr


def test_default_options_give_the_same_run_name_as_in_python(trained_store):
    python_result = embedstore.sweep(trained_store, target="ill", heads="ridge", layers="1")
    result = run_cli("sweep", trained_store, "--target", "ill", "--heads", "ridge", "--layers", "1")
    assert f"Run: {python_result['run']}" in result.stdout
