"""The user's decisions about the RTTM files of `segment`, and how a new result respects them.

The files are the only record of a decision, so a click and an edit by hand cannot disagree. A file
is swapped or edited if it differs from the baseline in its sidecar. An excluded file has a hidden
name, which `extract` does not read, and a deleted one has left only its sidecar.
"""

import fcntl
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

import xxhash

from embedstore.audio import SAMPLE_RATE
from embedstore.audio.intervals import Interval
from embedstore.corpora import turn_provenance
from embedstore.corpora.turn_provenance import DiarizationBaseline
from embedstore.diarization.interviews import DiarizedInterview
from embedstore.diarization.review_page import EditStatus
from embedstore.diarization.roles import INTERVIEWER, PARTICIPANT
from embedstore.errors import AudioError, UsageError
from embedstore.option_names import format_option
from embedstore.segmentation.recipe import DiarizationSettings
from embedstore.store import storage
from embedstore.store.output_files import write_output_file

ReviewAction = Literal["swap", "exclude", "include", "reset"]
# "roles_changed" is "written", where the file that was replaced gave the roles to other voices.
UpdateOutcome = Literal["written", "roles_changed", "kept", "excluded"]

ROLES = (PARTICIPANT, INTERVIEWER)  # in the order of a baseline's turns
# The speaker's field is followed by at most two others. The recording's name can be a role too.
_ROLE_FIELD_PATTERN = re.compile(
    rf"(?im)(?<=[ \t])({'|'.join(ROLES)})(?=(?:[ \t]+(?:<?NA>?|[\d.]+)){{0,2}}[ \t\r]*$)".encode()
)
# Of the speech in two results, the fraction that must agree for their speakers to be the same.
_MIN_ROLE_AGREEMENT = 0.8


@dataclass(frozen=True)
class TurnFileState:
    """A turn file as it is on disk."""

    path: Path
    baseline: DiarizationBaseline | None
    content_path: Path | None  # `path`, its hidden name if it is excluded, or None if deleted
    content: bytes

    @classmethod
    def from_path(cls, path: Path) -> Self:
        baseline = turn_provenance.read_diarization_baseline(path)
        for content_path in (path, _get_excluded_path(path)):
            with suppress(FileNotFoundError):
                return cls(path, baseline, content_path, content_path.read_bytes())
        return cls(path, baseline, None, _format_rttm(path, baseline["turns"] if baseline else []))

    @property
    def is_excluded(self) -> bool:
        return self.content_path != self.path

    @property
    def version(self) -> str:
        """A digest that changes with the content, and with its exclusion."""
        return xxhash.xxh3_64_hexdigest(self.content, seed=int(self.is_excluded))

    @cached_property
    def edit_status(self) -> EditStatus:
        if self.baseline is None:
            return "edited"
        turns = self.baseline["turns"]
        if self.content == _format_rttm(self.path, turns):
            return "unchanged"
        return "swapped" if self.content == _format_rttm(self.path, turns[::-1]) else "edited"


def get_rttm_id(path: Path) -> str:
    """Return the stem of `path` without whitespace, which separates RTTM's fields."""
    return "_".join(path.stem.split())


def apply_review_action(path: Path, action: ReviewAction, version: str) -> None:
    """Change the turn file `path` on disk. Raises UsageError unless it still has `version`."""
    with _lock_directory(path.parent):
        state = TurnFileState.from_path(path)
        if state.version != version or state.baseline is None:
            raise UsageError("The turn file has changed since it was shown. Check it again.")
        if action in ("exclude", "include"):
            target_path = path if action == "include" else _get_excluded_path(path)
            if state.content_path is None:
                write_output_file(target_path, state.content)
            else:
                state.content_path.replace(target_path)
                storage.sync_path(path.parent)
        elif state.is_excluded:
            raise UsageError("The recording is excluded. Include it first.")
        elif action == "reset":
            _rewrite_file(path, _format_rttm(path, state.baseline["turns"]))
        else:
            _rewrite_file(path, _swap_roles(state.content))


def update_turn_file(
    path: Path,
    recording_path: Path,
    track: int | None,
    interview: DiarizedInterview,
    settings: DiarizationSettings,
    *,
    was_written: bool,
    force: bool,
) -> UpdateOutcome:
    """Write the turns of `interview` to `path`, as far as the user's decisions allow.

    `was_written` says that `segment` wrote `path` before, even if its sidecar is gone too.
    Raises AudioError if `path` has the turns of another recording, unless `force` is set.
    """
    speakers = interview.speakers_by_role
    baseline = DiarizationBaseline(
        recording_path=str(recording_path),
        track=track,
        sample_count=interview.sample_count,
        confidence=interview.confidence,
        turns=[speakers[role].cluster.turns for role in ROLES if role in speakers],
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    with _lock_directory(path.parent):
        state = TurnFileState.from_path(path)
        if turn_provenance.is_from_other_recording(path, recording_path):
            if state.content_path and not force:
                raise AudioError(
                    f"{path} contains the turns of another recording; use another directory, or "
                    f"{format_option('force', True)}"
                )
            _get_excluded_path(path).unlink(missing_ok=True)
        elif state.content_path:
            return _update_existing_file(state, baseline, settings, force)
        elif not force and (was_written or turn_provenance.get_provenance_path(path).exists()):
            _write_sidecar(path, baseline, settings)  # "include" then writes the new turns
            return "excluded"
        # The sidecar is last, since without its turn file it would mark a deletion.
        _rewrite_file(path, _format_rttm(path, baseline["turns"]))
        _write_sidecar(path, baseline, settings)
        return "written"


def _update_existing_file(
    state: TurnFileState, baseline: DiarizationBaseline, settings: DiarizationSettings, force: bool
) -> UpdateOutcome:
    path = state.path
    turns = baseline["turns"]
    outcome: UpdateOutcome = "written"
    order = _match_speakers(state.baseline["turns"], turns) if state.baseline else None
    if state.edit_status == "swapped":
        # The user chose a voice, so the new speakers take the roles of those that they overlap.
        if order is None:
            outcome = "roles_changed" if force else "kept"
        else:
            baseline = baseline.copy()
            baseline["turns"] = turns[::order]
            turns = turns[::-order]
    elif state.edit_status == "unchanged":
        outcome = "written" if order == 1 else "roles_changed"
    elif not force and state.content != _format_rttm(path, turns):
        outcome = "kept"

    if outcome != "kept":
        _rewrite_file(state.content_path or path, _format_rttm(path, turns))
        _write_sidecar(path, baseline, settings)
    elif turn_provenance.get_provenance_path(path).exists():  # otherwise another tool's file
        kept_baseline = (state.baseline or baseline).copy()
        kept_baseline["recording_path"] = baseline["recording_path"]  # it may have moved
        _write_sidecar(path, kept_baseline, turn_provenance.read_diarization_settings(path))
    return "excluded" if state.is_excluded else outcome


def _match_speakers(
    old_turns: Sequence[Sequence[Interval]], new_turns: Sequence[Sequence[Interval]]
) -> int | None:
    """Return 1 if two results have the same speakers in order, -1 if in reverse, or else None."""
    if len(old_turns) != 2 or len(new_turns) != 2:
        return 1 if len(old_turns) == len(new_turns) else None
    for order in (1, -1):
        if all(
            _is_same_speaker(turns, old_turns[::order][index], old_turns[::-order][index])
            for index, turns in enumerate(new_turns)
        ):
            return order
    return None


def _is_same_speaker(
    turns: Sequence[Interval], candidate_turns: Sequence[Interval], other_turns: Sequence[Interval]
) -> bool:
    overlap = turn_provenance.measure_overlap(turns, candidate_turns)
    other_overlap = turn_provenance.measure_overlap(turns, other_turns)
    return overlap > _MIN_ROLE_AGREEMENT * (overlap + other_overlap)


def _swap_roles(content: bytes) -> bytes:
    """Exchange the roles in the RTTM `content`, and keep every other byte of an edited file."""
    participant, interviewer = (role.encode() for role in ROLES)
    swapped_content = _ROLE_FIELD_PATTERN.sub(
        lambda match: interviewer if match[0].lower() == participant else participant, content
    )
    if participant not in _ROLE_FIELD_PATTERN.findall(swapped_content):
        raise UsageError(f"The turn file has no {INTERVIEWER} to swap with.")
    return swapped_content


def _format_rttm(path: Path, turns_by_speaker: Sequence[Sequence[Interval]]) -> bytes:
    rttm_id = get_rttm_id(path)
    turns = sorted(
        (start, end, role)
        for role, speaker_turns in zip(ROLES, turns_by_speaker, strict=False)
        for start, end in speaker_turns
    )
    return "".join(
        f"SPEAKER {rttm_id} 1 {start / SAMPLE_RATE:.3f} {(end - start) / SAMPLE_RATE:.3f} "
        f"<NA> <NA> {role} <NA> <NA>\n"
        for start, end, role in turns
    ).encode(errors="replace")


def _get_excluded_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.excluded")


def _rewrite_file(path: Path, content: bytes) -> None:
    """Write `path` with no wider permissions than it has."""
    if path.exists():
        write_output_file(path, content, mode=path.stat().st_mode & 0o777)
    else:
        write_output_file(path, content)


def _write_sidecar(
    path: Path, baseline: DiarizationBaseline, settings: DiarizationSettings | None
) -> None:
    content = turn_provenance.serialize_provenance(
        Path(baseline["recording_path"]), baseline["sample_count"], settings, baseline
    )
    _rewrite_file(turn_provenance.get_provenance_path(path), content)


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Keep a running `segment` from overwriting a decision that is made at the same moment."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems do not support flock
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
