"""Unicode normalization, so that text that looks equal compares equal, and column lookups."""

import re
import unicodedata

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

_SPACE_CHARACTERS = "\u00a0\u2007\u2009\u202f\u3000"
_INVISIBLE_CHARACTERS = "\u00ad\u200b\u200e\u200f\u202a\u202b\u202c\u2060\ufeff"
# Full-width forms, and the minus sign.
_ASCII_TRANSLATION = {code: chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)} | {0x2212: "-"}
# Leaves full-width punctuation, which is correct in Chinese.
_BASE_TRANSLATION = (
    dict.fromkeys(map(ord, _SPACE_CHARACTERS), " ")
    | dict.fromkeys(map(ord, _INVISIBLE_CHARACTERS), "")
    | {code: character for code, character in _ASCII_TRANSLATION.items() if character.isalnum()}
)
# The characters that `normalize_text` may change: combining marks, Hangul jamo, duplicate code
# points, and those above.
_NORMALIZABLE_PATTERN = (
    r"[\p{M}\x{1100}-\x{11ff}\x{1f71}-\x{1ffd}\x{2126}-\x{212b}\x{2212}\x{f900}-\x{faff}"
    rf"\x{{ff01}}-\x{{ff5e}}{_SPACE_CHARACTERS}{_INVISIBLE_CHARACTERS}]"
)
# Chinese, Japanese and Thai are written without spaces, so each character counts as a word.
_UNSPACED_CHARACTERS = r"\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD_PATTERN = re.compile(rf"(?:[{_UNSPACED_CHARACTERS}]|[^\s{_UNSPACED_CHARACTERS}]+)\s*")


def split_words(text: str) -> list[str]:
    """Return the words of `text`, each with the white space that follows it."""
    return _WORD_PATTERN.findall(text)


def normalize_text(text: str) -> str:
    """Return `text` in NFC, with ASCII spaces, digits and letters and no invisible characters.

    Full-width punctuation becomes ASCII only if that makes the whole text ASCII.
    """
    if text.isascii():
        return text
    text = unicodedata.normalize("NFC", text.translate(_BASE_TRANSLATION)).strip()
    ascii_text = text.translate(_ASCII_TRANSLATION)
    return ascii_text if ascii_text.isascii() else text


def normalize_text_array(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Vectorized `normalize_text`. Only distinct values that may change pass through Python."""
    if pc.all(pc.string_is_ascii(values), min_count=0).as_py():
        return values
    candidates = values.filter(pc.match_substring_regex(values, _NORMALIZABLE_PATTERN)).unique()
    replacements = pa.array(map(normalize_text, candidates.to_pylist()), values.type)
    return pc.coalesce(replacements.take(pc.index_in(values, candidates)), values)


def normalize_text_series(values: pd.Series) -> pd.Series:
    array = pa.chunked_array(pa.table({"": values.array})[0]).cast(pa.large_string())
    return pd.Series(pd.array(normalize_text_array(array), "str"), values.index, name=values.name)


def get_unicode_variants(text: str) -> set[str]:
    """Return the forms in which an immutable record, such as a tombstone, may have `text`."""
    return {text, normalize_text(text), unicodedata.normalize("NFD", text)}


def escape_formulas(values: pd.Series) -> pd.Series:
    """Prefix an apostrophe to each value that a spreadsheet would evaluate as a formula."""
    return values.astype("str").str.replace(r"^([=+\-@\t\r])", r"'\1", regex=True)


def is_in(values: pd.Series, candidates: pd.Series | pd.Index) -> pd.Series:
    """Return `values.isin(candidates)`, for which pandas takes 3 s per million `candidates`."""
    mask = pc.is_in(_to_arrow_strings(values), _to_arrow_strings(candidates))
    return pd.Series(mask.to_numpy(zero_copy_only=False), values.index)


def _to_arrow_strings(values: pd.Series | pd.Index) -> pa.Array:
    return pa.array(values.astype("str"), pa.large_string())
