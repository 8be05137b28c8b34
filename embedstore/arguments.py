"""Validate and coerce the arguments of public functions against their annotations."""

import difflib
import functools
import numbers
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from inspect import Parameter, Signature, signature
from types import NoneType, UnionType
from typing import Any, Literal, TypeAliasType, Union, get_args, get_origin

from embedstore.errors import UsageError
from embedstore.option_names import format_option

# Each class that an annotation accepts, with its type arguments: {str: (), Sequence: (int,)}.
type _AcceptedTypes = dict[Any, tuple[Any, ...]]

_TYPE_DESCRIPTIONS: dict[Any, str] = {
    os.PathLike: "a path",
    str: "a string",
    bool: "True or False",
    int: "an integer",
    float: "a number",
    Sequence: "a list",
    Iterable: "a list",
    Mapping: "a dict",
}
_MIN_NAME_SIMILARITY = 0.65  # of a suggested parameter to an unknown one
_INVALID = object()  # Returned for a value that cannot be coerced, since None can be valid.


def collect_options[T](options_class: type[T], arguments: Mapping[str, Any]) -> T:
    """Build the dataclass `options_class` from a function's `arguments`, which has every field."""
    names = [field.name for field in fields(options_class)]  # type: ignore[arg-type]
    return options_class(**{name: arguments[name] for name in names})


def get_non_default_options(options: Any) -> dict[str, Any]:
    """Return the fields of the dataclass instance `options` that differ from their defaults."""
    return {
        field.name: getattr(options, field.name)
        for field in fields(options)
        if not is_default_value(getattr(options, field.name), field.default)
    }


def with_argument_validation[R](function: Callable[..., R]) -> Callable[..., R]:
    """Wrap `function` so that its arguments are coerced to their annotated types.

    The wrapper raises UsageError for an unknown, missing or wrongly typed argument.
    """

    @functools.wraps(function, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> R:
        function_signature = signature(function)
        try:
            bound = function_signature.bind(*args, **kwargs)
        except TypeError as error:
            message = _format_bind_error(function.__name__, function_signature, kwargs, error)
            raise UsageError(message) from None
        for name, value in bound.arguments.items():
            parameter = function_signature.parameters[name]
            if parameter.kind != Parameter.VAR_KEYWORD:
                bound.arguments[name] = coerce_argument(name, value, parameter.annotation)
        return function(*bound.args, **bound.kwargs)

    return wrapper


def accepts_path(annotation: Any) -> bool:
    return os.PathLike in _get_accepted_types(annotation)


def is_default_value(value: Any, default: Any) -> bool:
    # `==` on a DataFrame is elementwise.
    return not _is_dataframe(value) and value == default


def _is_dataframe(value: Any) -> bool:
    # Avoids importing pandas: a caller who has a DataFrame has imported it already.
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame)


def _format_bind_error(
    function_name: str, function_signature: Signature, keywords: Iterable[str], error: TypeError
) -> str:
    parameter_names = list(function_signature.parameters)
    unknown_names = [name for name in keywords if name not in parameter_names]
    message = f"Invalid call of {function_name}(): {error}."
    if len(unknown_names) > 1:  # `error` names only the first
        message += f" Remove or rename each of: {', '.join(unknown_names)}."
    for name in unknown_names:
        if close_names := difflib.get_close_matches(name, parameter_names, 1, _MIN_NAME_SIMILARITY):
            message += f" Did you mean {close_names[0]!r} for {name!r}?"
    return f"{message} It takes: {', '.join(parameter_names)}."


def coerce_argument(name: str, value: Any, annotation: Any) -> Any:
    """Return `value` as a type that `annotation` accepts, or raise UsageError for `name`."""
    coerced_value = _coerce_value(value, annotation)
    if coerced_value is not _INVALID:
        return coerced_value
    descriptions = dict.fromkeys(
        _TYPE_DESCRIPTIONS.get(accepted_type) or f"a {accepted_type.__name__}"
        for accepted_type in _get_accepted_types(annotation)
        if accepted_type is not NoneType
    )
    raise UsageError(
        f"{format_option(name)} takes {' or '.join(descriptions)}, not this {type(value).__name__}."
    )


def _get_accepted_types(annotation: Any) -> _AcceptedTypes:
    """Flatten the aliases and unions of `annotation`. A Literal accepts its values' types."""
    if isinstance(annotation, TypeAliasType):
        return _get_accepted_types(annotation.__value__)
    origin = get_origin(annotation)
    if origin is Literal:
        return {type(value): () for value in get_args(annotation)}
    if origin not in (Union, UnionType):
        return {origin or annotation: get_args(annotation)}
    accepted_types: _AcceptedTypes = {}
    for member in get_args(annotation):
        accepted_types |= _get_accepted_types(member)
    return accepted_types


def _coerce_value(value: Any, annotation: Any) -> Any:
    """Return `value` as a type that `annotation` accepts, or `_INVALID`."""
    accepted_types = _get_accepted_types(annotation)
    if Any in accepted_types or Parameter.empty in accepted_types:
        return value
    if _is_dataframe(value):
        return value if sys.modules["pandas"].DataFrame in accepted_types else _INVALID
    if isinstance(value, numbers.Number) or getattr(value, "shape", None) == ():
        return _coerce_scalar(value.item() if hasattr(value, "item") else value, accepted_types)
    item_annotations = accepted_types.pop(Sequence, None) or accepted_types.pop(Iterable, None)
    if isinstance(value, tuple(accepted_types)):
        return value
    if isinstance(value, os.PathLike) and str in accepted_types:
        return os.fspath(value)
    return _coerce_list(value, item_annotations[0]) if item_annotations else _INVALID


def _coerce_list(value: Any, item_annotation: Any) -> Any:
    """Return `value` as a list, or `_INVALID`. A single item becomes a list of one."""
    if value is None or isinstance(value, bytes | Mapping):
        return _INVALID
    is_single_item = isinstance(value, str) or not isinstance(value, Iterable)
    items = [value] if is_single_item else value
    coerced_items = [_coerce_value(item, item_annotation) for item in items]
    return _INVALID if any(item is _INVALID for item in coerced_items) else coerced_items


def _coerce_scalar(value: Any, accepted_types: _AcceptedTypes) -> Any:
    """Coerce a Python number, or the item of a NumPy scalar, which may be a string."""
    if isinstance(value, str):
        return value if str in accepted_types else _INVALID
    if bool in accepted_types:
        return bool(value) if value in (0, 1) else _INVALID
    if not isinstance(value, int | float):
        return _INVALID
    if float in accepted_types:
        return value
    if int in accepted_types and value % 1 == 0:
        return int(value)
    # A number can represent an id, such as a speaker's, but not for a path.
    accepts_id = str in accepted_types and os.PathLike not in accepted_types
    return str(value) if accepts_id else _INVALID
