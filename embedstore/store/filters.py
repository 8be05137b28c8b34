"""Filter segments with expressions such as `task == interview and age >= 30`.

Expressions are parsed by this module, and never evaluated as Python.
"""

import operator
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from embedstore import dates
from embedstore.columns import SEGMENT_COLUMNS, parse_number
from embedstore.errors import UsageError
from embedstore.message_log import format_values
from embedstore.option_names import format_command, format_option
from embedstore.store.missing_codes import SuspectedMissingCodes, format_declaration_hint
from embedstore.store.segments import NA_STRINGS, fold_column_name, resolve_column_name
from embedstore.text import normalize_text

_TOKEN = re.compile(r"""\s*("[^"]*"|'[^']*'|`[^`]*`|[=!<>]=|[=<>(),\[\]]|[^\s=!<>(),\[\]"'`]+)""")
_ORDERING_OPERATORS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_COMPARISON_OPERATORS = ("==", "=", "!=", *_ORDERING_OPERATORS)
_MAX_EXPRESSION_LENGTH = 100_000
_MAX_NESTING_DEPTH = 50


class ExpressionResult(NamedTuple):
    mask: pd.Series  # nullable boolean: null where the result depends on a missing value
    columns: list[str]  # the columns that the expression reads


class FilterValue(NamedTuple):
    """A literal in an expression, and the column that it is compared with."""

    column: str
    value: str


def compute_filter_mask(
    segments: pd.DataFrame,
    expression: str | None,
    suspected_codes: SuspectedMissingCodes | None = None,
) -> np.ndarray:
    """Return a mask of the rows that satisfy `expression`. As in SQL, a null satisfies nothing.

    Raises UsageError if the mask depends on whether one of `suspected_codes` denotes a null.
    """
    if expression is None:
        return np.ones(len(segments), bool)
    option_label = format_option("where")
    result = evaluate_expression(segments, expression, option_label)
    mask = result.mask.fillna(False).to_numpy(bool)
    for name in result.columns:
        if suspected_codes and suspected_codes.get_codes(name):
            null_masks = {name: suspected_codes.get_row_mask(name)}
            alternative = _Parser(segments, expression, option_label, null_masks).evaluate_all()
            suspected_codes.validate_rows(name, alternative.fillna(False).to_numpy(bool) != mask)
    return mask


def evaluate_expression(
    segments: pd.DataFrame, expression: str, option_label: str
) -> ExpressionResult:
    """Evaluate `expression` for each row. Errors quote `option_label`, from `format_option`."""
    parser = _Parser(segments, expression, option_label, null_masks={})
    return ExpressionResult(parser.evaluate_all(), parser.columns)


def list_filter_values(expression: str | None) -> list[FilterValue]:
    return [filter_value for filter_value, _ in _iter_literals(expression or "")]


def redact_filter_values(
    expression: str, should_redact: Callable[[str, str], bool], replacement: str
) -> str:
    """Replace each literal for which `should_redact(column, value)` is true."""
    for (column, value), token in reversed(list(_iter_literals(expression))):
        if should_redact(column, value):
            expression = expression[: token.start(1)] + replacement + expression[token.end(1) :]
    return expression


def _unquote_token(token: str) -> str:
    return token[1:-1] if token[0] in "\"'`" else token


def _iter_literals(expression: str) -> Iterator[tuple[FilterValue, re.Match[str]]]:
    """Scan the tokens without parsing them, so that no segment table is needed."""
    column = ""
    previous_token = ""
    is_in_list = False
    for match in _TOKEN.finditer(expression):
        token = match[1]
        if token in ("(", "[", ")", "]"):
            is_in_list = token in "([" and previous_token == "in"
        elif (is_in_list and token != ",") or previous_token in _COMPARISON_OPERATORS:
            yield FilterValue(column, _unquote_token(token)), match
        elif token[0] not in "=!<>," and token.lower() not in ("not", "in"):
            column = fold_column_name(_unquote_token(token))
        previous_token = token.lower()


class _Parser:
    """A recursive-descent parser that evaluates each rule to a nullable boolean Series.

    `null_masks` marks additional rows of some columns as null.
    """

    def __init__(
        self,
        segments: pd.DataFrame,
        expression: str,
        option_label: str,
        null_masks: Mapping[str, pd.Series],
    ) -> None:
        self._segments = segments
        self._expression = expression
        self._option_label = option_label
        self._null_masks = null_masks
        self.columns: list[str] = []
        if len(expression) > _MAX_EXPRESSION_LENGTH:
            raise UsageError(f"{option_label} takes at most {_MAX_EXPRESSION_LENGTH:,} characters.")
        if _TOKEN.sub("", expression).strip():
            raise self._make_error("it has an unmatched quotation mark or a lone !")
        self._tokens = _TOKEN.findall(expression)[::-1]  # a stack, with the next token last

    def evaluate_all(self) -> pd.Series:
        result = self._parse_disjunction(0)
        if self._tokens:
            raise self._make_error(f"{self._tokens[-1]!r} is unexpected")
        return result

    def _parse_disjunction(self, depth: int) -> pd.Series:
        result = self._parse_conjunction(depth)
        while self._accept_token("or"):
            result = result | self._parse_conjunction(depth)
        return result

    def _parse_conjunction(self, depth: int) -> pd.Series:
        result = self._parse_term(depth)
        while self._accept_token("and"):
            result = result & self._parse_term(depth)
        return result

    def _parse_term(self, depth: int) -> pd.Series:
        if depth > _MAX_NESTING_DEPTH:
            raise self._make_error("it is nested too deeply")
        if self._accept_token("not"):
            return ~self._parse_term(depth + 1)
        if self._accept_token("("):
            result = self._parse_disjunction(depth + 1)
            self._expect_token(")")
            return result
        name = resolve_column_name(self._segments, self._parse_word())
        if name not in self.columns:
            self.columns.append(name)
        column = self._segments[name]
        null_mask = column.isna() | self._null_masks.get(name, False)
        if self._accept_token("is"):
            is_negated = self._accept_token("not")
            self._expect_token("missing")
            return (null_mask != is_negated).astype("boolean")
        return self._parse_comparison(column).mask(null_mask)

    def _parse_comparison(self, column: pd.Series) -> pd.Series:
        symbol = self._expect_token(*_COMPARISON_OPERATORS, "in", "not")
        if symbol == "not":
            self._expect_token("in")
        words = self._parse_list() if symbol in ("in", "not") else [self._parse_word()]
        literals = [normalize_text(word) for word in words]
        is_ordering = symbol in _ORDERING_OPERATORS
        column, values = self._convert_operands(column, literals, is_ordering)
        if is_ordering:
            result = _ORDERING_OPERATORS[symbol](column, values[0])
        elif symbol in ("!=", "not"):
            result = ~column.isin(values)
        else:
            result = column.isin(values)
        return result.astype("boolean").mask(column.isna())

    def _parse_list(self) -> list[str]:
        self._expect_token("(", "[")
        words = [self._parse_word()]
        while self._accept_token(","):
            words.append(self._parse_word())
        self._expect_token(")", "]")
        return words

    def _parse_word(self) -> str:
        if not self._tokens or self._tokens[-1][0] in "=!<>(),[]":
            raise self._make_error(
                "a column or value is missing. Comparisons are ==, !=, <, <=, > and >="
            )
        return _unquote_token(self._tokens.pop())

    def _convert_operands(
        self, column: pd.Series, literals: list[str], is_ordering: bool
    ) -> tuple[pd.Series, list[Any]]:
        """Convert `column` and `literals` to a common type."""
        if column.name not in SEGMENT_COLUMNS and (
            parsed_dates := dates.parse_dates(column, str(column.name))
        ):
            # An ambiguous date, or a value that is no date, can still be matched as text.
            text_values = {*parsed_dates.ambiguous_values, *parsed_dates.non_date_values}
            if is_ordering or not text_values.issuperset(literals):
                return self._convert_dates(column, literals, parsed_dates, is_ordering)
        if is_ordering and not (is_numeric_dtype(column) or column.dtype == "category"):
            problem = f"{column.name} is text, which has no order"
            values = column.dropna().unique()
            words = [value for value in values if parse_number(str(value)) is None]
            if len(words) < len(values):
                problem = (
                    f"{column.name} holds numbers, but also {format_values(words)}, so it has no "
                    f"order. Correct those with {format_command('label')}, or list them in "
                    f"{format_option('missing')}"
                )
            raise self._make_error(problem)
        return column, [self._convert_literal(column, literal) for literal in literals]

    def _convert_dates(
        self,
        column: pd.Series,
        literals: list[str],
        parsed_dates: dates.ParsedDates,
        is_ordering: bool,
    ) -> tuple[pd.Series, list[Any]]:
        """Convert both to timestamps. A literal without a time of day matches the whole day."""
        name = str(column.name)
        parsed_dates.validate_unambiguous(name)
        if is_ordering:
            _validate_only_dates(name, parsed_dates.non_date_values)
        # The column's dates, as they were typed, show the user's order of day and month.
        timestamps = parsed_dates.timestamps
        combined = dates.parse_dates(pd.Series([*literals, *timestamps.index], dtype="str"), "date")
        values = combined.timestamps.reindex(literals) if combined else pd.Series(pd.NaT, literals)
        if values.isna().any():
            raise self._make_error(
                f"{name} contains dates, and {values.index[values.isna()][0]!r} is not a date, or "
                "has an ambiguous day and month; write it year first, as 2021-03-25"
            )
        if (values == values.dt.normalize()).all():
            timestamps = timestamps.dt.normalize()
        return timestamps.reindex(column).set_axis(column.index), values.tolist()

    def _convert_literal(self, column: pd.Series, literal: str) -> str | float:
        if is_numeric_dtype(column):
            try:
                return float(literal)
            except ValueError:
                problem = f"{column.name} is numeric, and {literal!r} is not a number"
                raise self._make_error(problem) from None
        values = column.cat.categories if column.dtype == "category" else column.dropna().unique()
        if column.name in ("id", "path") and literal not in values:
            # These columns keep the file system's Unicode form.
            literal = next((text for text in values if normalize_text(text) == literal), literal)
        if literal not in values:  # a misspelt class would silently select all rows or none
            raise UsageError(
                f"No segment has {column.name} {literal!r}. There are: {format_values(values, 12)}."
            )
        return literal

    def _accept_token(self, token: str) -> bool:
        """Consume the next token if it equals `token`, and return whether it did."""
        if self._tokens and self._tokens[-1].lower() == token:
            self._tokens.pop()
            return True
        return False

    def _expect_token(self, *tokens: str) -> str:
        for token in tokens:
            if self._accept_token(token):
                return token
        raise self._make_error(f"expected {' or '.join(tokens)}")

    def _make_error(self, problem: str) -> UsageError:
        return UsageError(
            f"Cannot read {self._option_label} {self._expression[:200]!r}: {problem}. "
            "Example: task in (interview, passage) and age >= 30"
        )


def _validate_only_dates(name: str, non_date_values: pd.Index) -> None:
    invalid_values = non_date_values[~non_date_values.str.lower().isin(NA_STRINGS)]
    if len(invalid_values):
        hint = format_declaration_hint(f"{name}={invalid_values[0]}")
        raise UsageError(
            f"{name} contains dates, but also {invalid_values[0]!r}. Correct it with "
            f"{format_command('label')} or, if it denotes a missing date, {hint}."
        )
