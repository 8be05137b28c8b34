"""Checking results against the TypedDicts that their functions declare."""

import functools
import json
from typing import get_type_hints

from pydantic import TypeAdapter


@functools.cache
def _build_result_adapter(function):
    return TypeAdapter(get_type_hints(function)["return"])


def with_result_validation(function):
    """Wrap `function`, so that each dict it returns must match its annotation and be JSON."""

    @functools.wraps(function)
    def call_and_validate(*arguments, **options):
        result = function(*arguments, **options)
        if isinstance(result, dict):
            _build_result_adapter(function).validate_python(result, strict=True, extra="forbid")
            json.dumps(result, allow_nan=False)
        return result

    return call_and_validate
