"""The sentences of the methods paragraph about model selection."""

from embedstore.heads.report.selection_text import describe_model_selection
from embedstore.heads.report.tables import build_exploration_table

ALL_LAYERS = "mean+std of layers 0:4 joined"


def make_cell(head, layers, role, **keys):
    head_input = ALL_LAYERS if layers is None or len(layers) > 1 else f"mean of layer {layers[0]}"
    cell = {"model": "m", "head": head, "layers": layers, "input": head_input, "role": role}
    return cell | {"score": 0.8, "interval": None} | keys


def describe_grid(grid, chosen_indices):
    result = {"target": {"classes": [0, 1]}, "split": "speaker", "repeats": 3, "grid": grid}
    chosen = [grid[index] for index in chosen_indices]
    return " ".join(describe_model_selection(result | {"chosen": chosen}))


def test_methods_state_the_default_candidate_the_race_and_the_outcome():
    grid = [make_cell("ridge", list(range(5)), "default"), make_cell("svm", None, "raced")]
    grid += [make_cell("ridge", [layer], "full") for layer in range(6)]
    text = describe_grid(grid, [0, 0, 3])
    assert f"ridge on the {ALL_LAYERS} and the mean of each of the layers 0 to 5;" in text
    assert "svm on the layer with the lowest validation loss." in text
    assert f"The default model, ridge on the {ALL_LAYERS}, was kept unless" in text
    assert "The candidates with svm were validated on one inner fold at a time." in text
    assert text.endswith(f"{ALL_LAYERS}, in 2 of the 3 folds of the first repeat.")


def test_methods_state_no_rule_that_was_not_applied():
    text = describe_grid([make_cell("ridge", [layer], "full") for layer in (2, 6)], [1])
    assert "standard error" not in text
    assert text.endswith("The selected model was ridge on the mean of layer 6.")


def test_comparison_labels_a_head_that_was_trained_on_fewer_speakers():
    elimination = {"folds": 4, "total_folds": 5, "training_fraction": 0.8}
    cells = [
        make_cell("ridge", [1], "full"),
        make_cell("mlp", [1], "raced", elimination=elimination),
    ]
    table = build_exploration_table({"metric": "uar"}, cells)
    assert [row[-1] for row in table.rows] == ["", "4 of 5 folds; trained on 80%"]
