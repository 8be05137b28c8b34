"""Read ARFF, the format of Weka and openSMILE's default output, as rows."""

import csv
import io
import re
from collections.abc import Iterator

from embedstore.errors import SourceError
from embedstore.tables.rows import NumberedRow
from embedstore.tables.text_files import decode_text

# SciPy's reader rejects string attributes, and openSMILE's instance name is one.
_SIGNATURE_PATTERN = re.compile(rb"(?i)(?:\xef\xbb\xbf)?(?:\s|%[^\n]*+\n)*+@relation\s")
_ATTRIBUTE_PATTERN = re.compile(r"""(?i)@attribute\s+(?:'(.*?)'|"(.*?)"|(\S+))\s""")


def has_signature(content: bytes) -> bool:
    """Return whether `content` is ARFF. openSMILE's `-O` writes it under any suffix."""
    return bool(_SIGNATURE_PATTERN.match(content))


def read_rows(content: bytes) -> Iterator[NumberedRow]:
    """Yield the attribute names, then the rows, with an empty cell for each `?`."""
    lines = enumerate(map(str.strip, io.StringIO(decode_text(content), newline=None)), 1)
    names = []
    for row_number, line in lines:
        if match := _ATTRIBUTE_PATTERN.match(line):
            names.append(match[1] or match[2] or match[3] or "")
        elif line.lower() == "@data":
            yield row_number, names
            break
    for row_number, line in lines:
        if not line or line.startswith("%"):
            continue
        if line.startswith(("{", "@")):
            raise SourceError(f"row {row_number}: sparse rows and further headers are not read")
        try:
            quote = '"' if line.startswith('"') else "'"
            cells = next(csv.reader([line], quotechar=quote, skipinitialspace=True))
        except csv.Error as error:
            raise SourceError(f"row {row_number}: {error}") from error
        if len(cells) != len(names):
            raise SourceError(
                f"row {row_number}: it has {len(cells)} values for {len(names)} attributes"
            )
        yield row_number, ["" if cell == "?" else cell for cell in cells]
