"""A study of real patients from its files as delivered: sustained vowels in ALS."""

import json

import numpy as np
import pandas as pd
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.feature_selection import SelectKBest
from sklearn.linear_model import lars_path
from sklearn.model_selection import RepeatedStratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from timing import get_speech_directory, measure_command, report_figure, run_steps

_FEATURE_TABLE = "Minsk2020_ALS_dataset.csv"
_SELECTED_FEATURE_COUNT = 32  # as in the authors' best model
_SWEEPS = {
    "`phonation`, vowels side by side": {"model": "phonation", "side_by_side": "vowel"},
    "`phonation`, vowels averaged": {"model": "phonation"},
    "The authors' 131 features": {"model": "minsk"},
}


def write_study_file(path):
    corpus = get_speech_directory() / "als"
    pattern = "{speaker.group}/{speaker.code}_{vowel}.flac"
    steps = [{"command": "extract", "source": corpus, "model": "phonation", "pattern": pattern}]
    for group in ("ALS", "HC"):
        table = corpus / f"{group}_table.xlsx"
        where = f"group == {group}"
        steps.append(
            {"command": "label", "table": table, "on": "code=subject code", "where": where}
        )
    steps.append(
        {
            "command": "import",
            "table": corpus / _FEATURE_TABLE,
            "name": "minsk",
            "on": "code=id,group=diagnosis (als)",
            "exclude": "age,sex",
            "same_speakers": True,  # this table contradicts the workbooks for four people
        }
    )
    for options in _SWEEPS.values():
        steps.append({"command": "sweep", "target": "group", "positive": "ALS", **options})
    lines = ['store = "als.store"']
    for step in steps:
        lines.append("[[step]]")
        lines += [f"{key} = {json.dumps(value, default=str)}" for key, value in step.items()]
    path.write_text("\n".join(lines))
    return path


def measure_study(directory):
    study = measure_command("run", write_study_file(directory / "als.toml"))
    report_figure("The whole study, with three default sweeps", study.seconds, unit="s")
    runs = [step["result"] for step in study.output["steps"] if step["command"] == "sweep"]
    for label, run in zip(_SWEEPS, runs, strict=True):
        scores = run["headline"][run["level"]]
        values = [scores["uar"], *scores["intervals"]["uar"]]
        report_figure(f"{label}: UAR, with its interval", values, unit="")
    report_figure("Age and sex alone: UAR", runs[0]["demographics"]["score"], unit="")


def compute_lasso_weights(features, labels):
    """Return the absolute weights at the first point of the LASSO path that has enough features."""
    _, _, weights = lars_path(features, labels - labels.mean(), method="lasso")
    has_enough = np.count_nonzero(weights, axis=0) >= _SELECTED_FEATURE_COUNT
    return np.abs(weights[:, has_enough.argmax()])


def measure_selection_bias(directory):
    """Score LDA on the authors' features that LASSO selects, with and without nesting."""
    table = pd.read_csv(get_speech_directory() / "als" / _FEATURE_TABLE)
    labels = table.pop("Diagnosis (ALS)").to_numpy()
    features = table.drop(columns=["ID", "Sex", "Age"]).to_numpy()
    selector = SelectKBest(compute_lasso_weights, k=_SELECTED_FEATURE_COUNT)
    selection = make_pipeline(StandardScaler(), selector)
    folds = RepeatedStratifiedKFold(n_splits=8, n_repeats=5, random_state=0)

    def score_unnested(y):
        selected_features = selection.fit_transform(features, y)
        return cross_val_score(LinearDiscriminantAnalysis(), selected_features, y, cv=folds).mean()

    nested_model = make_pipeline(selection, LinearDiscriminantAnalysis())
    nested_score = cross_val_score(nested_model, features, labels, cv=folds).mean()
    rng = np.random.default_rng(0)
    null_score = np.mean([score_unnested(rng.permutation(labels)) for _ in range(10)])
    report_figure("LDA on 32 features selected within each fold: accuracy", nested_score, unit="")
    report_figure("  selected once, on all 64 people", score_unnested(labels), unit="")
    report_figure("  the same with shuffled labels", null_score, unit="")


if __name__ == "__main__":
    run_steps({"study": measure_study, "selection": measure_selection_bias})
