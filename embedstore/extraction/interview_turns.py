"""Find the turns of one new interview as `segment` does, and cut them as `extract` does."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from embedstore import defaults
from embedstore.audio import SAMPLE_RATE
from embedstore.audio.waveform import Waveform
from embedstore.corpora.listing import ListingRow, ReadOptions
from embedstore.corpora.turn_segments import TurnSegments, cut_turn_segments
from embedstore.corpora.turns import SpeakerTurn
from embedstore.diarization.roles import INTERVIEWER, PARTICIPANT
from embedstore.errors import ModelError
from embedstore.message_log import MessageLog, format_duration
from embedstore.option_names import format_option
from embedstore.paths import PathLike
from embedstore.segmentation.recipe import DiarizationSettings, SegmentationRecipe

if TYPE_CHECKING:  # these modules import torch
    from embedstore.diarization.speaker_embedding import Enrollment
    from embedstore.diarization.speaker_models import SpeakerModel

_RTTM_DECIMALS = 3


@dataclass(frozen=True)
class InterviewDiarizer:
    """Diarizes each recording on its own, so that its turns do not depend on other recordings."""

    model: "SpeakerModel"
    enrollments: Sequence["Enrollment"]  # of the interviewer; without any, one person must speak

    def find_turns(
        self, waveform: Waveform, audio_name: str, notes: MessageLog
    ) -> list[SpeakerTurn]:
        """Return the turns that `segment` would write, or raise AudioError if it would skip."""
        from embedstore.diarization.interviews import diarize_interview

        waveform.clamp_spans([(0, waveform.sample_count)])  # only to validate it
        speaker_count = 2 if self.enrollments else 1
        interview = diarize_interview(waveform, self.enrollments, self.model, speaker_count)
        turns = []
        durations = []
        for role, speaker in interview.speakers_by_role.items():
            durations.append(f"{format_duration(speaker.turn_seconds)} of the {role}")
            for start, end in speaker.cluster.turns:
                # Rounded as in an RTTM file, so that both ways give the same segments.
                start_seconds = round(start / SAMPLE_RATE, _RTTM_DECIMALS)
                duration = round((end - start) / SAMPLE_RATE, _RTTM_DECIMALS)
                turns.append(SpeakerTurn(role, start_seconds, start_seconds + duration))
        message = f"Found {' and '.join(durations)} in {audio_name}."
        if uncertain_percent := round(100 * max(1 - interview.confidence, 0)):
            message += f" Left out {uncertain_percent}% of the speech, whose speaker is uncertain."
        notes.info(message)
        return turns


def load_training_speaker_model(
    settings: DiarizationSettings | None, location: PathLike | None
) -> "SpeakerModel":
    """Load the speaker model of `settings`, from `location` if that is given. Raises ModelError.

    Without `settings`, training used other turns or an earlier release, and any model will do.
    """
    from embedstore.diarization.speaker_models import load_speaker_model

    if settings is None:
        return load_speaker_model(location or defaults.SPEAKER_MODEL)
    name = Path(settings["speaker_model"]).name
    hint = (
        f"The training interviews were diarized with {name}. Pass the path of that checkpoint as "
        f"{format_option('speaker_model')}."
    )
    try:
        model = load_speaker_model(location or settings["speaker_model"])
    except ModelError as error:
        raise ModelError(f"{error} {hint}") from error
    if model.weights_digest != settings["weights_digest"]:
        raise ModelError(f"{model.name} is not the speaker model that training used. {hint}")
    return model


def get_scored_role(recipe: SegmentationRecipe) -> str:
    """Return the name that `segment` gives to the speaker on whom the model was trained."""
    return INTERVIEWER if recipe.scores_interviewer else PARTICIPANT


def cut_recording_turns(
    recording_row: ListingRow,
    turns: list[SpeakerTurn],
    speaker: str | None,
    options: ReadOptions,
    notes: MessageLog,
) -> TurnSegments:
    """As `cut_turn_segments`, for one recording."""
    turns_by_path = {Path(recording_row["path"]): turns}
    return cut_turn_segments([recording_row], turns_by_path, speaker, options, notes)
