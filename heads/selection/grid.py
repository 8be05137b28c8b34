"""The candidates of a sweep."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from embedstore.embedding.arrays import format_frames_array_name
from embedstore.errors import UsageError
from embedstore.heads.evaluation.dataset import LabeledDataset
from embedstore.heads.evaluation.options import parse_list_option
from embedstore.heads.models.base import ClassicalHead
from embedstore.heads.models.inputs import (
    HeadInput,
    merge_layer_groups,
    parse_layer_groups,
    parse_poolings,
)
from embedstore.heads.models.registry import CLASSICAL_HEADS, HEAD_NAMES, normalize_head_name
from embedstore.heads.models.sklearn_estimator import wrap_estimator
from embedstore.heads.selection.costs import FeatureSetSize, FitCostModel
from embedstore.heads.selection.fitting import Candidate
from embedstore.heads.selection.options import HeadsArgument, SweepOptions
from embedstore.option_names import format_option
from embedstore.store.features import Features

_FIRST_STAGE_HEADS = ("ridge", "lda")  # solved directly, so cheap enough to try on every layer
_LAYER_AXIS_HEADS = ("weighted", "attention")  # these read stacked layers or frames
_DEFAULT_POOLING = "mean+std"  # of the default candidate
# Above this, the default candidate averages its layers, which keeps its cost linear in the rows.
_MAX_ROWS_FOR_JOINED_LAYERS = 2000
_MAX_ROWS_FOR_DEFAULT_ATTENTION = 2000  # above this, the attention head runs only on request


@dataclass(frozen=True)
class CandidateGrid:
    candidates: list[Candidate]  # fitted in every fold
    heads: dict[str, ClassicalHead]  # the built-in classical heads, and the caller's estimators
    costs: FitCostModel
    default_candidates: Sequence[Candidate]  # one per encoder; see NestedSearch.select_model
    # The rest is the second stage, whose candidates may be eliminated early. See `racing`.
    challengers: Sequence[Candidate]
    best_layer_heads: Sequence[str]  # challengers on the layer that each fold selects
    attention_inputs: frozenset[HeadInput]  # frames that `best_layer_heads` may use
    text_set_ids: frozenset[str] = frozenset()  # the feature sets that embed transcripts

    @property
    def has_both_modalities(self) -> bool:
        set_ids = list_feature_set_ids(self.candidates)
        return len({set_id in self.text_set_ids for set_id in set_ids}) > 1


def build_candidate_grid(
    dataset: LabeledDataset,
    feature_sets: Sequence[Features],
    options: SweepOptions,
    copy_counts: Mapping[str, int],
) -> CandidateGrid:
    """Build the grid that `options.heads`, `options.layers` and `options.pooling` describe.

    `copy_counts` has the number of augmented copies that each feature set trains on, by id.
    """
    is_regression = not dataset.target.classes
    requested_heads, classical_heads = resolve_heads(options.heads, is_regression)
    if dataset.tasks and "attention" in requested_heads:
        raise UsageError(
            "The attention head reads one segment's frames, so it cannot use "
            f"{format_option('side_by_side')}."
        )
    poolings = parse_poolings(options.pooling)
    default_pooling = _DEFAULT_POOLING
    if options.pooling and _DEFAULT_POOLING not in poolings:
        default_pooling = poolings[0]
    is_default_grid = not requested_heads and options.layers is None
    heads = requested_heads or _list_default_heads(is_regression)
    best_layer_heads = []
    if is_default_grid:
        best_layer_heads = [h for h in heads if h not in (*_FIRST_STAGE_HEADS, *_LAYER_AXIS_HEADS)]
        heads = [head for head in heads if head not in best_layer_heads]

    candidates: list[Candidate] = []
    default_candidates: list[Candidate] = []
    stored_frame_inputs = []
    deepest_features = max(feature_sets, key=lambda features: features.layers)
    for features in feature_sets:
        has_frames = features.spec.has_frames
        ignores_layers = not has_frames or features.layers == 1 < deepest_features.layers
        layer_groups = parse_layer_groups(
            features, None if ignores_layers else options.layers, deepest_features
        )
        if not layer_groups:
            continue
        inputs = _list_inputs(dataset, features, layer_groups, poolings)
        all_layer_inputs = {}
        if options.layers is None and has_frames and features.layers > 2:
            row_count = len(dataset) * (1 + copy_counts[features.spec.id])
            all_layer_inputs = {
                head: _build_default_input(features, head, default_pooling, row_count)
                for head in (*HEAD_NAMES, *classical_heads)
                if head in heads and head not in _LAYER_AXIS_HEADS
            }
            default_candidates += [Candidate(x, head) for head, x in all_layer_inputs.items()][:1]
        # Frames of explicitly requested layers that are not stored raise an error when loaded.
        frame_inputs = inputs.frames
        if options.layers is None and inputs.stored_frames:
            frame_inputs = inputs.stored_frames
        inputs_by_head = {"weighted": inputs.stacked, "attention": frame_inputs}
        for head in heads:
            head_inputs = inputs_by_head.get(head, inputs.pooled)
            if head in all_layer_inputs:
                head_inputs = [all_layer_inputs[head], *head_inputs]
            candidates += [Candidate(head_input, head) for head_input in head_inputs]
        if not dataset.tasks:
            stored_frame_inputs += inputs.stored_frames

    if not candidates:
        raise UsageError(
            "The weighted head needs at least two layers, and the attention head needs frames."
        )
    attention_inputs: frozenset[HeadInput] = frozenset()
    if is_default_grid and stored_frame_inputs and len(dataset) <= _MAX_ROWS_FOR_DEFAULT_ATTENTION:
        attention_inputs = frozenset(stored_frame_inputs)
        best_layer_heads.append("attention")
    # Heads that the caller named are never eliminated.
    challengers = [
        c for c in candidates if not requested_heads and c.head not in _FIRST_STAGE_HEADS
    ]
    task_count = len(dataset.tasks.names) if dataset.tasks else 1
    sizes = {
        f.spec.id: FeatureSetSize(f.dim * task_count, copy_counts[f.spec.id]) for f in feature_sets
    }
    return CandidateGrid(
        [candidate for candidate in candidates if candidate not in challengers],
        classical_heads,
        FitCostModel(sizes),
        default_candidates,
        challengers,
        best_layer_heads,
        attention_inputs,
        frozenset(features.spec.id for features in feature_sets if features.spec.is_text),
    )


@dataclass(frozen=True)
class _FeatureSetInputs:
    """The inputs that the selected layers of one feature set offer, by form."""

    pooled: list[HeadInput]
    stacked: list[HeadInput]
    frames: list[HeadInput]
    stored_frames: list[HeadInput]  # those of `frames` that cover the dataset


def _list_inputs(
    dataset: LabeledDataset,
    features: Features,
    layer_groups: Sequence[tuple[int, ...]],
    poolings: Sequence[str],
) -> _FeatureSetInputs:
    feature_set_id = features.spec.id
    layers = merge_layer_groups(layer_groups)
    if not features.spec.has_frames:
        return _FeatureSetInputs([HeadInput(feature_set_id, g) for g in layer_groups], [], [], [])
    pooled = [
        HeadInput(feature_set_id, group, pooling) for group in layer_groups for pooling in poolings
    ]
    stacked = []
    if len(layers) > 1:
        stacked = [HeadInput(feature_set_id, layers, pooling, "stacked") for pooling in poolings]
    frames = [HeadInput(feature_set_id, (layer,), "mean", "frames") for layer in layers]
    stored_frames = [
        head_input
        for layer, head_input in zip(layers, frames, strict=True)
        if features.covered(format_frames_array_name(layer))[dataset.store_indices].all()
    ]
    return _FeatureSetInputs(pooled, stacked, frames, stored_frames)


def _build_default_input(features: Features, head: str, pooling: str, row_count: int) -> HeadInput:
    # The top layers specialize in the checkpoint's training task, and say least about the voice.
    is_truncated = features.spec.last_layer is not None
    excluded_count = 0 if is_truncated else max(1, features.layers // 6)
    layers = tuple(range(features.layers - excluded_count))
    # The time of a torch head, or of an unknown estimator, grows with the width of its input.
    is_joined = head in CLASSICAL_HEADS and row_count <= _MAX_ROWS_FOR_JOINED_LAYERS
    return HeadInput(features.spec.id, layers, pooling, "joined" if is_joined else "averaged")


def _list_default_heads(is_regression: bool) -> list[str]:
    classical_heads = [
        name
        for name, head in CLASSICAL_HEADS.items()
        if head.supports_regression or not is_regression
    ]
    return [*classical_heads, "linear", "mlp", "weighted"]


def resolve_heads(
    heads: HeadsArgument, is_regression: bool
) -> tuple[list[str], dict[str, ClassicalHead]]:
    """Return the names of `heads`, and the classical heads extended with its estimators."""
    names = []
    estimator_heads: dict[str, ClassicalHead] = {}
    for head in parse_list_option(heads):
        if isinstance(head, str):
            name = _validate_head_name(head, is_regression)
        else:
            name = f"{type(head).__name__} {len(estimator_heads) + 1}"
            estimator_heads[name] = wrap_estimator(head, is_regression)
        names.append(name)
    return list(dict.fromkeys(names)), CLASSICAL_HEADS | estimator_heads


def _validate_head_name(head: str, is_regression: bool) -> str:
    name = normalize_head_name(head)
    if name not in HEAD_NAMES:
        raise UsageError(f"Unknown head {head!r}. Use any of: {', '.join(HEAD_NAMES)}.")
    if is_regression and name in CLASSICAL_HEADS and not CLASSICAL_HEADS[name].supports_regression:
        raise UsageError(f"The head {name} needs classes, and the target is numeric.")
    return name


def list_feature_set_ids(candidates: Sequence[Candidate]) -> list[str]:
    """Return the distinct feature sets that `candidates` read, in order."""
    return list(dict.fromkeys(candidate.head_input.model for candidate in candidates))
