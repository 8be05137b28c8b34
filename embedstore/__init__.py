"""A feature store for speech: encode once, keep every layer."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from embedstore import errors
from embedstore.errors import (
    AudioError,
    CoverageError,
    EmbedstoreError,
    ModelError,
    SourceError,
    StoreError,
    UsageError,
)

if TYPE_CHECKING:
    from embedstore.embedding.doctor import doctor
    from embedstore.embedding.embed import embed
    from embedstore.embedding.estimator import Embedder
    from embedstore.encoders.loading import unload
    from embedstore.extraction.extract import extract
    from embedstore.extraction.interview_diarization import segment
    from embedstore.heads.finetune import finetune
    from embedstore.heads.forget import forget
    from embedstore.heads.reproduce import reproduce
    from embedstore.heads.runs.comparison import runs
    from embedstore.heads.runs.model_export import export_model
    from embedstore.heads.runs.out_of_fold import predictions
    from embedstore.heads.runs.predict import predict
    from embedstore.heads.serve import serve
    from embedstore.heads.study import run
    from embedstore.heads.sweep import sweep, train
    from embedstore.maintenance.compact import compact
    from embedstore.maintenance.feature_import import import_features
    from embedstore.maintenance.label import label
    from embedstore.maintenance.remove import remove
    from embedstore.maintenance.verify import verify
    from embedstore.search.similarity import similar
    from embedstore.service.review import review
    from embedstore.store.export import export
    from embedstore.store.features import Features
    from embedstore.store.reader import Store, open
    from embedstore.store.summary import info

# Each public name is imported on first use, so that `--help` imports no heavy library.
_MODULES_BY_NAME = {
    "Embedder": "embedding.estimator",
    "doctor": "embedding.doctor",
    "embed": "embedding.embed",
    "predictions": "heads.runs.out_of_fold",
    "Features": "store.features",
    "Store": "store.reader",
    "compact": "maintenance.compact",
    "export": "store.export",
    "export_model": "heads.runs.model_export",
    "extract": "extraction.extract",
    "finetune": "heads.finetune",
    "forget": "heads.forget",
    "import_features": "maintenance.feature_import",
    "segment": "extraction.interview_diarization",
    "info": "store.summary",
    "label": "maintenance.label",
    "open": "store.reader",
    "predict": "heads.runs.predict",
    "remove": "maintenance.remove",
    "reproduce": "heads.reproduce",
    "review": "service.review",
    "run": "heads.study",
    "runs": "heads.runs.comparison",
    "serve": "heads.serve",
    "similar": "search.similarity",
    "sweep": "heads.sweep",
    "train": "heads.sweep",
    "unload": "encoders.loading",
    "verify": "maintenance.verify",
}
__all__ = [*_MODULES_BY_NAME, *(name for name in globals() if name.endswith("Error"))]


def __getattr__(name: str) -> Any:
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module 'embedstore' has no attribute {name!r}")
    member = getattr(import_module(f"embedstore.{_MODULES_BY_NAME[name]}"), name)
    if not isinstance(member, type):
        member = errors.translate_os_errors(
            import_module("embedstore.arguments").with_argument_validation(member)
        )
        member.__module__ = __name__  # pickle looks the wrapper up by module and name
    return globals().setdefault(name, member)


def __dir__() -> list[str]:
    return __all__
