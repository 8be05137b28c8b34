"""What DAIC-WOZ and E-DAIC share: each participant's transcript and audio, and PHQ-8 tables."""

import re
import tarfile
import zipfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import pandas as pd

from embedstore import tables
from embedstore.audio.recordings import ARCHIVE_ERRORS, Recording
from embedstore.audio.spans import to_samples
from embedstore.corpora.file_search import walk_files
from embedstore.corpora.listing import (
    ListingRow,
    ReadOptions,
    SkippedInput,
    SourceListing,
    build_segments,
    get_label_column,
    make_label_cells,
)
from embedstore.corpora.time_values import parse_seconds
from embedstore.corpora.transcripts import Utterance
from embedstore.errors import SourceError
from embedstore.message_log import MessageLog, format_count, format_values
from embedstore.tables import TextTable

MAX_SEARCH_DEPTH = 4
DEFAULT_JOIN_COUNT = 5
# The lowest PHQ-8 score of each grade.
SEVERITY_THRESHOLDS = {"non": 0, "mild": 5, "moderate": 10, "severe": 15}

_DEPRESSION_THRESHOLD = 10
_GENDER_BY_CODE = {"0": "female", "f": "female", "1": "male", "m": "male", "-1": ""}
_MISSING_CODES = ["-1", "na", "nan"]
_LABEL_COLUMN_ALIASES = {
    "participant_id": (),
    "score": ("phq8_score", "phq_score"),
    "gender": (),
    "binary": ("phq8_binary", "phq_binary"),
}
_INTERVIEW_FILE_PATTERN = re.compile(
    r"(?P<participant>\d{3})_(?P<kind>P\.zip|P\.tar\.gz|P\.tar|P\.tgz|AUDIO\.wav|TRANSCRIPT\.csv)",
    re.IGNORECASE,
)
_MAX_TRANSCRIPT_BYTES = 16 << 20


class Interview(NamedTuple):
    participant: str
    recording: Recording
    transcript_path: Path  # For messages: it may be a member of an archive.
    transcript_content: bytes

    @property
    def recording_name(self) -> str:
        return f"{self.participant}_AUDIO.wav"


# Returns each segment's `spans` and `transcript`.
type TranscriptSegmenter = Callable[[Interview], list[ListingRow]]


def read_interviews(
    source: Path,
    split_by_file_name: Mapping[str, str],
    cut_segments: TranscriptSegmenter,
    options: ReadOptions,
    notes: MessageLog,
) -> SourceListing:
    """List the interviews in `source`, labelled from the files in `split_by_file_name`."""
    paths = list(walk_files(source, MAX_SEARCH_DEPTH)) if source.is_dir() else [source]
    # The label files are next to one participant's archive or directory, or to E-DAIC's `data`.
    sibling_paths = [source.parent / "labels" / name for name in split_by_file_name]
    sibling_paths += map(source.with_name, split_by_file_name)
    label_paths = [*paths, *filter(Path.is_file, sibling_paths)]
    labels_by_participant = _read_labels(label_paths, split_by_file_name, options.errata, notes)

    rows = []
    skipped = []
    for participant, paths_by_kind in sorted(_group_interview_files(paths).items()):
        try:
            interview = _open_interview(participant, paths_by_kind)
            segment_rows = cut_segments(interview)
            if not segment_rows:
                raise SourceError("its transcript has no speech of the participant")
        except SourceError as error:
            skipped.append(SkippedInput(str(min(paths_by_kind.values())), str(error).rstrip(".")))
            continue
        cells = {
            "name": interview.recording_name,
            "path": interview.recording.path,
            "member": interview.recording.member,
            "speaker": participant,
            **(labels_by_participant.get(participant) or _make_labels(None, None, "", "")),
        }
        rows += [cells | row for row in segment_rows]

    _warn_unmatched_participants(rows, labels_by_participant, list(split_by_file_name), notes)
    return SourceListing(
        build_segments(rows),
        skipped,
        is_exhaustive=False,
        ordinal_classes={"severity": list(SEVERITY_THRESHOLDS)},
        population="daic",
    )


def parse_utterances(
    table: TextTable, end_column: str, text_column: str, offset_seconds: float, notes: MessageLog
) -> list[Utterance]:
    """Return each row's words and interval, after adding `offset_seconds` to its times."""
    starts = parse_seconds(table, "start_time").to_numpy() + offset_seconds
    ends = parse_seconds(table, end_column).to_numpy() + offset_seconds
    valid_mask = ends > starts
    if not valid_mask.all():
        notes.warn(
            f"{table.file_name}: skipped rows without a start before their end: "
            f"{', '.join(map(str, table.cells.index[~valid_mask]))}."
        )
    texts = table[text_column].tolist() if text_column in table else [""] * len(starts)
    return [
        Utterance((to_samples(start), to_samples(end)), text)
        for start, end, text in zip(starts.tolist(), ends.tolist(), texts, strict=True)
        if end > start
    ]


def _group_interview_files(paths: list[Path]) -> dict[str, dict[str, Path]]:
    """Group `paths` by participant, and then by kind, such as `p.zip` or `audio.wav`."""
    files_by_participant: dict[str, dict[str, Path]] = {}
    for path in paths:
        if match := _INTERVIEW_FILE_PATTERN.fullmatch(path.name):
            paths_by_kind = files_by_participant.setdefault(match["participant"], {})
            first_path = paths_by_kind.setdefault(match["kind"].lower(), path)
            if first_path != path:
                raise SourceError(f"{first_path} and {path} are the same interview. Keep one.")
    return files_by_participant


def _open_interview(participant: str, paths_by_kind: dict[str, Path]) -> Interview:
    """Use the unpacked files if there are both, else the archive. A zip's audio is not read."""
    audio_path = paths_by_kind.get("audio.wav")
    transcript_path = paths_by_kind.get("transcript.csv")
    if audio_path and transcript_path:
        recording = Recording(audio_path.as_posix())
        return Interview(
            participant, recording, transcript_path, tables.read_bytes(transcript_path)
        )

    archive_path = next(
        (path for kind, path in paths_by_kind.items() if kind.startswith("p.")), None
    )
    if archive_path is None:
        raise SourceError(f"its {'transcript' if audio_path else 'audio'} is missing")
    audio_member = None
    transcript = None
    try:
        for member, read_member in _iter_archive_members(archive_path):
            file_name = PurePosixPath(member).name.lower()
            if file_name == f"{participant}_audio.wav":
                audio_member = member
            elif file_name == f"{participant}_transcript.csv":
                transcript = (archive_path / member, read_member())
            if audio_member and transcript:
                recording = Recording(archive_path.as_posix(), audio_member)
                return Interview(participant, recording, *transcript)
    except (*ARCHIVE_ERRORS, OSError) as error:
        raise SourceError("the archive is corrupt or truncated; download it again") from error
    raise SourceError(f"its {'transcript' if audio_member or audio_path else 'audio'} is missing")


def _iter_archive_members(archive_path: Path) -> Iterator[tuple[str, Callable[[], bytes]]]:
    """Yield each member's name, and a function that reads it until the next one is yielded."""
    if archive_path.suffix.lower() == ".zip":
        with zipfile.ZipFile(archive_path) as zip_archive:
            for name in zip_archive.namelist():
                yield name, partial(_read_zip_member, zip_archive, name)
    else:
        with tarfile.open(archive_path, "r|*") as tar_archive:
            for entry in tar_archive:
                if file := entry.isfile() and tar_archive.extractfile(entry):
                    yield entry.name, partial(file.read, _MAX_TRANSCRIPT_BYTES)


def _read_zip_member(archive: zipfile.ZipFile, name: str) -> bytes:
    with archive.open(name) as file:
        return file.read(_MAX_TRANSCRIPT_BYTES)


def _read_labels(
    paths: list[Path], split_by_file_name: Mapping[str, str], errata: bool, notes: MessageLog
) -> dict[str, ListingRow]:
    """Return each participant's label cells. With `errata`, the score decides `depressed`."""
    labels_by_participant = {}
    contradicting_participants = []
    for participant, fields in _merge_split_files(paths, split_by_file_name, notes).items():
        score = int(fields["score"]) if "score" in fields else None
        depressed = None if score is None else int(score >= _DEPRESSION_THRESHOLD)
        if depressed is not None and int(fields.get("binary", depressed)) != depressed:
            contradicting_participants.append(participant)
            depressed = depressed if errata else int(fields["binary"])
        labels_by_participant[participant] = _make_labels(
            score, depressed, fields.get("gender", ""), fields["split"]
        )
    if contradicting_participants:
        outcome = "`depressed` follows the score" if errata else "it is kept as delivered"
        notes.info(
            f"Erratum: the binary label of {format_values(contradicting_participants, 25)} "
            f"contradicts the score; {outcome}."
        )
    return labels_by_participant


def _merge_split_files(
    paths: list[Path], split_by_file_name: Mapping[str, str], notes: MessageLog
) -> dict[str, dict[str, str]]:
    """Return each participant's non-blank fields. Raises SourceError if two rows conflict."""
    split_by_lower_name = {name.lower(): split for name, split in split_by_file_name.items()}
    fields_by_participant: dict[str, dict[str, str]] = {}
    for path in paths:
        split = split_by_lower_name.get(path.name.lower())
        if split is None:
            continue
        cells = _read_split_file(path, notes).assign(split=split)
        for row_number, row in cells.to_dict("index").items():
            participant = row["participant_id"]
            fields = fields_by_participant.setdefault(participant, {})
            for name, value in row.items():
                if value and fields.setdefault(name, value) != value:
                    raise SourceError(
                        f"{path}, row {row_number}: participant {participant} has {name} {value} "
                        f"here, but {fields[name]} in an earlier row or file."
                    )
    return fields_by_participant


def _read_split_file(path: Path, notes: MessageLog) -> pd.DataFrame:
    """Return the validated columns of `_LABEL_COLUMN_ALIASES`, with "" for a missing value."""
    columns = list(_LABEL_COLUMN_ALIASES)
    table = tables.read_table(
        path, ["participant_id"], notes, aliases=_LABEL_COLUMN_ALIASES, use_columns=columns
    )
    cells = table.cells.reindex(columns=columns, fill_value="").astype("str")
    cells = cells.apply(lambda values: values.str.lower().str.replace(r"[.,]0+$", "", regex=True))
    cells["gender"] = cells["gender"].replace(_GENDER_BY_CODE)
    cells = cells.replace(_MISSING_CODES, "")
    for column, valid_mask, problem in (
        ("participant_id", cells["participant_id"].str.isdecimal(), "is not a number"),
        ("score", cells["score"].str.fullmatch(r"1?\d|2[0-4]|"), "is not 0 to 24"),
        ("binary", cells["binary"].isin(["0", "1", ""]), "is not 0 or 1"),
    ):
        table.raise_for_invalid_rows(~valid_mask, column, problem)
    return cells


def _make_labels(score: int | None, depressed: int | None, gender: str, split: str) -> ListingRow:
    severity = ""
    for grade, threshold in SEVERITY_THRESHOLDS.items():
        if score is not None and score >= threshold:
            severity = grade
    phq8 = "" if score is None else str(score)
    return make_label_cells(
        phq8=phq8, depressed=depressed, severity=severity, gender=gender, split=split
    )


def _warn_unmatched_participants(
    rows: list[ListingRow],
    labels_by_participant: dict[str, ListingRow],
    label_file_names: list[str],
    notes: MessageLog,
) -> None:
    score_by_speaker = {row["speaker"]: row[get_label_column("phq8")] for row in rows}
    if unscored := [speaker for speaker, score in score_by_speaker.items() if not score]:
        notes.warn(
            f"{format_count(len(unscored), 'participant')} without a PHQ-8 score, left unlabelled: "
            f"{format_values(unscored)}. Labels are read from {', '.join(label_file_names)}."
        )
    if unrecorded := [name for name in labels_by_participant if name not in score_by_speaker]:
        notes.warn(
            f"{format_count(len(unrecorded), 'listed participant')} without audio: "
            f"{format_values(unrecorded)}."
        )
