"""A Kaldi data directory: wav.scp, and optionally segments, utt2spk, text, spk2gender, spk2age."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

from embedstore import tables
from embedstore.audio.spans import MIX_CHANNEL, format_spans, to_samples
from embedstore.corpora.audio_paths import make_recipe_path_resolver
from embedstore.corpora.listing import (
    MAX_TIME_SECONDS,
    CorpusReader,
    ReadOptions,
    SkippedInput,
    SourceListing,
    build_segments,
    make_label_cells,
)
from embedstore.errors import SourceError
from embedstore.message_log import MessageLog, format_count, format_values

# Kaldi's extract-segments lets a segment end this far past the recording.
_END_TOLERANCE_SAMPLES = to_samples(0.5)
_CHANNEL_BY_SIDE = {"A": 0, "1": 0, "B": 1, "2": 1}
_MAX_CHANNEL = 999


class _Entry(NamedTuple):
    line_number: int
    value: str


class _Utterance(NamedTuple):
    recording_id: str
    start: int = 0  # In samples.
    end: int | None = None  # None for the end of the recording.
    channel: int = MIX_CHANNEL


def is_supported_source(source: Path) -> bool:
    return source.name == "wav.scp" or (source / "wav.scp").is_file()


def read_source(source: Path, options: ReadOptions, notes: MessageLog) -> SourceListing:
    directory = source if source.is_dir() else source.parent
    path_by_recording = _read_wav_scp(directory)
    speaker_by_utterance = _read_speakers(directory / "utt2spk", notes)
    gender_by_speaker = _read_optional_values(directory / "spk2gender")
    age_by_speaker = _read_optional_values(directory / "spk2age")
    text_by_utterance = _read_optional_values(directory / "text")
    channel_by_recording = _read_channels(directory / "reco2file_and_channel", path_by_recording)
    utterances, skipped = _read_utterances(directory / "segments", path_by_recording)

    unlisted_ids = [name for name in utterances if name not in speaker_by_utterance]
    if speaker_by_utterance and unlisted_ids:
        notes.warn(
            f"utt2spk is missing {format_count(len(unlisted_ids), 'utterance')}: "
            f"{format_values(unlisted_ids)}."
        )
    rows = []
    for utterance_id, (recording_id, start, end, channel) in utterances.items():
        speaker = speaker_by_utterance.get(utterance_id, "")
        if channel == MIX_CHANNEL:
            channel = channel_by_recording.get(recording_id, MIX_CHANNEL)
        labels = make_label_cells(
            utterance=utterance_id,
            gender=gender_by_speaker.get(speaker),
            age=age_by_speaker.get(speaker),
            text=text_by_utterance.get(utterance_id),
        )
        rows.append(
            {
                "name": recording_id,
                "path": path_by_recording[recording_id],
                "spans": format_spans([(start, end)]),
                "speaker": speaker,
                "channel": channel,
                "end_tolerance": _END_TOLERANCE_SAMPLES,
                **labels,
            }
        )
    return SourceListing(build_segments(rows), skipped)


def _read_wav_scp(directory: Path) -> dict[str, str]:
    """Return the absolute audio path of each recording id."""
    path = directory / "wav.scp"
    resolve_path = make_recipe_path_resolver(directory)
    path_by_recording = {}
    for recording_id, entry in _read_entries(path).items():
        if entry.value.endswith("|"):
            raise SourceError(
                f"{path}, line {entry.line_number} is a shell command, which embedstore never "
                "runs. Name the audio file itself: any common format and rate is read."
            )
        path_by_recording[recording_id] = resolve_path(entry.value)
    return path_by_recording


def _read_speakers(path: Path, notes: MessageLog) -> dict[str, str]:
    speakers = _read_optional_values(path)
    if speakers and all(utterance_id == speaker for utterance_id, speaker in speakers.items()):
        notes.warn("utt2spk maps each utterance to itself, which means unknown speakers.")
        return {}
    return speakers


def _read_channels(path: Path, path_by_recording: dict[str, str]) -> dict[str, int]:
    """Return the channels of recordings that share a file. Other files have one channel."""
    recording_counts = Counter(path_by_recording.values())
    channel_by_recording = {}
    for recording_id, value in _read_optional_values(path).items():
        side = value.split()[-1]
        is_shared = recording_counts[path_by_recording.get(recording_id, "")] > 1
        if is_shared and side in _CHANNEL_BY_SIDE:
            channel_by_recording[recording_id] = _CHANNEL_BY_SIDE[side]
    return channel_by_recording


def _read_utterances(
    path: Path, path_by_recording: dict[str, str]
) -> tuple[dict[str, _Utterance], list[SkippedInput]]:
    """Read the `segments` file at `path`. Without one, each recording is an utterance."""
    if not path.exists():
        return {recording_id: _Utterance(recording_id) for recording_id in path_by_recording}, []
    utterances = {}
    skipped = []
    for utterance_id, entry in _read_entries(path).items():
        location = f"{path}, line {entry.line_number}"
        utterance = _parse_utterance(entry.value, location)
        audio_path = path_by_recording.get(utterance.recording_id)
        if audio_path is None:
            raise SourceError(f"{location}: wav.scp has no recording {utterance.recording_id!r}.")
        if utterance.start < 0:
            skipped.append(SkippedInput(audio_path, f"{utterance_id} starts before 0 s"))
        elif utterance.end is not None and utterance.end <= utterance.start:
            skipped.append(SkippedInput(audio_path, f"{utterance_id} ends before it starts"))
        else:
            utterances[utterance_id] = utterance
    return utterances, skipped


def _parse_utterance(text: str, location: str) -> _Utterance:
    message = f"{location} is not `utterance recording start end [channel]`, in seconds."
    try:
        recording_id, start_text, end_text, *optional_fields = text.split()
        (channel,) = map(int, optional_fields) if optional_fields else [MIX_CHANNEL]
        start = float(start_text)
        end = float(end_text)
    except ValueError:
        raise SourceError(message) from None
    if not (MIX_CHANNEL <= channel <= _MAX_CHANNEL and abs(start) + abs(end) < MAX_TIME_SECONDS):
        raise SourceError(message)
    end_sample = None if end == -1 else to_samples(end)
    return _Utterance(recording_id, to_samples(start), end_sample, channel)


def _read_optional_values(path: Path) -> dict[str, str]:
    if not path.exists():
        return {}
    return {key: entry.value for key, entry in _read_entries(path).items()}


def _read_entries(path: Path) -> dict[str, _Entry]:
    """Read a file of `KEY VALUE` lines. Only in `text` may a line have no value."""
    entries: dict[str, _Entry] = {}
    for line_number, line in tables.read_lines(path):
        key, *values = line.split(maxsplit=1)
        if not values:
            if path.name == "text":
                continue
            raise SourceError(f"{path}, line {line_number}: {key!r} has no value.")
        first_entry = entries.setdefault(key, _Entry(line_number, values[0]))
        if first_entry.value != values[0]:
            raise SourceError(
                f"{path}: lines {first_entry.line_number} and {line_number} disagree on {key!r}."
            )
    return entries


READER = CorpusReader(is_supported_source, read_source)
