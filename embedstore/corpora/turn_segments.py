"""Cut the selected speakers' turns into segments, without the speech that overlaps them."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from embedstore.audio.intervals import Interval, merge_intervals, subtract_intervals, sum_lengths
from embedstore.audio.recordings import Recording, probe_rate_and_channels
from embedstore.audio.spans import MIX_CHANNEL, parse_channel, to_samples
from embedstore.corpora import tiers
from embedstore.corpora.listing import ROLE_COLUMN, ListingRow, OtherSpeakerTurns, ReadOptions
from embedstore.corpora.speaker_selection import (
    ALL_SPEAKERS,
    UNNAMED_SPEAKER,
    is_selector_match,
    parse_speaker_selectors,
)
from embedstore.corpora.transcripts import Utterance, join_utterances
from embedstore.corpora.turns import SpeakerTurn
from embedstore.errors import SourceError
from embedstore.message_log import MessageLog, format_count, format_values
from embedstore.option_names import format_option

# Tools that process audio in blocks let the last turn end after the recording does.
_END_TOLERANCE_SAMPLES = to_samples(0.5)
_MAX_LISTED_NAMES = 12


@dataclass(frozen=True)
class TurnSegments:
    rows: list[ListingRow]
    other_speaker_turns: OtherSpeakerTurns
    recording_count_by_name: Counter[str]  # For every speaker's name, selected or not.


@dataclass(frozen=True)
class _TurnRecording:
    cells: ListingRow  # Shared by all of its segments.
    turns: list[SpeakerTurn]
    role: str | None  # The participant's lower-case name in the turns, if a table gives it.

    @property
    def path(self) -> Path:
        return Path(self.cells["path"])


@dataclass(frozen=True)
class _CutRecording:
    recording: _TurnRecording
    matched_selectors: set[str]
    # For each selected speaker. None if other speakers overlap most of their speech.
    rows_by_speaker: dict[str, list[ListingRow] | None]


def cut_turn_segments(
    recording_rows: list[ListingRow],
    turns_by_path: Mapping[Path, list[SpeakerTurn]],
    speaker: str | None,
    options: ReadOptions,
    notes: MessageLog,
) -> TurnSegments:
    """Cut each recording into the turns of the speakers that `speaker` selects.

    If `speaker` is None, a recording's ROLE_COLUMN selects them. Raises SourceError.
    """
    recordings = [
        _resolve_speakers(row, turns_by_path[Path(row["path"])], speaker) for row in recording_rows
    ]
    recording_count_by_name = Counter[str]()
    for recording in recordings:
        recording_count_by_name.update({turn.speaker for turn in recording.turns})
    names = list(recording_count_by_name)
    if speaker is None and len(names) > 1 and any(item.role is None for item in recordings):
        raise SourceError(
            f"The turns name several speakers or tiers: {_format_names(names)}. Choose with "
            f"{format_option('speaker', 'NAME')}, or pass "
            f"{format_option('speaker', ALL_SPEAKERS)}. If the participant's name differs between "
            f"recordings, pass {format_option('speaker', 'TABLE')}, with the columns path and role."
        )
    selectors = _resolve_selectors(speaker, names)
    cuts = [_cut_recording(recording, selectors, options) for recording in recordings]
    _reject_unmatched_selectors(selectors, cuts, names)

    rows: list[ListingRow] = []
    other_speaker_turns = {}
    for cut in cuts:
        cells = cut.recording.cells
        for name, speaker_rows in cut.rows_by_speaker.items():
            rows += [cells | row for row in speaker_rows or ()]
            other_turns = [turn for turn in cut.recording.turns if turn.speaker != name]
            other_speaker_turns[cells["name"], name] = _to_intervals(other_turns)
    _report_excluded_speech(cuts, bool(rows), notes)
    if unnamed_recordings := dict.fromkeys(row["name"] for row in rows if not row[ROLE_COLUMN]):
        notes.warn(
            f"Turns in {format_count(len(unnamed_recordings), 'recording')} name no speaker, so an "
            f"interviewer may be among them: {format_values(unnamed_recordings)}."
        )
    return TurnSegments(rows, other_speaker_turns, recording_count_by_name)


def _resolve_speakers(
    cells: ListingRow, turns: list[SpeakerTurn], speaker: str | None
) -> _TurnRecording:
    role = cells[ROLE_COLUMN].lower() if speaker is None and ROLE_COLUMN in cells else None
    selectors = parse_speaker_selectors(speaker) if role is None else [role]
    recording_stem = Path(cells["path"]).stem

    def is_selected(name: str) -> bool:
        return any(is_selector_match(selector, recording_stem, name) for selector in selectors)

    has_selection = speaker is not None or role is not None
    turns = tiers.resolve_tier_speakers(turns, is_selected, has_selection=has_selection)
    return _TurnRecording(cells, turns, role)


def _resolve_selectors(speaker: str | None, names: list[str]) -> list[str]:
    """Split `speaker` at its commas, unless the whole text is one of `names`."""
    whole_text, *parts = parse_speaker_selectors(speaker)
    return [whole_text] if whole_text in map(str.lower, names) or not parts else parts


def _reject_unmatched_selectors(
    selectors: list[str], cuts: list[_CutRecording], names: list[str]
) -> None:
    matched_selectors = {ALL_SPEAKERS}.union(*(cut.matched_selectors for cut in cuts))
    unmatched_selectors = [selector for selector in selectors if selector not in matched_selectors]
    if unmatched_selectors and names:
        raise SourceError(
            f"No speaker or tier is {format_values(unmatched_selectors)}. They are: "
            f"{_format_names(names)}."
        )


def _cut_recording(
    recording: _TurnRecording, selectors: list[str], options: ReadOptions
) -> _CutRecording:
    selectors_by_speaker = _select_speakers(
        recording, selectors if recording.role is None else [recording.role]
    )
    if recording.cells.get("speaker") and len(selectors_by_speaker) > 1:
        raise SourceError(
            f"The pattern or table gives one id to {format_values(selectors_by_speaker)} in "
            f"{recording.path.name}. Choose one with {format_option('speaker')}."
        )
    remove_overlap = not (options.keep_overlap or _has_separate_channel(recording, options))
    rows_by_speaker = {
        name: _cut_speaker_turns(name, recording.turns, options.join or 1, remove_overlap)
        for name in selectors_by_speaker
    }
    return _CutRecording(recording, set().union(*selectors_by_speaker.values()), rows_by_speaker)


def _select_speakers(recording: _TurnRecording, selectors: list[str]) -> dict[str, set[str]]:
    """Return the selected speakers' names, each with the selectors that match it."""
    stem = recording.path.stem
    selectors_by_speaker: dict[str, set[str]] = {}
    for name, alias in dict.fromkeys((turn.speaker, turn.alias) for turn in recording.turns):
        for selector in selectors:
            if (
                selector == ALL_SPEAKERS
                or is_selector_match(selector, stem, name or UNNAMED_SPEAKER)
                or is_selector_match(selector, stem, alias)
            ):
                selectors_by_speaker.setdefault(name, set()).add(selector)
    return selectors_by_speaker


def _has_separate_channel(recording: _TurnRecording, options: ReadOptions) -> bool:
    """Return whether `options` selects one of several channels, which excludes other speakers."""
    if options.channel is None or parse_channel(options.channel) == MIX_CHANNEL:
        return False
    _, channel_count = probe_rate_and_channels(Recording(str(recording.path)), options.track)
    return channel_count != 1


def _cut_speaker_turns(
    name: str, turns: list[SpeakerTurn], join_count: int, remove_overlap: bool
) -> list[ListingRow] | None:
    """Return the segments of the speaker `name`, or None if overlap removes most of the speech."""
    channel_names = {turn.channel for turn in turns}
    rows = []
    kept_samples = 0
    total_samples = 0
    for channel_name in sorted({turn.channel for turn in turns if turn.speaker == name}):
        channel_turns = [turn for turn in turns if turn.channel == channel_name]
        speaker_turns = [turn for turn in channel_turns if turn.speaker == name]
        intervals = _to_intervals(speaker_turns)
        other_intervals = _to_intervals(turn for turn in channel_turns if turn.speaker != name)
        excluded_intervals = merge_intervals(other_intervals) if remove_overlap else []
        total_samples += sum_lengths(intervals)
        for interval in intervals:
            kept_samples += sum_lengths(subtract_intervals(interval, excluded_intervals))

        cells = {ROLE_COLUMN: name, "end_tolerance": _END_TOLERANCE_SAMPLES}
        channel = _parse_rttm_channel(channel_name, channel_names)
        if channel != MIX_CHANNEL:  # Otherwise the recording's channel, from a manifest, stays.
            cells["channel"] = channel
        utterances = _list_utterances(speaker_turns)
        rows += [cells | row for row in join_utterances(utterances, join_count, excluded_intervals)]
    return rows if 2 * kept_samples >= total_samples else None


def _list_utterances(turns: list[SpeakerTurn]) -> list[Utterance]:
    """Return one speaker's distinct intervals in order, each with its words."""
    texts = {turn.text for turn in turns}
    # A tier in which every interval has the same mark, such as `x` or `speech`, has no transcript.
    is_marked = len(turns) > 1 and len(texts) == 1 and len(turns[0].annotation.split()) == 1
    texts_by_interval: dict[Interval, dict[str, None]] = {}
    for interval, turn in zip(_to_intervals(turns), turns, strict=True):
        texts_by_interval.setdefault(interval, {})["" if is_marked else turn.text] = None
    return [
        Utterance(interval, " ".join(texts_by_interval[interval]))
        for interval in sorted(texts_by_interval)
    ]


def _parse_rttm_channel(name: str, all_names: set[str]) -> int:
    """Return the channel index. NIST counts from 1 or A; diarizers write 0 or 1 for any file."""
    if all_names in ({"A"}, {"0"}, {"1"}):
        return MIX_CHANNEL
    if all_names <= {"A", "B"}:
        return "AB".index(name)
    if not all(other.isdecimal() and len(other) < 4 for other in all_names):
        return MIX_CHANNEL
    return int(name) if "0" in all_names else int(name) - 1


def _report_excluded_speech(cuts: list[_CutRecording], has_rows: bool, notes: MessageLog) -> None:
    """Warn about what gave no segment. Raises SourceError if overlap removed everything."""
    unnamed_turn_counts = Counter[str]()
    overlapped_speakers = []
    unselected_file_names = []
    for cut in cuts:
        file_name = cut.recording.path.name
        if "" not in cut.rows_by_speaker:
            unnamed_turn_counts.update(
                file_name for turn in cut.recording.turns if not turn.speaker
            )
        overlapped_speakers += [
            f"{name} in {file_name}" for name, rows in cut.rows_by_speaker.items() if rows is None
        ]
        if not cut.rows_by_speaker:
            unselected_file_names.append(file_name)

    if unnamed_turn_counts:
        notes.warn(
            f"Skipped {format_count(unnamed_turn_counts.total(), 'turn')} with no speaker's name, "
            f"in {format_values(unnamed_turn_counts)}."
        )
    if overlapped_speakers:
        message = (
            f"Other speakers or tiers overlap most of {format_values(overlapped_speakers)}. If "
            "they are words or notes rather than people, pass "
            f"{format_option('keep_overlap', True)}."
        )
        if not has_rows:
            raise SourceError(message)
        notes.warn(f"Skipped {format_count(len(overlapped_speakers), 'speaker')}. {message}")
    if unselected_file_names:
        notes.warn(
            f"No selected speaker speaks in {format_count(len(unselected_file_names), 'recording')}"
            f": {format_values(unselected_file_names)}."
        )


def _to_intervals(turns: Iterable[SpeakerTurn]) -> list[Interval]:
    return [(to_samples(turn.start), to_samples(turn.end)) for turn in turns]


def _format_names(names: list[str]) -> str:
    return format_values(sorted(name or UNNAMED_SPEAKER for name in names), _MAX_LISTED_NAMES)
