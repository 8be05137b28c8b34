"""Read a manifest's or label table's column of words as transcripts, instead of as a label."""

import pandas as pd

from embedstore.audio.spans import WHOLE_RECORDING_SPANS
from embedstore.columns import LABEL_PREFIX
from embedstore.corpora.listing import get_label_column
from embedstore.corpora.transcripts import Transcript, remove_non_speech
from embedstore.errors import SourceError
from embedstore.message_log import MessageLog
from embedstore.option_names import format_command, format_option

# In order of preference. SpeechBrain's recipes use the last two.
_COLUMN_NAMES = ("text", "transcript", "transcription", "sentence", "words", "wrd")
_COLUMNS = tuple(map(get_label_column, _COLUMN_NAMES))
# One ASCII token with a digit or an underscore, such as `a01`, or the name of a text file.
_CODE_PATTERN = r"[A-Za-z./-]*([0-9_][A-Za-z0-9_./-]*|\.txt)"


def move_transcripts(
    rows: pd.DataFrame, label_cells: pd.DataFrame, notes: MessageLog
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the listing `rows` and their `label_cells` without the labels that are transcripts.

    Those fill the `transcript` of each row whose reader gave it none, not even an empty one. A
    label table describes recordings or speakers, so its text is used only for whole recordings.
    """
    row_columns = _find_transcript_columns(rows)
    table_columns = _find_transcript_columns(label_cells)
    if not (row_columns or table_columns):
        return rows, label_cells
    texts = rows[row_columns[0]] if row_columns else pd.Series("", rows.index)
    if table_columns:
        table_texts = label_cells[table_columns[0]].fillna("")
        is_used = (table_texts != "") & (rows["spans"] == WHOLE_RECORDING_SPANS)
        texts = texts.mask(is_used, table_texts)
    transcripts = [
        transcript or (text and Transcript.from_text(text))
        for transcript, text in zip(rows["transcript"], texts.tolist(), strict=True)
    ]
    names = dict.fromkeys(c.removeprefix(LABEL_PREFIX) for c in [*row_columns, *table_columns])
    notes.info(f"Reading as transcripts, which are not stored as labels: {', '.join(names)}.")
    rows = rows.drop(columns=row_columns)
    return (
        rows.assign(transcript=pd.Series(transcripts, rows.index, object)),
        label_cells.drop(columns=table_columns),
    )


def drop_transcripts(label_cells: pd.DataFrame, notes: MessageLog) -> pd.DataFrame:
    """Return `label_cells` without the columns that are transcripts, and warn of those."""
    columns = _find_transcript_columns(label_cells)
    if columns:
        names = ", ".join(column.removeprefix(LABEL_PREFIX) for column in columns)
        notes.warn(
            f"Ignoring transcripts, which are not stored as labels: {names}. To embed them, pass "
            f"the table to {format_command('extract')} as {format_option('labels')}. Rename a "
            "column that is a label."
        )
    return label_cells.drop(columns=columns)


def validate_has_words(rows: pd.DataFrame, problem: str) -> None:
    """Raise SourceError, starting with `problem`, unless one of the listing `rows` has a word."""
    for transcript in filter(None, rows["transcript"]):
        if any(remove_non_speech(utterance.text) for utterance in transcript.utterances):
            return
    for column in _COLUMNS:
        if column in rows and (rows[column] != "").any():
            problem += f": the column {column.removeprefix(LABEL_PREFIX)} has codes, not words"
            break
    raise SourceError(
        f"{problem}. Provide a manifest with a text column, or turn files that have the words, "
        "such as TextGrid, ELAN, CHAT, subtitles or Whisper's JSON. RTTM has none."
    )


def _find_transcript_columns(cells: pd.DataFrame) -> list[str]:
    """Return the label columns that are named as transcripts, unless most values are codes."""
    columns = []
    for column in filter(cells.__contains__, _COLUMNS):
        values = cells[column].dropna()
        values = values[values != ""]
        if len(values) and values.str.fullmatch(_CODE_PATTERN).mean() <= 0.5:
            columns.append(column)
    return columns
