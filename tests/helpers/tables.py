"""Building spreadsheets, listing manifests, and joining label tables."""

import io

import openpyxl

from embedstore.corpora import label_tables, list_source
from embedstore.corpora.listing import ReadOptions
from embedstore.message_log import MessageLog
from helpers.files import write_file


def encode_xlsx(*sheets, number_formats=()):
    """Return the bytes of a workbook with one sheet for each list of rows in `sheets`.

    `number_formats` holds (cell reference, format) pairs for the last sheet.
    """
    workbook = openpyxl.Workbook()
    for rows in sheets:
        sheet = workbook.create_sheet()
        for row in rows:
            sheet.append(row)
    for cell_reference, number_format in number_formats:
        sheet[cell_reference].number_format = number_format
    buffer = io.BytesIO()
    workbook.save(buffer)
    return buffer.getvalue()


def list_manifest_rows(path, content):
    """Write `content` to `path`, and return the segment table that it lists as a manifest."""
    _, listing = list_source(write_file(path, content), None, ReadOptions(), MessageLog())
    return listing.segments.reset_index(drop=True)


def join_label_table(directory, text, segments, on=None):
    """Join the CSV `text` to `segments`. Return each label's values, and the notes as one text."""
    notes = MessageLog()
    path = write_file(directory / "labels.csv", text)
    table = label_tables.read_label_table(path, on, None, None, notes)
    cells = label_tables.join_labels(table, segments, notes).fillna("")
    labels = cells.rename(columns=lambda column: column.removeprefix("label:")).to_dict("list")
    return labels, " ".join(notes)
