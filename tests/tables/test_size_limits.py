import io
import json
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from embedstore import SourceError, tables
from embedstore.message_log import MessageLog
from helpers.files import write_file
from helpers.tables import encode_xlsx


def encode_workbook(rows_xml):
    """Return a workbook whose sheet has a header row followed by `rows_xml`."""
    header = '<row r="1"><c r="A1" t="inlineStr"><is><t>path</t></is></c></row>'
    namespace = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
    sheet = f'<worksheet xmlns="{namespace}"><sheetData>{header}{rows_xml}</sheetData></worksheet>'
    buffer = io.BytesIO()
    template = zipfile.ZipFile(io.BytesIO(encode_xlsx([["x"]])))
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in template.namelist():
            archive.writestr(name, sheet if name.endswith("sheet1.xml") else template.read(name))
    return buffer.getvalue()


def encode_one_cell_workbook(character_count):
    return encode_workbook(
        f'<row r="2"><c r="A2" t="inlineStr"><is><t>{"a" * character_count}</t></is></c></row>'
    )


def encode_parquet(values, row_count, nested=False):
    column = pa.DictionaryArray.from_arrays(np.zeros(row_count, "i4"), values)
    if nested:
        column = pa.ListArray.from_arrays([0, row_count], column)
    buffer = io.BytesIO()
    pq.write_table(pa.table({"path": column}), buffer, store_schema=False)
    return buffer.getvalue()


REJECTED_TABLES = {
    "cell.xlsx": (lambda: encode_one_cell_workbook(40 << 20), "decompresses to 40 MiB"),
    "long.xlsx": (lambda: encode_one_cell_workbook(200_000), "over 131,072 characters"),
    "wide.xlsx": (
        lambda: encode_workbook('<row r="2"><c r="XFD2"><v>1</v></c></row>'),
        "16,384 columns",
    ),
    "truncated.xlsx": (lambda: encode_workbook("<row"), "not a readable workbook"),
    "rows.parquet": (lambda: encode_parquet(["a"], 11_000_000), "10,000,000 rows"),
    "text.parquet": (lambda: encode_parquet(["a" * 100_000], 20_000), "1 GiB"),
    "list.parquet": (lambda: encode_parquet(["a" * 100_000], 20_000, nested=True), "1 GiB"),
    "lines.csv": (lambda: "path" + "\n" * 11_000_000, "10,000,000 rows"),
    "ragged.csv": (lambda: "path" + "," * 5000 + "\na" * 50_000, "100,000,000 cells"),
    "keys.jsonl": (lambda: json.dumps(dict.fromkeys(map(str, range(20_000)))), "20,000 columns"),
    "nul.jsonl": (lambda: '{"path": "a", "speaker": "x\\u0000"}', "row 1 contains a NUL"),
    "surrogate.jsonl": (lambda: '{"path": "a\\ud800"}', "unpaired Unicode surrogate"),
}


@pytest.mark.parametrize("filename", REJECTED_TABLES)
def test_oversized_or_malformed_table_is_rejected(tmp_path, filename):
    make_content, message = REJECTED_TABLES[filename]
    with pytest.raises(SourceError, match=message):
        tables.read_table(write_file(tmp_path / filename, make_content()), ["path"], MessageLog())
