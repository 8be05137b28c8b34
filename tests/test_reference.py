"""The public interface is fully documented, and docs/reference/ is current."""

import inspect

import docstring_parser
import generate_reference
import pytest

FUNCTIONS = generate_reference.get_public_functions()


def test_reference_pages_match_the_code():
    for path, expected_text in generate_reference.render_pages().items():
        assert path.read_text("utf-8") == expected_text, "Run `make reference`."


@pytest.mark.parametrize("name", FUNCTIONS)
def test_parameters_are_explicit_typed_and_documented(name):
    parameters = inspect.signature(FUNCTIONS[name]).parameters
    docstring = docstring_parser.parse(
        inspect.getdoc(FUNCTIONS[name]), docstring_parser.DocstringStyle.NUMPYDOC
    )
    assert {entry.arg_name for entry in docstring.params if entry.description} == set(parameters)
    for parameter in parameters.values():
        assert parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        assert parameter.annotation is not parameter.empty


def test_every_result_key_is_documented():
    schemas = generate_reference.find_result_schemas()
    undocumented_keys = [
        f"{schema.__name__}.{key}"
        for schema in schemas
        for key in schema.__annotations__.keys() - generate_reference.read_field_docstrings(schema)
    ]
    assert schemas
    assert undocumented_keys == []
