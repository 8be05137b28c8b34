"""`import_features`: openSMILE's tables, `exclude`, and replacing a set. Values are synthetic."""

import pandas as pd
import pytest

import embedstore
from embedstore import SourceError, UsageError
from embedstore.store import storage
from helpers.audio import make_noise, write_audio
from helpers.files import write_file
from helpers.results import read_feature_table

ARFF_TEXT = """@relation openSMILE_features

@attribute name string
@attribute mfcc_sma[1]_amean numeric
@attribute class numeric

@data

'a.wav',1.500000e+00,?
'b',2.500000e+00,?
"""
FUNCTIONALS_FRAME = pd.DataFrame(
    {
        "file": ["a.wav", "b.wav"],
        "start": pd.to_timedelta([0, 0]),
        "end": pd.to_timedelta([1, 1], "s"),
        "mfcc_sma[1]_amean": [1.5, 2.5],
    }
).set_index(["file", "start", "end"])


@pytest.fixture
def import_table(corpus, extract, store, tmp_path):
    """Extract two half-second windows of two files, and return a function that imports a table."""
    for seed, name in enumerate("ab"):
        write_audio(corpus / f"{name}.wav", make_noise(1, seed))
    extract(corpus, pattern="{speaker}.wav", model="mfcc", window=0.5)

    def import_table(table, **options):
        if isinstance(table, str):
            table = write_file(tmp_path / "t.csv", table)
        embedstore.import_features(store, table, name="smile", **options)
        return read_feature_table(store, "smile").to_dict("list")

    return import_table


@pytest.mark.parametrize(
    "table",
    [
        "name;frameTime;mfcc_sma[1]_amean\n'a.wav';0.000000;1.5e+00\n'b';0.000000;2.5e+00",
        "Unnamed: 0,name,frameTime,mfcc_sma[1]_amean\n0,'a.wav',0.0,1.5\n1,'b',0.0,2.5",
        ARFF_TEXT,
        FUNCTIONALS_FRAME,
        FUNCTIONALS_FRAME.to_csv(),
    ],
    ids=["csv", "resaved csv", "arff", "dataframe", "saved dataframe"],
)
def test_opensmile_functionals_are_imported(import_table, table):
    assert import_table(table) == {"mfcc_sma[1]_amean": [1.5, 1.5, 2.5, 2.5]}


@pytest.mark.parametrize(
    "table",
    [
        "name;frameTime;f\n'a';0.0;1\n'a';0.5;2\n'b';0.0;3\n'b';0.5;4",
        "file,start,end,f\na,0 days,0.5,1\na,0 days 00:00:00.5,1,2\nb,0,0.5,3\nb,0.5,NaT,4",
    ],
)
def test_windowed_functionals_are_matched_by_time(import_table, table):
    assert import_table(table) == {"f": [1, 2, 3, 4]}


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("name;frameTime;f\n'unknown';0.0;1", "-instname"),
        ("name;frameTime;f\n'a';0.00;1\n'a';0.01;2", "a row for each frame"),
        ("file,start,end,f\na.wav,0,0.02,1\na.wav,0.01,0.03,2", "other spans"),
        (ARFF_TEXT + "'c',1", "row 11: it has 2 values for 3"),
    ],
    ids=["unnamed", "frames", "frames with ends", "truncated"],
)
def test_unusable_opensmile_table_is_rejected(import_table, table, message):
    with pytest.raises(SourceError, match=message):
        import_table(table)


def test_excluded_and_index_columns_are_not_features(import_table):
    table = "index,speaker,dx,phq1,phq2,x[1],voiced\n0,a,mdd,1,2,3,TRUE\n1,b,hc,1,2,3,FALSE"
    with pytest.raises(SourceError, match="exclude='dx'"):
        import_table(table)
    with pytest.raises(UsageError, match="names 'diagnosis'"):
        import_table(table, exclude="diagnosis")
    assert import_table(table, exclude=["DX,phq*", "x[1]"]) == {"voiced": [1, 1, 0, 0]}


class Killed(BaseException):
    """Stands for a signal: every later file operation raises it again, so nothing is cleaned up."""


@pytest.mark.slow
def test_interrupted_replacement_leaves_the_old_or_the_new_set(import_table, store, monkeypatch):
    outcomes = []
    while "finished" not in outcomes:
        import_table("speaker,f\na,1\nb,1", force=True)
        assert len(list(store.glob("features/[0-9a-f]*/set-*.json"))) == 2  # with that of mfcc
        remaining_calls = iter(range(len(outcomes)))

        def count_calls(function, remaining_calls=remaining_calls):
            def call(*arguments):
                if next(remaining_calls, None) is None:
                    raise Killed
                return function(*arguments)

            return call

        with monkeypatch.context() as patch:
            patch.setattr(storage, "replace_durably", count_calls(storage.replace_durably))
            patch.setattr(storage, "delete_published", count_calls(storage.delete_published))
            try:
                import_table("speaker,f\na,2\nb,2", force=True)
                outcomes.append("finished")
            except Killed:
                (value,) = set(read_feature_table(store, "smile")["f"])
                outcomes.append(value)
        assert [spec.name for spec in embedstore.open(store).specs] == ["mfcc", "smile"]
        assert embedstore.verify(store)["ok"]
    assert set(outcomes) == {1, 2, "finished"}
