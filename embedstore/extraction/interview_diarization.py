"""`segment`: diarize interviews, and write each one's turns and roles as an RTTM file."""

import os
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from embedstore import corpora, defaults, parallel
from embedstore.audio.spans import MIX_CHANNEL
from embedstore.corpora import audio_directory, manifest
from embedstore.corpora.file_search import has_audio_suffix, walk_files
from embedstore.corpora.listing import ReadOptions, SourceListing
from embedstore.diarization.interviews import (
    Diarization,
    DiarizedInterview,
    assign_roles,
    diarize_waveform,
)
from embedstore.diarization.previews import open_mixed_waveform
from embedstore.diarization.results import DiarizationResult, DiarizedRecording
from embedstore.diarization.roles import INTERVIEWER, PARTICIPANT
from embedstore.diarization.speaker_embedding import Enrollment, extract_enrollment_windows
from embedstore.diarization.speaker_models import SpeakerModel, load_speaker_model
from embedstore.errors import AudioError, SourceError, UsageError
from embedstore.extraction import review_listing
from embedstore.extraction.source_segments import serialize_skipped
from embedstore.extraction.step_records import with_segment_record
from embedstore.extraction.turn_decisions import UpdateOutcome, get_rttm_id, update_turn_file
from embedstore.message_log import MessageLog, format_count, format_values
from embedstore.option_names import format_command, format_option
from embedstore.paths import PathLike, resolve_local_path
from embedstore.progress import track_progress
from embedstore.results import SkippedEntry
from embedstore.segmentation.recipe import DiarizationSettings

_MAX_ENROLLMENT_FILES = 40
_CONCURRENT_RECORDINGS = 2


@with_segment_record
def segment(
    source: PathLike,
    out: PathLike,
    *,
    interviewer: PathLike | Sequence[PathLike] = (),
    speakers: int = defaults.SPEAKER_COUNT,
    speaker_model: PathLike = defaults.SPEAKER_MODEL,
    pattern: str | None = None,
    track: int | None = None,
    force: bool = False,
) -> DiarizationResult:
    """Diarize interviews, and write an RTTM file for each recording.

    The speakers are labelled `participant` and `interviewer`. A recording whose speakers or roles
    are uncertain is skipped. Check the result with `review`, and then pass `out` to `extract` as
    `turns`. Swaps and exclusions from `review` are kept, whatever the options.

    Parameters
    ----------
    source : str or PathLike
        An audio file, a directory of audio files, or a manifest of whole recordings.
    out : str or PathLike
        The directory for the RTTM files and the review page. It mirrors the layout of `source`.
    interviewer : str or PathLike, or a sequence of them
        Audio of an interviewer alone, 10 s or more each, or directories of such audio; at most 40
        files. By default, the interviewer is the speaker who recurs with other participants.
    speakers : int
        The number of people in each recording: 1 or 2.
    speaker_model : str or PathLike
        "resemblyzer", which needs no download; "campplus", which is more accurate and slower; or
        the file of a CAM++ checkpoint.
    pattern : str, optional
        Reads each participant's id from the path, such as `{speaker}/*.wav`.
    track : int, optional
        The audio track to use, from 1, in files that have several.
    force : bool
        Also write the RTTM files that were edited or deleted by hand, or that describe another
        recording. By default they are left as they are.

    Returns
    -------
    DiarizationResult
        The diarized and skipped recordings, and the path of the review page.

    Raises
    ------
    UsageError
        If an option is invalid, or there is only one recording and no `interviewer`.
    SourceError
        If `source` or an `interviewer` sample cannot be used.
    ModelError
        If `speaker_model` cannot be loaded, or the weights of the VAD are not installed.
    """
    if speakers not in (1, 2):
        raise UsageError(
            f"{format_option('speakers')} must be 1 or 2, not {speakers}. For more people, use "
            "RTTM files from another diarization tool."
        )
    notes = MessageLog()
    output_directory = resolve_local_path(out)
    source_path = corpora.resolve_source_path(source)
    listing = _list_recordings(source_path, ReadOptions(pattern=pattern, track=track), notes)
    paths = map(Path, listing.segments["path"])
    participant_ids = dict(zip(paths, listing.segments["speaker"], strict=True))
    enrollments = load_enrollments(interviewer)
    uses_recurrence = speakers == 2 and not enrollments
    if uses_recurrence and len(participant_ids) == 1:
        raise UsageError(
            "Roles cannot be inferred from one recording. Provide a sample with "
            f"{format_option('interviewer')}."
        )

    model = load_speaker_model(speaker_model)
    output_directory.mkdir(0o700, parents=True, exist_ok=True)
    interviews = _diarize_recordings(
        participant_ids, speakers, enrollments, model, track, output_directory
    )
    source_root = _find_source_root(source_path, participant_ids)
    settings = DiarizationSettings(
        speaker_model=model.name, weights_digest=model.weights_digest, speakers=speakers
    )
    recordings, skipped = _write_turn_files(
        interviews, source_root, output_directory, track, settings, force, notes
    )
    skipped = serialize_skipped(listing.skipped) + skipped
    review_listing.write_directory_index(output_directory, skipped)
    page_listing = review_listing.read_review_listing(output_directory)
    page_path = review_listing.write_review_snapshot(output_directory, page_listing)

    _warn_third_voices(interviews, source_root, notes)
    if uses_recurrence and recordings and not all(participant_ids.values()):
        notes.warn(
            "The speaker who occurs with three or more other speakers was labelled the "
            "interviewer. If these are one participant's visits, pass "
            f"{format_option('interviewer')} instead."
        )
    return {
        "recordings": recordings,
        "out": str(output_directory),
        "page": str(page_path),
        "skipped": skipped,
        "notes": list(notes),
    }


def _list_recordings(source_path: Path, options: ReadOptions, notes: MessageLog) -> SourceListing:
    corpora.validate_read_options(options)
    reader = manifest if manifest.is_supported_source(source_path) else audio_directory
    listing = reader.read_source(source_path, options, notes)
    if corpora.has_turns(listing) or (listing.segments["channel"] != MIX_CHANNEL).any():
        raise SourceError(f"{source_path.name} specifies times or channels. List whole recordings.")
    return listing


def _find_source_root(source_path: Path, recording_paths: Collection[Path]) -> Path:
    """Return the directory whose layout the RTTM files mirror."""
    if source_path.is_dir() or not recording_paths:
        return source_path
    return Path(os.path.commonpath([path.parent for path in recording_paths]))


def load_enrollments(interviewer: PathLike | Sequence[PathLike]) -> list[Enrollment]:
    """Return an enrollment for each file, since the interviewers may differ."""
    return [_load_enrollment(path) for path in _list_enrollment_files(interviewer)]


def _list_enrollment_files(interviewer: PathLike | Sequence[PathLike]) -> list[Path]:
    locations = [interviewer] if isinstance(interviewer, str | os.PathLike) else interviewer
    paths = []
    for location in map(corpora.resolve_source_path, locations):
        audio_paths = list(
            filter(has_audio_suffix, walk_files(location) if location.is_dir() else ())
        )
        paths += audio_paths or [location]
    if len(paths) > _MAX_ENROLLMENT_FILES:
        raise UsageError(
            f"{format_option('interviewer')} takes at most {_MAX_ENROLLMENT_FILES} files, not "
            f"{len(paths)}."
        )
    return paths


def _load_enrollment(path: Path) -> Enrollment:
    try:
        with open_mixed_waveform(path) as waveform:
            return extract_enrollment_windows(waveform)
    except AudioError as error:
        option = format_option("interviewer")
        raise SourceError(f"Cannot use {path} as {option}: {error}.") from error


def _diarize_recordings(
    participant_ids: Mapping[Path, str],
    speaker_count: int,
    enrollments: Sequence[Enrollment],
    model: SpeakerModel,
    track: int | None,
    scratch_directory: Path,
) -> dict[Path, DiarizedInterview | AudioError]:
    """Return the interview, or the reason to skip it, for each path in `participant_ids`."""
    paths = list(participant_ids)
    name_counts = Counter((path.parent, get_rttm_id(path).lower()) for path in paths)

    def diarize_file(path: Path) -> Diarization | AudioError:
        if name_counts[path.parent, get_rttm_id(path).lower()] > 1:
            return AudioError("another recording in its directory has the same name; rename one")
        try:
            with open_mixed_waveform(path, scratch_directory, track) as waveform:
                return diarize_waveform(waveform, speaker_count, enrollments, model)
        except AudioError as error:
            return AudioError(str(error))  # without the traceback, which references the audio

    diarizations = {}
    errors = {}
    with (
        track_progress("Diarizing", len(paths), "recordings") as advance,
        parallel.limit_blas_threads(1),
    ):
        results = parallel.map_with_prefetch(diarize_file, paths, _CONCURRENT_RECORDINGS)
        for path, result in zip(paths, results, strict=True):
            if isinstance(result, AudioError):
                errors[path] = result
            else:
                diarizations[path] = result
            advance(1)
    interviews = assign_roles(diarizations, participant_ids) | errors
    return {path: interviews[path] for path in paths}


def _write_turn_files(
    interviews: Mapping[Path, DiarizedInterview | AudioError],
    source_root: Path,
    output_directory: Path,
    track: int | None,
    settings: DiarizationSettings,
    force: bool,
    notes: MessageLog,
) -> tuple[list[DiarizedRecording], list[SkippedEntry]]:
    written_names = set(review_listing.read_directory_index(output_directory)["turn_files"])
    recordings = []
    skipped: list[SkippedEntry] = []
    names_by_outcome: dict[UpdateOutcome, list[str]] = defaultdict(list)
    for path, interview in interviews.items():
        rttm_name = str(path.relative_to(source_root).with_suffix(".rttm"))
        rttm_path = output_directory / rttm_name
        try:
            if isinstance(interview, AudioError):
                raise interview
            outcome = update_turn_file(
                rttm_path,
                path,
                track,
                interview,
                settings,
                was_written=rttm_name in written_names,
                force=force,
            )
        except AudioError as error:
            skipped.append({"path": str(path), "reason": str(error)})
            if rttm_path.exists():
                names_by_outcome["kept"].append(rttm_name)
            continue
        names_by_outcome[outcome].append(rttm_name)
        if outcome != "excluded":
            recordings.append(_summarize_interview(path, rttm_path, interview))
    _warn_outcomes(names_by_outcome, notes)
    return recordings, skipped


def _warn_outcomes(names_by_outcome: Mapping[UpdateOutcome, list[str]], notes: MessageLog) -> None:
    review = format_command("review")
    force = format_option("force", True)
    messages: dict[UpdateOutcome, str] = {
        "kept": "Kept {count} with turns that differ from this result: {names}. "
        f"{force} replaces those of recordings that are not skipped.",
        "excluded": "Did not write {count} that you excluded or deleted: {names}. "
        f"{review} can include them again.",
        "roles_changed": "Replaced {count} that had other roles: {names}. Listen to them again.",
    }
    for outcome, message in messages.items():
        if names := names_by_outcome.get(outcome):
            count = format_count(len(names), "RTTM file")
            notes.warn(message.format(count=count, names=format_values(names)))


def _warn_third_voices(
    interviews: Mapping[Path, DiarizedInterview | AudioError], source_root: Path, notes: MessageLog
) -> None:
    names = [
        str(path.relative_to(source_root))
        for path, interview in interviews.items()
        if not isinstance(interview, AudioError) and interview.has_third_voice
    ]
    if names:
        notes.warn(
            f"Left out what may be a third voice in {format_count(len(names), 'recording')}: "
            f"{format_values(names)}. Check with {format_command('review')} that the participant "
            "is the right person."
        )


def _summarize_interview(
    path: Path, rttm_path: Path, interview: DiarizedInterview
) -> DiarizedRecording:
    speakers = interview.speakers_by_role
    summary: DiarizedRecording = {
        "path": str(path),
        "turns": str(rttm_path),
        "confidence": interview.confidence,
        "participant_seconds": speakers[PARTICIPANT].turn_seconds,
    }
    if INTERVIEWER in speakers:
        summary["interviewer_seconds"] = speakers[INTERVIEWER].turn_seconds
    return summary
