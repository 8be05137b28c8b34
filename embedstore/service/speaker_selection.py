"""Select one speaker's turns in an upload to score: from a turn file, or by diarization."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from tempfile import TemporaryDirectory
from typing import IO

from starlette.datastructures import UploadFile

from embedstore.audio import SAMPLE_RATE, decoding, spans
from embedstore.corpora.listing import ROLE_COLUMN, ListingRow, ReadOptions
from embedstore.corpora.turn_files import RecordingNameIndex
from embedstore.corpora.turns import TURN_SUFFIXES, SpeakerTurn, read_turns, units, words
from embedstore.diarization.roles import INTERVIEWER, PARTICIPANT
from embedstore.diarization.speaker_embedding import Enrollment, extract_enrollment_windows
from embedstore.diarization.speaker_models import SpeakerModel
from embedstore.errors import AudioError, SourceError, UsageError
from embedstore.extraction.interview_turns import (
    InterviewDiarizer,
    cut_recording_turns,
    get_scored_role,
)
from embedstore.message_log import MessageLog, format_count, format_values
from embedstore.option_names import format_option
from embedstore.segmentation.recipe import SegmentationRecipe
from embedstore.service.request_body import RequestBody

AUDIO_NAME = "the audio"
_MAX_TURN_FILE_BYTES = 8 << 20  # parsers read a whole file into memory


@dataclass(frozen=True)
class SpeakerSelector:
    """The parameters of a request that say whose speech to score."""

    recipe: SegmentationRecipe
    single_speaker: bool
    speaker: str | None
    read_options: ReadOptions
    load_speaker_model: Callable[[], SpeakerModel]

    def needs_diarization(self, body: RequestBody) -> bool:
        """Return whether `select_turns` diarizes. Raises UsageError for contradictory inputs."""
        has_turn_file = body.turn_file is not None
        return self.recipe.needs_diarization(
            bool(body.interviewer_files), has_turn_file, self.single_speaker
        )

    def select_turns(
        self, body: RequestBody, max_seconds: float, notes: MessageLog
    ) -> list[ListingRow] | None:
        """Return a listing row for each of the speaker's segments, or None without turns."""
        options = self.read_options
        if body.turn_file is None and not self.needs_diarization(body):
            self.recipe.validate_without_turns(AUDIO_NAME, self.single_speaker)
            if self.speaker is not None:
                raise UsageError("`speaker` selects turns, so it needs `turns` or `interviewer`.")
            return None
        audio_info = decoding.probe_audio(body.file, options.track, max_seconds)
        if body.turn_file is None:
            turns = self._diarize_upload(body, max_seconds, notes)
        else:
            turns = _read_turn_file(body.turn_file, body.filename, notes)
            turns, _ = units.convert_to_seconds(turns, "`turns`", options.times, lambda: audio_info)
            if words.is_word_level(turns):
                turns = words.join_words(turns)
        speaker = self.speaker
        if speaker is None and {turn.speaker for turn in turns} == {PARTICIPANT, INTERVIEWER}:
            speaker = get_scored_role(self.recipe)
        # The upload has no path at which its channels could be counted.
        has_separate_channel = (
            options.channel is not None
            and spans.parse_channel(options.channel) != spans.MIX_CHANNEL
            and audio_info.channel_count > 1
        )
        options = replace(
            options, channel=None, keep_overlap=options.keep_overlap or has_separate_channel
        )
        cells = {"name": AUDIO_NAME, "path": AUDIO_NAME}
        rows = cut_recording_turns(cells, turns, speaker, options, notes).rows
        _validate_one_speaker(rows)
        return rows

    def choose_channel(self, channel_count: int, turn_rows: Sequence[ListingRow] | None) -> int:
        """Return the channel that the request or the turns specify, or else that of training."""
        turn_channel = turn_rows[0].get("channel") if turn_rows else None
        if self.read_options.channel is not None:
            channel = spans.parse_channel(self.read_options.channel)
            if turn_channel not in (None, channel):
                raise UsageError("`turns` specifies another channel, so omit `channel`.")
            return channel
        if turn_channel is not None:
            return turn_channel
        is_one_speaker = turn_rows is not None or self.single_speaker
        return self.recipe.resolve_channel(AUDIO_NAME, channel_count, is_one_speaker)

    def _diarize_upload(
        self, body: RequestBody, max_seconds: float, notes: MessageLog
    ) -> list[SpeakerTurn]:
        enrollments = _extract_enrollments(body.interviewer_files, max_seconds)
        diarizer = InterviewDiarizer(self.load_speaker_model(), enrollments)
        track = self.read_options.track
        with decoding.open_channel(body.file, spans.MIX_CHANNEL, track, max_seconds) as waveform:
            return diarizer.find_turns(waveform, AUDIO_NAME, notes)


def _extract_enrollments(files: Sequence[IO[bytes]], max_seconds: float) -> list[Enrollment]:
    """Return an enrollment for each of `files`, which may last `max_seconds` together."""
    enrollments = []
    for file in files:
        try:
            with decoding.open_channel(file, spans.MIX_CHANNEL, None, max_seconds) as waveform:
                max_seconds -= waveform.sample_count / SAMPLE_RATE
                enrollments.append(extract_enrollment_windows(waveform))
        except AudioError as error:
            raise SourceError(f"Cannot use the sample in `interviewer`: {error}.") from error
    return enrollments


def _read_turn_file(
    turn_file: UploadFile, audio_filename: str, notes: MessageLog
) -> list[SpeakerTurn]:
    """Return the turns of the uploaded recording. The file's suffix determines its format."""
    suffix = PurePath(turn_file.filename or "").suffix.lower()
    if suffix not in TURN_SUFFIXES:
        raise UsageError(f"The file name of `turns` must end in one of {', '.join(TURN_SUFFIXES)}.")
    if (turn_file.size or 0) > _MAX_TURN_FILE_BYTES:
        raise UsageError(f"`turns` may be at most {_MAX_TURN_FILE_BYTES >> 20} MiB.")
    with TemporaryDirectory() as directory:  # only this user can read it
        path = Path(directory, f"turns{suffix}")
        with path.open("wb") as file:
            shutil.copyfileobj(turn_file.file, file)
        try:
            turns, untimed_count, _ = read_turns(path)
        except SourceError as error:  # a response contains no path on the server
            raise SourceError(str(error).replace(str(path), path.name)) from None
    if not turns:
        raise SourceError("`turns` contains no turn with a start and an end.")
    if untimed_count:
        notes.warn(f"Skipped {format_count(untimed_count, 'turn')} with no times or no length.")
    return _select_recording_turns(turns, audio_filename, notes)


def _select_recording_turns(
    turns: list[SpeakerTurn], audio_filename: str, notes: MessageLog
) -> list[SpeakerTurn]:
    """Return the `turns` that describe the upload, since a file can describe several recordings."""
    index = RecordingNameIndex([Path(audio_filename)])
    names = dict.fromkeys(turn.recording_name for turn in turns)
    matching_names = [name for name in names if index.find_by_turn_file_name(Path(name).name)]
    if len(names) == 1:
        if any(names) and not matching_names:
            notes.warn(f"The turns say that they describe {format_values(names)}.")
        return turns
    if len(matching_names) != 1:
        raise SourceError(
            f"`turns` describes several recordings: {format_values(names)}. Give the audio file "
            "the name of exactly one."
        )
    return [turn for turn in turns if turn.recording_name == matching_names[0]]


def _validate_one_speaker(rows: Sequence[ListingRow]) -> None:
    names = dict.fromkeys(row[ROLE_COLUMN] for row in rows)
    if not names:
        raise SourceError("The selected speaker has no turns.")
    if len(names) > 1:
        raise UsageError(
            f"A request scores one speaker, not {format_values(names)}. Choose with "
            f"{format_option('speaker', 'NAME')}."
        )
    if len({row.get("channel") for row in rows}) > 1:
        raise UsageError("A request scores one channel, but the speaker's turns are on several.")
