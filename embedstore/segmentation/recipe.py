"""How a model's training audio was segmented, so that new audio is segmented in the same way."""

from dataclasses import dataclass
from typing import NamedTuple, TypedDict

from embedstore.audio.spans import MIX_CHANNEL, infer_channel
from embedstore.errors import AudioError, SourceError, UsageError
from embedstore.option_names import format_command, format_option
from embedstore.segmentation.windows import DEFAULT_STREAM_WINDOW_SECONDS

MAX_PAUSE_IN_TURN_SECONDS = 1.0  # a longer pause ends a turn that `segment` finds
_DURATION_TOLERANCE_SECONDS = 1e-6
_MAX_STREAM_SEGMENT_SECONDS = 30.0  # voice activity detection repeats over a buffer of this length
_MAX_TRIMMED_SILENCE_SECONDS = 1.0  # audio with no more at either end counts as trimmed
_MIN_TRIMMED_SPEECH_FRACTION = 0.9
_TURN_SILENCE_SECONDS = (0.1, 0.5)  # at either end of a turn: typically, and at most


class DiarizationSettings(TypedDict):
    """What is needed, with the interviewer's sample, to diarize another recording the same way."""

    speaker_model: str  # an alias, or the absolute path of a checkpoint
    weights_digest: str
    speakers: int


@dataclass(frozen=True)
class SilenceProfile:
    """The seconds of silence in a model's training turns, or else in its training recordings."""

    leading: float  # the median before the speech
    trailing: float
    max_leading: float  # more than this is unusual in training
    max_trailing: float
    max_pause: float  # within the speech


class StreamSettings(NamedTuple):
    """How to segment a stream for a model. Times are in seconds."""

    window: float | None
    hop: float | None
    max_pause: float | None = None  # if set, a segment is the speech up to a longer pause


@dataclass(frozen=True)
class SegmentationRecipe:
    """The `recipe` object of model.json, whose keys are these fields. Times are in seconds."""

    corpus: str
    window: float | None
    hop: float | None
    join: int | None  # the number of turns in a segment
    needs_turns: bool  # the segments were one speaker's turns in longer recordings
    seconds: float  # the median segment duration
    tasks: dict[str, tuple[float, float] | None]  # (window, hop) by task, if they differ by task
    channels: list[int] | None  # None if unknown
    track: int | None
    is_whole: bool  # the source has windows, but training used only the unwindowed segments
    shortest: float | None  # the minimum duration, if training excluded shorter segments
    longest: float | None  # the maximum duration, if training excluded longer segments
    speech: bool = False  # the source was extracted with `speech=True`
    is_speech: bool = False  # the audio is known to be speech, so non-speech gets no prediction
    max_seconds: float | None = None  # the longest segment's duration, rounded up; None if unknown
    silence: SilenceProfile | None = None  # None if unknown, or if the audio is not speech
    diarization: DiarizationSettings | None = None  # if `segment` found the turns, and recorded how
    scores_interviewer: bool = False  # the turns were the interviewer's, not the participant's

    @property
    def uses_whole_recordings(self) -> bool:
        return not (self.window or self.speech or self.needs_turns or self.tasks)

    @property
    def is_channel_specific(self) -> bool:
        return bool(self.channels and MIX_CHANNEL not in self.channels)

    @property
    def joins_turns(self) -> bool:
        return (self.join or 1) > 1

    @property
    def cuts_turns(self) -> bool:
        """Whether one speaker's recording must be cut into turns. `speech` cuts at pauses too."""
        return self.needs_turns and (self.joins_turns or not self.speech or bool(self.window))

    @property
    def cuts_recordings(self) -> bool:
        """Whether `cut_recording` can return anything but the whole recording."""
        return self.cuts_turns or self.silence is not None

    @property
    def max_pause_in_turn(self) -> float:
        if self.diarization or self.silence is None:
            return MAX_PAUSE_IN_TURN_SECONDS
        return max(self.silence.max_pause, MAX_PAUSE_IN_TURN_SECONDS)

    @property
    def max_segment_seconds(self) -> float:
        """The duration up to which new audio resembles one training segment."""
        return min(self.max_seconds or 2 * self.seconds, self.longest or float("inf"))

    def estimate_silence(self, speech_fraction: float | None) -> SilenceProfile | None:
        """Estimate `silence` without the training audio, or return None if nothing bounds it."""
        if not self.is_speech or (self.speech and not self.cuts_turns):
            return None
        if self.needs_turns:
            typical, maximum = _TURN_SILENCE_SECONDS
        elif self.window or self.tasks:  # `seconds` says nothing about the recordings
            if (speech_fraction or 0) < _MIN_TRIMMED_SPEECH_FRACTION:
                return None
            typical, maximum = _TURN_SILENCE_SECONDS[0], _MAX_TRIMMED_SILENCE_SECONDS
        elif speech_fraction is None:
            typical, maximum = self.seconds / 20, self.seconds / 3
        else:  # the two ends and the pauses share a segment's silence
            typical = self.seconds * (1 - speech_fraction) / 3
            maximum = 3 * typical + _TURN_SILENCE_SECONDS[1]
        return SilenceProfile(typical, typical, maximum, maximum, MAX_PAUSE_IN_TURN_SECONDS)

    def needs_diarization(self, has_sample: bool, has_turns: bool, single_speaker: bool) -> bool:
        """Return whether to diarize, given which of `interviewer` and `turns` the user passed.

        Raises UsageError if the arguments contradict each other.
        """
        if has_sample and (has_turns or single_speaker):
            other = format_option("turns") if has_turns else format_option("single_speaker", True)
            raise UsageError(
                f"{format_option('interviewer')} is for finding the turns of two speakers. Pass "
                f"either that or {other}."
            )
        has_one_speaker = self.diarization is not None and self.diarization["speakers"] == 1
        return has_sample or (has_one_speaker and not (has_turns or single_speaker))

    def validate_without_turns(self, audio_name: str, single_speaker: bool) -> None:
        """Raise SourceError if audio that is scored without turns could contain an interviewer."""
        if self.needs_turns and not single_speaker:
            raise SourceError(
                f"This model was trained on one person's turns, and {audio_name} has none, so an "
                "interviewer's voice could be scored. Provide a sample of that voice as "
                f"{format_option('interviewer')}, or {format_option('turns')} from "
                f"{format_command('segment')} or a transcript. If only one person speaks, pass "
                f"{format_option('single_speaker', True)}."
            )

    def resolve_window(
        self, audio_name: str, has_tasks: bool, task: str | None
    ) -> tuple[float | None, float | None]:
        """Return the (window, hop) in seconds for new audio, which errors call `audio_name`.

        Raises UsageError if it needs a valid `task`.
        """
        window, hop = self.window, self.hop
        if self.tasks and not has_tasks:
            if task not in self.tasks:
                raise UsageError(
                    f"This model was trained on the tasks of {self.corpus}, each with its own "
                    f"segmentation. Select the task that {audio_name} resembles with "
                    f"{format_option('task')}: {', '.join(self.tasks)}."
                )
            if window is None and not self.is_whole:
                window, hop = self.tasks[task] or (None, None)
        return window, hop

    def resolve_stream_settings(
        self, window: float | None, hop: float | None, task: str | None, single_speaker: bool
    ) -> StreamSettings:
        """Return how to segment a stream that requested `window` and `hop`."""
        if self.needs_turns and not single_speaker:
            raise SourceError(
                "This model was trained on one person's turns, and a stream is not diarized, so an "
                "interviewer's voice could be scored. If only one person speaks, pass "
                f"{format_option('single_speaker', True)}."
            )
        training_window, training_hop = self.resolve_window("the audio", has_tasks=False, task=task)
        if training_window:
            if window not in (None, training_window):
                raise UsageError(
                    f"This run was trained on windows of {training_window:g} s, so it cannot use "
                    f"{format_option('window', window)}."
                )
            return StreamSettings(training_window, hop or training_hop)
        max_seconds = min(self.max_segment_seconds, _MAX_STREAM_SEGMENT_SECONDS)
        if self.needs_turns and not window:
            if self.silence:
                return StreamSettings(max_seconds, hop, self.max_pause_in_turn)
            return StreamSettings(max_seconds if self.speech else self.seconds, hop)
        if not window and self.seconds > 2 * DEFAULT_STREAM_WINDOW_SECONDS:
            raise UsageError(
                f"This run was trained on whole segments of about {self.seconds:.0f} s, and a "
                f"stream is split into windows. Set their length with {format_option('window')}."
            )
        is_trimmed = self.silence is not None and (
            max(self.silence.max_leading, self.silence.max_trailing) <= _MAX_TRIMMED_SILENCE_SECONDS
        )
        if is_trimmed and not (window or hop):
            window = max(max_seconds, DEFAULT_STREAM_WINDOW_SECONDS)
            return StreamSettings(window, None, self.max_pause_in_turn)
        return StreamSettings(window, hop)

    def resolve_channel(self, audio_name: str, channel_count: int, single_speaker: bool) -> int:
        """Return the channel to score in audio with `channel_count`, if the user selected none."""
        if channel_count == 1 and self.is_channel_specific and not single_speaker:
            raise SourceError(
                "This model was trained on one channel of multichannel recordings, and "
                f"{audio_name} is mono, so it could contain an interviewer too. Provide "
                f"{format_option('interviewer')} or {format_option('turns')}. If only one person "
                f"speaks, pass {format_option('single_speaker', True)}."
            )
        return infer_channel(self.channels, channel_count, audio_name, "this model")

    def validate_duration(self, seconds: float) -> None:
        """Raise AudioError if training excluded segments that last `seconds`."""
        if self.shortest is not None and seconds < self.shortest - _DURATION_TOLERANCE_SECONDS:
            raise AudioError(f"training excluded segments shorter than {self.shortest:.4g} s")
        if self.longest is not None and seconds > self.longest + _DURATION_TOLERANCE_SECONDS:
            raise AudioError(f"training excluded segments longer than {self.longest:.4g} s")
