"""The heads by name. To add a classical head, define a `ClassicalHead` and list it here."""

from embedstore.heads.models import forest, knn, linear, svm
from embedstore.heads.models.inputs import InputForm

CLASSICAL_HEADS = {
    "ridge": linear.RIDGE,
    "lda": linear.LDA,
    "logistic": linear.LOGISTIC,
    "svm": svm.SVM,
    "knn": knn.KNN,
    "forest": forest.FOREST,
}
# The input form of each head that `networks` defines.
NEURAL_HEADS: dict[str, InputForm] = {
    "linear": "joined",
    "mlp": "joined",
    "weighted": "stacked",
    "attention": "frames",
}
HEAD_NAMES = (*CLASSICAL_HEADS, *NEURAL_HEADS)
# The epoch count is a neural head's hyperparameter, so the inner folds do the early stopping.
EPOCH_GRID = (1, 3, 10)

_ALIASES = {
    "rf": "forest",
    "random-forest": "forest",
    "k-nn": "knn",
    "logreg": "logistic",
    "huang": "linear",
    "zhou": "mlp",
}


def normalize_head_name(name: str) -> str:
    """Lowercase `name`, and resolve an alias such as `rf`."""
    return _ALIASES.get(name.lower(), name.lower())
