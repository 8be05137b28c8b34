"""`forget`, which combines deletion from the store with the redaction of its runs."""

from functools import partial
from pathlib import Path

import numpy as np

from embedstore.errors import EmbedstoreError
from embedstore.heads.report.rendering import render_report
from embedstore.heads.runs.redaction import RunRedactor
from embedstore.heads.runs.step_redaction import SpeakerStepRedactor
from embedstore.maintenance.forget import forget_speaker
from embedstore.maintenance.results import ForgetResult, ForgetUndoResult
from embedstore.message_log import logger
from embedstore.paths import PathLike
from embedstore.search.copies.shared_audio import find_shared_audio
from embedstore.store.reader import Store


def forget(
    store: PathLike, *, speaker: str, yes: bool = False, undo: bool = False
) -> ForgetResult | ForgetUndoResult:
    """Permanently delete a speaker's data from a store, and keep `extract` from adding it again.

    This deletes their segments, labels, vectors, frames and stored audio, their predictions in the
    store's runs, and the models that contain their vectors or labels. Source files, exports,
    backups and runs outside the store are not touched. To complete an interrupted call, repeat it.
    Other ids that have a transcoded or trimmed copy of their audio are listed, but not deleted.

    Parameters
    ----------
    store : str or path-like
        The store's directory.
    speaker : str
        The id of the speaker who has withdrawn consent.
    yes : bool
        Delete the data. Otherwise, only report what would be deleted.
    undo : bool
        Allow a later `extract` to add the speaker again. This restores no data.

    Returns
    -------
    ForgetResult or ForgetUndoResult
        What is deleted and what is kept or, with `undo`, a confirmation.

    Raises
    ------
    StoreError
        If the store does not exist or is corrupt, another command is writing it, its disk is full,
        or this user cannot delete all of its files.
    UsageError
        If the store has no such speaker or, with `undo`, has not forgotten them.
    """
    return forget_speaker(
        store,
        speaker,
        yes=yes,
        undo=undo,
        plan_redaction=partial(RunRedactor, render_report),
        build_step_redactor=lambda identifiers: SpeakerStepRedactor(identifiers).redact_step,
        find_shared_audio_ids=_find_shared_audio_ids,
    )


def _find_shared_audio_ids(store_path: Path, speaker: str) -> set[str]:
    try:
        store = Store(store_path)
        pairs = find_shared_audio(store, np.ones(len(store.segments), bool)).reasons
    except (EmbedstoreError, OSError) as error:  # a corrupt store must not block the deletion
        logger.warning(f"Copies of the speaker's audio under other ids were not searched: {error}")
        return set()
    return {other_id for pair in pairs if speaker in pair for other_id in pair} - {speaker}
