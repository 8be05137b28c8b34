"""The names and codings of age and sex columns."""

import numpy as np
import pandas as pd
import pytest

from embedstore.demographics import get_demographic_variable, parse_ages, parse_sexes

NAMES_BY_VARIABLE = {
    "age": ("age", "Age", "age_years", "Age (years)", "AgeAtRecording", "patient age", "年龄"),
    "sex": ("sex", "Gender", "sex (1=f, 2=m)", "sex_at_birth", "is_female", "Sex/Gender"),
    None: ("stage", "language", "age at onset", "age (at diagnosis)", "sextile", "average"),
}


@pytest.mark.parametrize("variable", NAMES_BY_VARIABLE)
def test_usual_column_names_are_recognized(variable):
    for name in NAMES_BY_VARIABLE[variable]:
        assert get_demographic_variable(name) == variable, name


def test_ages_are_parsed_from_text():
    column = pd.Series(["45", "45,5 y", "20-29", "90+", "unknown", "-999", None], name="age")
    np.testing.assert_array_equal(parse_ages(column), [45, 45.5, 24.5, 90, *[np.nan] * 3])


def test_ages_in_months_are_converted_to_years():
    assert parse_ages(pd.Series([18, 60], name="age_months")).tolist() == [1.5, 5]


def test_age_groups_without_numbers_stay_categories():
    assert parse_ages(pd.Series(["Young", "old"], name="age")).tolist() == ["young", "old"]


def test_spellings_of_one_sex_are_merged():
    sexes = parse_sexes(pd.Series(["F", "female", " m", "Non-binary", "unknown", "1", None]))
    assert sexes.fillna("").tolist() == ["female", "female", "male", "non-binary", "", "", ""]


def test_numeric_sex_codes_are_categories():
    sexes = parse_sexes(pd.Series([1, 2, None], dtype="Int64"))
    assert sexes.fillna("").tolist() == ["1", "2", ""]
