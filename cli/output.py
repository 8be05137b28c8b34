"""Print text and tables to the terminal."""

import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence

_MAX_PARAGRAPH_WIDTH = 100
_REDIRECTED_TABLE_WIDTH = 200


def escape_control_characters(text: object) -> str:
    """Replace control characters by escape sequences, so that users' text stays text."""
    return re.sub(
        r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], str(text)
    )


def print_line(text: object = "", *, to_stderr: bool = False) -> None:
    # sys.stderr is looked up on each call, because a progress bar replaces it.
    print(escape_control_characters(text), file=sys.stderr if to_stderr else sys.stdout, flush=True)


def print_paragraph(text: str) -> None:
    """Print `text`, word-wrapped if standard output is a terminal."""
    if not (text and sys.stdout.isatty()):
        print_line(text)
        return
    width = min(shutil.get_terminal_size().columns, _MAX_PARAGRAPH_WIDTH)
    for line in textwrap.wrap(escape_control_characters(text), width):
        print_line(line)


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], *, leading_blank_line: bool = True
) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    columns = (Column(Text(escape_control_characters(name)), overflow="fold") for name in header)
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for row in rows:
        table.add_row(*(Text(escape_control_characters(cell)) for cell in row))
    if leading_blank_line:
        print_line()
    Console(width=None if sys.stdout.isatty() else _REDIRECTED_TABLE_WIDTH).print(table)
