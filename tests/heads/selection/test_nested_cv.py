"""The selection rule of nested cross-validation."""

import embedstore
from embedstore.heads.selection.nested_cv import NestedSearch
from helpers.datasets import make_store


def test_one_standard_error_rule_applies_with_two_feature_sets(store, monkeypatch):
    make_store(store, "first")
    make_store(store, "second")
    default_counts = []
    select_model = NestedSearch.select_model

    def record_and_select(search, fold, candidates, default_candidates=()):
        default_counts.append(len(default_candidates))
        return select_model(search, fold, candidates, default_candidates)

    monkeypatch.setattr(NestedSearch, "select_model", record_and_select)
    result = embedstore.sweep(store, target="coin", folds="3:1:1")
    assert max(default_counts) == 2
    assert result["chosen"][0]["input"] == "mean+std of layers 0:2 joined"
