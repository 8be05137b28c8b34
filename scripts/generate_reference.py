"""Generate docs/reference/ from the code: `make reference`."""

import ast
import inspect
import itertools
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import (
    Any,
    Literal,
    TypeAliasType,
    Union,
    get_args,
    get_origin,
    get_type_hints,
    is_typeddict,
)

import click
import docstring_parser

import embedstore
from embedstore.cli import main as cli
from embedstore.search.neighbours import Neighbours

OUTPUT_DIRECTORY = Path(__file__).resolve().parent.parent / "docs/reference"
GENERATED_NOTICE = "<!-- Generated from the code by `make reference`. Do not edit. -->"

# The members that users may rely on. Other members of these classes are internal.
PUBLIC_MEMBERS: dict[type, tuple[str, ...]] = {
    embedstore.Store: ("segments", "features", "audio", "refresh"),
    embedstore.Features: ("pooled", "frames", "speaker_means", "covered", "dataset", "table"),
    embedstore.Embedder: ("fit", "transform"),
    Neighbours: ("of_speaker",),
}
JSON_TYPE_NAMES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    NoneType: "null",
    Any: "any",
    object: "any",
}


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Format a Markdown table, with each cell on one line."""
    lines = [
        "| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in row) + " |"
        for row in (header, *rows)
    ]
    lines.insert(1, "|" + "---|" * len(header))
    return "\n".join(lines)


def iter_cli_blocks() -> Iterator[str]:
    yield "# Command-line reference"
    yield (
        "Each command calls the [Python function](python.md) of the same name, and `--json` prints "
        "that function's [result](results.md). The exit status is 0 for success, 1 for a failure, "
        "2 for a usage error, and 3 if some inputs were skipped."
    )
    for name, command in sorted(cli.commands.items()):
        context = click.Context(command, info_name=name)
        yield f"## {name}"
        yield f"```text\nembedstore {name} {' '.join(command.collect_usage_pieces(context))}\n```"
        yield inspect.cleandoc(command.help or "")
        options = [parameter for parameter in command.params if isinstance(parameter, click.Option)]
        records = filter(None, (option.get_help_record(context) for option in options))
        yield format_table(["Option", "Meaning"], ([f"`{usage}`", text] for usage, text in records))


def format_signature(name: str, function: Callable[..., Any]) -> str:
    """Format a call signature with its defaults. The parameter table gives the types."""
    parameters = [
        parameter.replace(annotation=inspect.Parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    signature = f"{name}{inspect.Signature(parameters)}"
    return f"```text\n{textwrap.fill(signature, 96, subsequent_indent='    ')}\n```"


def iter_docstring_blocks(documented: Any) -> Iterator[str]:
    """Yield the Markdown of an object's numpydoc docstring."""
    text = inspect.getdoc(documented) or ""
    docstring = docstring_parser.parse(text, docstring_parser.DocstringStyle.NUMPYDOC)
    yield from filter(None, [docstring.short_description, docstring.long_description])
    for section, title in (("param", "Parameter"), ("attribute", "Attribute")):
        rows = [
            [f"`{entry.arg_name}`", entry.type_name or "", entry.description or ""]
            for entry in docstring.params
            if entry.args[0] == section
        ]
        if rows:
            yield format_table([title, "Type", "Meaning"], rows)
    for entry in docstring.many_returns:
        yield f"**Returns** `{entry.type_name}`. {entry.description or ''}".strip()
    for error in docstring.raises:
        yield f"**Raises** `{error.type_name}`. {error.description or ''}".strip()


def get_public_functions() -> dict[str, Callable[..., Any]]:
    members = {name: getattr(embedstore, name) for name in sorted(embedstore.__all__)}
    return {name: member for name, member in members.items() if not isinstance(member, type)}


def iter_python_blocks() -> Iterator[str]:
    yield "# Python reference"
    yield (
        "Import these names from `embedstore`, and `Neighbours` from "
        "`embedstore.search.neighbours`. The [result schemas](results.md) list the keys of the "
        "dicts that they return."
    )
    for name, function in get_public_functions().items():
        yield f"## {name}"
        yield format_signature(f"embedstore.{name}", function)
        yield from iter_docstring_blocks(function)
    for public_class, member_names in PUBLIC_MEMBERS.items():
        yield f"## {public_class.__name__}"
        yield from iter_docstring_blocks(public_class)
        for name in member_names:
            member = getattr(public_class, name)
            yield f"### {public_class.__name__}.{name}"
            if callable(member):
                yield format_signature(name, member)
            yield from iter_docstring_blocks(member)
    yield "## Exceptions"
    errors = [getattr(embedstore, name) for name in embedstore.__all__ if name.endswith("Error")]
    yield format_table(
        ["Class", "Base classes", "Meaning"],
        (
            [
                f"`{error.__name__}`",
                ", ".join(f"`{base.__name__}`" for base in error.__bases__),
                error.__doc__,
            ]
            for error in errors
        ),
    )


def iter_schemas(annotation: Any) -> Iterator[type]:
    """Yield the TypedDicts that `annotation` names, without descending into their fields."""
    if is_typeddict(annotation):
        yield annotation
    elif isinstance(annotation, TypeAliasType):
        yield from iter_schemas(annotation.__value__)
    else:
        for argument in get_args(annotation):
            yield from iter_schemas(argument)


def find_result_schemas() -> list[type]:
    """Return every TypedDict that a public function's result can contain, by name."""
    pending = [get_type_hints(function)["return"] for function in get_public_functions().values()]
    schemas = set()
    while pending:
        for schema in set(iter_schemas(pending.pop())) - schemas:
            schemas.add(schema)
            pending += get_type_hints(schema).values()
    return sorted(schemas, key=lambda schema: schema.__name__)


def read_field_docstrings(schema: type) -> dict[str, str]:
    """Return the docstring under each field of a TypedDict, inherited fields included."""
    if "__firstlineno__" not in vars(schema):  # the functional syntax documents with Annotated
        return {key: get_args(hint)[1] for key, hint in schema.__annotations__.items()}
    docstrings = {}
    for base in filter(is_typeddict, getattr(schema, "__orig_bases__", ())):
        docstrings |= read_field_docstrings(base)
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(schema))).body
    for field, following in itertools.pairwise(definition.body):
        if isinstance(field, ast.AnnAssign) and isinstance(following, ast.Expr):
            docstrings[field.target.id] = following.value.value
    return docstrings


def format_json_type(annotation: Any) -> str:
    """Describe a type annotation in JSON's terms, with links to schemas."""
    if is_typeddict(annotation):
        return f"[{annotation.__name__}](#{annotation.__name__.lower()})"
    if isinstance(annotation, TypeAliasType):
        return format_json_type(annotation.__value__)
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is None:
        return JSON_TYPE_NAMES[annotation]
    if origin is Literal:
        return " or ".join(f"`{value}`" for value in arguments)
    if origin in (Union, UnionType):
        alternatives = [format_json_type(argument) for argument in arguments]
        has_container = any(" of " in alternative for alternative in alternatives)
        return (", or " if has_container else " or ").join(alternatives)
    item_type = format_json_type(arguments[1] if origin is dict else arguments[0])
    if re.search(r"\bor\b", item_type):
        item_type = f"({item_type})"
    return f"{'map' if origin is dict else 'list'} of {item_type}"


def iter_result_blocks() -> Iterator[str]:
    yield "# Result schemas"
    yield (
        "Each function returns a dict that `json.dumps` accepts, and its command prints the same "
        "value with `--json`. A key marked optional can be absent. A map is an object whose keys "
        "are data, such as class or column names."
    )
    return_types = {
        name: get_type_hints(function)["return"]
        for name, function in get_public_functions().items()
    }
    yield format_table(
        ["Function", "Result"],
        (
            [f"`{name}`", format_json_type(return_type)]
            for name, return_type in return_types.items()
            if any(iter_schemas(return_type))
        ),
    )
    for schema in find_result_schemas():
        yield f"## {schema.__name__}"
        yield inspect.cleandoc(schema.__doc__ or "")
        docstrings = read_field_docstrings(schema)
        yield format_table(
            ["Key", "Type", "Meaning"],
            (
                [
                    f"`{key}`" + (" (optional)" if key in schema.__optional_keys__ else ""),
                    format_json_type(annotation),
                    docstrings.get(key, ""),
                ]
                for key, annotation in get_type_hints(schema).items()
            ),
        )


def render_pages() -> dict[Path, str]:
    """Return the text of each reference page, by its path."""
    blocks_by_file = {
        "cli.md": iter_cli_blocks(),
        "python.md": iter_python_blocks(),
        "results.md": iter_result_blocks(),
    }
    return {
        OUTPUT_DIRECTORY / name: "\n\n".join([GENERATED_NOTICE, *filter(None, blocks)]) + "\n"
        for name, blocks in blocks_by_file.items()
    }


if __name__ == "__main__":
    for path, text in render_pages().items():
        path.write_text(text, "utf-8")
