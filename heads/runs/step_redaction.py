"""Remove what identifies a forgotten speaker from recorded steps and from study files."""

import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from embedstore.heads.runs.result_redaction import PLACEHOLDER, redact_options
from embedstore.heads.runs.study_export import FORGOTTEN_NOTE, StudyDocument
from embedstore.maintenance.forget import SpeakerIdentifiers
from embedstore.store.steps import Step
from embedstore.text import normalize_text

_NAME_OPTIONS = ("speaker", "name", "pattern")  # besides paths and filters, these can name a person
_MAX_AMBIGUOUS_ID_LENGTH = 2  # such an id also occurs in names like `wave-1`


class SpeakerStepRedactor:
    """Redacts steps for the speaker whom `identifiers` describe."""

    def __init__(self, identifiers: SpeakerIdentifiers) -> None:
        self._identifiers = identifiers

    def redact_step(self, step: Step) -> Step | None:
        """Return `step` without the speaker, or None if its source or table is only theirs."""
        options = redact_options(
            step["options"], step["options"].get("target", ""), self._identifiers
        )
        options = {name: self._redact_value(name, value) for name, value in options.items()}
        if PLACEHOLDER in (options.get("source"), options.get("table")):
            return None
        return {"command": step["command"], "options": options}

    def redact_study(self, document: StudyDocument, uses_speaker: bool) -> StudyDocument:
        steps = list(filter(None, map(self.redact_step, document.steps)))
        if steps == document.steps and not uses_speaker:
            return document
        return StudyDocument(list(dict.fromkeys([*document.comments, FORGOTTEN_NOTE])), steps)

    def _redact_value(self, name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [self._redact_value(name, item) for item in value]
        if isinstance(value, str) and value.startswith("/"):
            return PLACEHOLDER if self._is_identifying_path(Path(value)) else value
        if name in _NAME_OPTIONS and self._id_pattern.search(normalize_text(str(value))):
            return self._id_pattern.sub(PLACEHOLDER, normalize_text(str(value)))
        return value

    def _is_identifying_path(self, path: Path) -> bool:
        """Return whether `path` has only the speaker's audio, or has their id in a name."""
        if path in self._shared_paths:
            return False
        if path in self._speaker_paths:
            return True
        return any(
            self._id_pattern.search(normalize_text(component.name))
            for component in (path, *path.parents)
            if component not in self._shared_paths
        )

    @cached_property
    def _id_pattern(self) -> re.Pattern[str]:
        """Matches one of the speaker's ids as a word, or a short one as a whole name."""
        segments = self._identifiers.segments
        speaker_ids = self._identifiers.aliases_and_keys - {"", *segments["key"]}
        patterns = []
        for speaker_id in sorted(speaker_ids, key=len, reverse=True):
            if len(speaker_id) > _MAX_AMBIGUOUS_ID_LENGTH:
                patterns.append(rf"(?<![^\W_]){re.escape(speaker_id)}(?![^\W_])")
            else:
                patterns.append(rf"(?<![^/,:]){re.escape(speaker_id)}(?![^/,:.])")
        return re.compile("|".join(patterns) or "(?!)", re.IGNORECASE)

    @cached_property
    def _speaker_paths(self) -> set[Path]:
        """The speaker's recordings, and the directories that contain them."""
        return _collect_with_parents(self._identifiers.identifying_values.get("path", ()))

    @cached_property
    def _shared_paths(self) -> set[Path]:
        """The other speakers' recordings, and the directories that contain them."""
        segments = self._identifiers.segments
        is_other = ~segments["id"].isin(self._identifiers.segment_ids)
        return _collect_with_parents(segments["path"][is_other].unique())


def _collect_with_parents(paths: Iterable[str]) -> set[Path]:
    files = set(map(Path, paths))
    directories = {path.parent for path in files}
    return files.union(directories, *(directory.parents for directory in directories))
