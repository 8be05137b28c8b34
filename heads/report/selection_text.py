"""Describe a sweep's candidates and its selection among them, for the methods paragraph."""

from collections import Counter
from collections.abc import Iterator, Sequence

from embedstore.heads.results.models import CandidateScore
from embedstore.heads.results.run import RunResult
from embedstore.message_log import join_with_and

_MAX_LISTED_INPUTS = 3


def describe_model_selection(result: RunResult) -> Iterator[str]:
    grid = result["grid"]
    loss = "log loss" if result["target"]["classes"] else "squared error"
    criterion = f"within each training set, by the {loss} on validation {result['split']}s"
    if len(grid) == 1:
        yield f"The model was {_describe_candidates(grid)}."
        yield f"Its hyperparameters were selected {criterion}."
        return
    yield f"The candidate models were {_describe_candidates(grid)}."
    yield f"One model and its hyperparameters were selected {criterion}."
    if "role" in grid[0]:
        yield from _describe_rules(grid)
    elif any("members" in model for model in result["chosen"]):  # an older run
        yield (
            "The encoders' scores were averaged, unless another model was better by a standard "
            "error."
        )
    if "modalities" in result:
        yield (
            "This selection was made separately for the voice and the text. The average of the two "
            "models' calibrated scores was kept, unless one alone was better by more than one "
            "standard error."
        )
    yield _describe_outcome(result)


def _describe_candidates(grid: Sequence[CandidateScore]) -> str:
    heads_by_inputs: dict[str, list[str]] = {}
    for head in dict.fromkeys(cell["head"] for cell in grid):
        inputs = _describe_inputs([cell for cell in grid if cell["head"] == head])
        heads_by_inputs.setdefault(inputs, []).append(head)
    return "; ".join(
        f"{join_with_and(heads)} on {inputs}" for inputs, heads in heads_by_inputs.items()
    )


def _describe_inputs(cells: Sequence[CandidateScore]) -> str:
    if cells[0]["layers"] is None:
        return "the layer with the lowest validation loss"
    layer_cells = [cell for cell in cells if len(cell["layers"] or ()) == 1]
    inputs = list(dict.fromkeys(cell["input"] for cell in cells if cell not in layer_cells))
    layer_inputs = list(dict.fromkeys(cell["input"] for cell in layer_cells))
    if len(layer_inputs) <= _MAX_LISTED_INPUTS:
        return join_with_and([f"the {text}" for text in inputs + layer_inputs])
    layers = sorted({layer for cell in layer_cells for layer in cell["layers"] or ()})
    layers_text = join_with_and(list(map(str, layers)))
    if len(layers) == layers[-1] - layers[0] + 1 > 2:
        layers_text = f"{layers[0]} to {layers[-1]}"
    statistics = join_with_and(list(dict.fromkeys(x.partition(" of ")[0] for x in layer_inputs)))
    each_layer = f"{statistics} of each of the layers {layers_text}"
    return join_with_and([f"the {text}" for text in [*inputs, each_layer]])


def _describe_rules(grid: Sequence[CandidateScore]) -> Iterator[str]:
    defaults = [cell for cell in grid if cell["role"] == "default"]
    models = join_with_and(
        list(dict.fromkeys(f"{d['head']} on the {d['input']}" for d in defaults))
    )
    rule = "unless another was better by more than one standard error of the difference"
    if len(defaults) == 1:
        yield f"The default model, {models}, was kept {rule}."
    elif defaults:
        yield (
            f"Each encoder's default model, {models}, was kept {rule}. By the same rule, the "
            "average of the encoders' scores was preferred to any single model."
        )
    if heads := list(dict.fromkeys(cell["head"] for cell in grid if cell["role"] == "raced")):
        yield (
            f"The candidates with {join_with_and(heads)} were validated on one inner fold at a "
            "time. They were eliminated once they trailed the selection among the other "
            "candidates, and the best of them once it trailed by more than one standard error."
        )


def _describe_outcome(result: RunResult) -> str:
    counts = Counter(
        "the average of the encoders"
        if "members" in model
        else f"{model['head']} on the {model['input']}"
        for model in result["chosen"]
    )
    model, count = counts.most_common(1)[0]
    if counts.total() == 1:
        return f"The selected model was {model}."
    if count == 1:
        return "Each fold selected a different model."
    repeat = " of the first repeat" if result["repeats"] > 1 else ""
    folds = f"{count} of the {counts.total()} folds{repeat}"
    return f"The most frequent selection was {model}, in {folds}."
