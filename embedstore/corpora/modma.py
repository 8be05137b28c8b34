"""MODMA's audio: 29 recordings per subject, cut into windows by task as in Zhou's study."""

import re
from pathlib import Path

from embedstore import defaults, tables
from embedstore.audio.spans import to_samples
from embedstore.corpora.file_search import has_matching_file, walk_files
from embedstore.corpora.listing import (
    CorpusReader,
    ReadOptions,
    SourceListing,
    TaskWindows,
    build_segments,
    make_label_cells,
)
from embedstore.errors import SourceError, UsageError
from embedstore.message_log import MessageLog, format_count, format_values
from embedstore.option_names import format_option

VALENCES = ("positive", "neutral", "negative")
TASK_WINDOWS: TaskWindows = {
    "interview": (5, 2.5),
    "passage": (10, 5),
    "words": None,
    "picture": (8, 4),
    "tat": (8, 4),
}

_MAX_SEARCH_DEPTH = 4
_CORPUS_NAME_PATTERN = re.compile(r"audio_lanzhou_2015(/|\.xlsx$)", re.IGNORECASE)
_RECORDING_PATTERN = re.compile(
    r"/(?P<subject>0\d{7})/(?P<number>0?[1-9]|[12]\d)\.wav$", re.IGNORECASE
)
_SUBJECT_TABLE_PATTERN = re.compile(r"subjects_information_audio.*\.(xlsx|csv)", re.IGNORECASE)
_SUBJECT_ID_LENGTH = 8  # The workbook stores ids as numbers, without the leading zero.
_COLUMN_ALIASES = {
    "subject id": ("subject_id",),
    "type": (),
    "phq9": ("phq-9", "phq 9", "phq_9"),
    "age": (),
    "gender": (),
    "education": ("education(years)", "education (years)"),
}
_DEPRESSED_BY_TYPE = {"MDD": "1", "HC": "0", "": ""}

type _LabelsBySubject = dict[str, dict[str, str]]


def is_supported_source(source: Path) -> bool:
    # Other corpora also number their directories, so the corpus's name must appear too.
    return (
        source.is_dir()
        and has_matching_file(source, _CORPUS_NAME_PATTERN, _MAX_SEARCH_DEPTH)
        and has_matching_file(source, _RECORDING_PATTERN, _MAX_SEARCH_DEPTH)
    )


def read_source(source: Path, options: ReadOptions, notes: MessageLog) -> SourceListing:
    picture_valences = _parse_picture_valences(options.picture_valence or defaults.PICTURE_VALENCE)
    paths = list(walk_files(source, _MAX_SEARCH_DEPTH))
    labels_by_subject = _read_subject_tables(paths, notes)
    rows = []
    for (subject, number), path in sorted(_find_recordings(paths).items()):
        task, valence = _get_task_and_valence(number, picture_valences)
        window, hop = map(to_samples, TASK_WINDOWS[task] or (0, 0))
        labels = {
            "depressed": "",
            "phq9": "",
            "task": task,
            "valence": valence,
            "recording": number,
            "age": "",
            "gender": "",
            "education": "",
        }
        rows.append(
            {
                "name": f"{subject}/{number:02}.wav",
                "path": path.as_posix(),
                "speaker": subject,
                "window": window,
                "hop": hop,
                **make_label_cells(**labels | labels_by_subject.get(subject, {})),
            }
        )
    recorded_subjects = list(dict.fromkeys(str(row["speaker"]) for row in rows))
    _warn_unmatched_subjects(recorded_subjects, labels_by_subject, notes)
    return SourceListing(build_segments(rows), is_exhaustive=False, population="modma")


def _parse_picture_valences(text: str) -> list[str]:
    valences = text.replace(" ", "").lower().split(",")
    if sorted(valences) != sorted(VALENCES):
        raise UsageError(
            f"{format_option('picture_valence')} takes {','.join(VALENCES)} in the order of "
            f"files 26-28, not {text!r}."
        )
    return valences


def _find_recordings(paths: list[Path]) -> dict[tuple[str, int], Path]:
    """Return the recordings among `paths`, by subject and recording number."""
    recordings: dict[tuple[str, int], Path] = {}
    for path in paths:
        if match := _RECORDING_PATTERN.search(path.as_posix()):
            first_path = recordings.setdefault((match["subject"], int(match["number"])), path)
            if first_path != path:
                raise SourceError(f"{first_path} and {path} are the same recording. Keep one.")
    return recordings


def _get_task_and_valence(number: int, picture_valences: list[str]) -> tuple[str, str]:
    if number <= 18:
        return "interview", VALENCES[(number - 1) // 6]
    if number == 19:
        return "passage", ""
    if number <= 25:
        return "words", VALENCES[(number - 20) % 3]
    if number <= 28:
        return "picture", picture_valences[number - 26]
    return "tat", ""


def _read_subject_tables(paths: list[Path], notes: MessageLog) -> _LabelsBySubject:
    labels_by_subject: _LabelsBySubject = {}
    for path in paths:
        if not _SUBJECT_TABLE_PATTERN.fullmatch(path.name):
            continue
        table = tables.read_table(
            path, ["subject id"], notes, aliases=_COLUMN_ALIASES, use_columns=_COLUMN_ALIASES
        )
        if missing_columns := [name for name in _COLUMN_ALIASES if name not in table]:
            notes.warn(f"{path.name} has no column {format_values(missing_columns)}.")
        types = table["type"].str.upper()
        table.raise_for_invalid_rows(
            ~types.isin(list(_DEPRESSED_BY_TYPE)), "type", "is neither MDD nor HC"
        )
        ids = table["subject id"].str.removesuffix(".0")
        has_id_mask = ids.str.isdecimal()
        table.raise_for_invalid_rows(~has_id_mask & (types != ""), "subject id", "is not a number")
        cells = table.cells.drop(columns=["subject id", "type"])
        cells["depressed"] = types.map(_DEPRESSED_BY_TYPE)
        for row_number, labels in cells[has_id_mask].to_dict("index").items():
            subject = ids[row_number]
            if labels_by_subject.setdefault(subject.zfill(_SUBJECT_ID_LENGTH), labels) != labels:
                raise SourceError(
                    f"{path}, row {row_number}: subject {subject} has conflicting rows."
                )
    return labels_by_subject


def _warn_unmatched_subjects(
    recorded_subjects: list[str], labels_by_subject: _LabelsBySubject, notes: MessageLog
) -> None:
    unlabelled = [
        subject
        for subject in recorded_subjects
        if not labels_by_subject.get(subject, {}).get("depressed")
    ]
    if unlabelled:
        notes.warn(
            f"{format_count(len(unlabelled), 'speaker')} without a type in "
            f"subjects_information*.xlsx, left unlabelled: {format_values(unlabelled)}."
        )
    if unrecorded := [subject for subject in labels_by_subject if subject not in recorded_subjects]:
        notes.warn(
            f"{format_count(len(unrecorded), 'subject')} of the workbook without audio: "
            f"{format_values(unrecorded)}."
        )


READER = CorpusReader(
    is_supported_source,
    read_source,
    supported_options=("picture_valence",),
    is_published=True,
    task_windows=TASK_WINDOWS,
)
