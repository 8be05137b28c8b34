"""Column names of the segment table, and what a label's name or text implies."""

import re

from embedstore.text import normalize_text

LABEL_PREFIX = "label:"  # Separates users' column names from the built-in ones.

# The built-in columns of `Store.segments`.
SEGMENT_COLUMNS = ("id", "path", "speaker", "start", "end", "duration", "channel", "source", "key")
# No leading zeros and at most 15 digits: anything else is an id, which a float would corrupt.
NUMBER_PATTERN = r"[-+]?((0|[1-9]\d{0,14})(\.\d*)?|\.\d+)([eE][-+]\d+)?"

_VISIT_WORDS = (
    r"visits?|vis|session|ses|wave|week|month|day|timepoint|tp|time|event|occasion|date|followup"
    r"|instance|phase|round|appointment|encounter"
)
_QUALIFIER_WORDS = (
    r"id|no|nr|num|number|name|label|code|of|redcap|study|recording|interview|assessment|point"
    r"|repeat"
)
_VISIT_COLUMN_PATTERN = re.compile(
    rf"({_QUALIFIER_WORDS})*({_VISIT_WORDS})({_QUALIFIER_WORDS}|{_VISIT_WORDS})*"
)
_VISIT_COLUMN_LENGTH_LIMIT = 60  # Bounds the pattern's backtracking.


def is_annotation_column(column: str) -> bool:
    """Return whether the catalog or listing `column` is the speaker or a label."""
    return column == "speaker" or column.startswith(LABEL_PREFIX)


def parse_number(text: str) -> float | None:
    """Return the value of `text`, or None unless it matches NUMBER_PATTERN."""
    text = normalize_text(text)
    return float(text) if re.fullmatch(NUMBER_PATTERN, text) else None


def is_visit_column(name: str) -> bool:
    """Return whether `name` identifies a visit, as `visit_no` does and `phq_week4` does not."""
    if len(name) >= _VISIT_COLUMN_LENGTH_LIMIT:
        return False
    return bool(_VISIT_COLUMN_PATTERN.fullmatch(re.sub(r"[\W_]", "", name)))
