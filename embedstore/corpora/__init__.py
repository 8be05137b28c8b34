"""List the segments of a source: a manifest, a directory or a published corpus."""

from embedstore.corpora.listing import ReadOptions, SourceListing, has_turns
from embedstore.corpora.registry import (
    ListedSource,
    detect_corpus,
    get_default_join_count,
    get_task_windows,
    is_published_corpus,
    list_source,
    serialize_read_options,
    supports_option,
    validate_read_options,
)
from embedstore.tables import resolve_source_path

__all__ = [
    "ListedSource",
    "ReadOptions",
    "SourceListing",
    "detect_corpus",
    "get_default_join_count",
    "get_task_windows",
    "has_turns",
    "is_published_corpus",
    "list_source",
    "resolve_source_path",
    "serialize_read_options",
    "supports_option",
    "validate_read_options",
]
