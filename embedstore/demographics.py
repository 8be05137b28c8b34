"""Recognize the label columns that hold age and sex, and decode their values."""

import re
from typing import Literal

import numpy as np
import pandas as pd

DemographicVariable = Literal["age", "sex"]

_QUALIFIER_WORDS = (
    r"patient|participant|subject|speaker|person|pt|spk|demographics?|demo|dem|baseline|bl|current"
    r"|at|in|of|is|code|coded|category|cat|group"
)
# `onset` and `diagnosis` are absent on purpose: only patients have such an age.
_AGE_QUALIFIER_WORDS = (
    rf"{_QUALIFIER_WORDS}|years?|yrs?|y|months?|jahre|range|band|bin|bracket|decade|recording|visit"
    r"|session|interview|assessment|exam|test|entry|enroll?ment|inclusion|consent|screening|study"
)
_SEX_QUALIFIER_WORDS = rf"{_QUALIFIER_WORDS}|biological|assigned|birth|identity|mf|fm"
_AGE_WORDS = r"age|âge|alter|edad|età|idade|leeftijd|wiek|возраст|年龄|年齢|나이"
_SEX_WORDS = (
    r"sex|gender|female|male|sexe|sexo|sesso|g[eéê]nero|geschlecht|geslacht|płeć|пол|性别|性別|성별"
)
_NAME_PATTERNS: dict[DemographicVariable, re.Pattern[str]] = {
    "age": re.compile(rf"({_AGE_QUALIFIER_WORDS})*({_AGE_WORDS})({_AGE_QUALIFIER_WORDS})*"),
    "sex": re.compile(
        rf"({_SEX_QUALIFIER_WORDS})*({_SEX_WORDS})({_SEX_QUALIFIER_WORDS}|{_SEX_WORDS})*"
    ),
}
_MAX_NAME_LENGTH = 60  # bounds the patterns' backtracking
_BRACKETED_TEXT = re.compile(r"[(\[].*?[)\]]")
_DISEASE_AGE_WORDS = re.compile(r"onset|diagnos")

_NUMBER = r"(\d+(?:[.,]\d+)?)"
_AGE_PATTERN = rf"{_NUMBER}(?:\s*(?:-|–|to)\s*{_NUMBER})?"
_MISSING_WORDS = (
    *("", "-", "?", "na", "n/a", "nan", "none", "null", "u", "unk", "unknown", "missing"),
    *("not reported", "not stated", "unspecified", "prefer not to say"),
)
_FEMALE_WORDS = ("f", "w", "female", "woman", "women", "girl", "weiblich", "femme", "mujer", "女")
_MALE_WORDS = ("m", "male", "man", "men", "boy", "männlich", "homme", "hombre", "男")
_SEX_BY_WORD = dict.fromkeys(_FEMALE_WORDS, "female") | dict.fromkeys(_MALE_WORDS, "male")


def get_demographic_variable(column_name: str) -> DemographicVariable | None:
    """Return what the column holds: `age` for `Age (years)`, `sex` for `gender`, else None."""
    name = column_name.lower()
    if len(name) > _MAX_NAME_LENGTH or _DISEASE_AGE_WORDS.search(name):
        return None
    letters = re.sub(r"[\W_]", "", _BRACKETED_TEXT.sub("", name))
    for variable, pattern in _NAME_PATTERNS.items():
        if pattern.fullmatch(letters):
            return variable
    return None


def parse_ages(column: pd.Series) -> pd.Series:
    """Return the ages in `column` as floats in years, with NaN where one is missing.

    `45 y` and `90+` give their number, and `20-29` its midpoint. A column in which most values have
    no number, such as `young` and `old`, is returned as text.
    """
    if pd.api.types.is_numeric_dtype(column):
        ages = column.astype(float)
    else:
        words = _normalize_words(column)
        bounds = words.str.extract(_AGE_PATTERN).replace(",", ".", regex=True).astype(float)
        ages = bounds.mean(axis=1).mask(words.str.startswith("-", na=False))
        if 2 * ages.count() < words.count():
            return words
    ages = ages.where((ages >= 0) & np.isfinite(ages))
    return ages / 12 if "month" in str(column.name).lower() else ages


def parse_sexes(column: pd.Series) -> pd.Series:
    """Return `column` as text, with one spelling for `F` and `female`, and NaN where it is missing.

    Other values, such as numeric codes, are kept. A code among words is missing, since it could
    mean either of them.
    """
    words = _normalize_words(column)
    sexes = words.replace(_SEX_BY_WORD)
    if sexes.isin(["female", "male"]).any():
        return sexes.mask(sexes.str.fullmatch(r"-?[\d.]+", na=False))
    return sexes


def _normalize_words(column: pd.Series) -> pd.Series:
    words = column.astype("str").str.strip().str.lower()
    return words.mask(words.isin(_MISSING_WORDS))
