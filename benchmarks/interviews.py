"""`segment`, `--speech` and `prosody`, on real calls and on synthetic interviews of real speech."""

import os
import time
import wave
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from campplus_peer import fetch_test_checkpoint
from conversations import (
    SAMPLE_RATE,
    Conversation,
    concatenate_clips,
    list_speakers,
    read_turns,
    sample_speaker_pairs,
    score_turns,
    synthesize_conversation,
    write_wav,
)
from timing import (
    MODEL,
    get_speech_directory,
    measure_command,
    report_figure,
    run_steps,
    time_interleaved,
)

import embedstore

_RECALL_TARGETS = {"resemblyzer": 0.78, "campplus": 0.9}


def _find_speaker_model(model_name):
    return str(fetch_test_checkpoint()) if model_name == "campplus" else model_name


def _score_diarization(directory, model_name, seed, pair, microphone_change=False):
    """Synthesize an interview of `pair`, and score the turns that `segment` finds."""
    conversation = synthesize_conversation(
        [pair.participant_paths, pair.interviewer_paths],
        seed,
        noise_db=(30, 20, 15, 25)[seed % 4],
        room=seed % 5 < 2,
        microphone_change=microphone_change,
    )
    enrollment_path = write_wav(directory / "sample.wav", concatenate_clips(pair.enrollment_paths))
    audio_path = conversation.save(directory / f"{pair.name}.wav")
    return score_turns(
        conversation, _find_turns(directory, model_name, audio_path, enrollment_path)
    )


def _find_turns(directory, model_name, audio_path, enrollment_path):
    """Return the participant's turns, which are empty if `segment` skips the recording."""
    with TemporaryDirectory(dir=directory) as output_directory:
        embedstore.segment(
            audio_path,
            output_directory,
            interviewer=enrollment_path,
            speaker_model=_find_speaker_model(model_name),
        )
        return read_turns(Path(output_directory, f"{audio_path.stem}.rttm"))


def _score_call(directory, model_name, audio_path, reference_turns):
    """Score a call against its transcript, without turns that have only tags such as [noise]."""
    has_words = (
        reference_turns["text"].str.replace(r"\[.*?\]|<.*?>", "", regex=True).str.strip() != ""
    )
    sample_count = round(reference_turns["end"].max() * SAMPLE_RATE)
    is_speaking = np.zeros((2, sample_count), bool)
    for turn in reference_turns[has_words].itertuples():
        span = slice(round(turn.start * SAMPLE_RATE), round(turn.end * SAMPLE_RATE))
        is_speaking[int(turn.role != "participant"), span] = True
    interviewer_id = audio_path.stem.partition("-")[0]
    enrollment_path = audio_path.parents[1] / f"interviewers/{interviewer_id}.flac"
    turns = _find_turns(directory, model_name, audio_path, enrollment_path)
    return score_turns(Conversation(np.zeros(sample_count), is_speaking, is_speaking), turns)


def measure_call_quality(directory):
    """Score the mix of each real call, given a sample of its interviewer from another call."""
    calls_directory = get_speech_directory() / "calls"
    turns_by_path = pd.read_csv(calls_directory / "turns.csv", keep_default_na=False).groupby(
        "path"
    )
    for model_name, recall_target in _RECALL_TARGETS.items():
        scores = [
            _score_call(directory, model_name, calls_directory / path, turns)
            for path, turns in turns_by_path
        ]
        _report_diarization(f"{model_name}, real calls", scores, recall_target)


def _report_diarization(title, scores, recall_target=None):
    correct_seconds, selected_seconds, expected_seconds = np.array(scores).T
    is_accepted = selected_seconds > 0
    title += f" ({is_accepted.sum()} of {len(scores)} accepted)"
    recall = correct_seconds.sum() / expected_seconds.sum()
    precision = correct_seconds.sum() / selected_seconds.sum()
    lowest_precision = (correct_seconds[is_accepted] / selected_seconds[is_accepted]).min()
    for label, value, target in (
        (f"{title}: recall of the participant's speech", recall, recall_target),
        ("  precision", precision, 0.98),
        ("  precision in the worst recording", lowest_precision, 0.9),
    ):
        report_figure(label, value, target if recall_target else None, "")


def measure_diarization_quality(model_name, directory):
    """Score synthetic interviews: plain, emotional, and with a change of microphone."""
    emodb_rows = slice(1, None, 3)
    pairs = sample_speaker_pairs(get_speech_directory(), count=48, seed=4)
    scores = [
        _score_diarization(directory, model_name, seed, pair)
        for seed, pair in enumerate(pairs, 300)
    ]
    _report_diarization(f"{model_name}, synthetic", scores, _RECALL_TARGETS[model_name])
    _report_diarization("Of those, EmoDB's neutral and sad speech, in one room", scores[emodb_rows])

    pairs = sample_speaker_pairs(get_speech_directory(), count=36, seed=5, emotions="NTWF")
    emodb_cases = list(enumerate(pairs, 400))[emodb_rows]
    scores = [_score_diarization(directory, model_name, seed, pair) for seed, pair in emodb_cases]
    _report_diarization("EmoDB with angry and happy speech too", scores)

    pairs = sample_speaker_pairs(get_speech_directory(), count=12, seed=6)
    scores = [
        _score_diarization(directory, model_name, seed, pair, microphone_change=True)
        for seed, pair in enumerate(pairs, 500)
    ]
    _report_diarization("The participant's microphone changes", scores)


def _synthesize_interview(minutes):
    """Return the samples of an interview, about 40% participant speech, and of an enrollment."""
    speakers = list_speakers(get_speech_directory())
    participant_paths = speakers["librispeech-3080"].clip_paths
    interviewer_paths = speakers["librispeech-2609"].clip_paths
    parts = [
        synthesize_conversation([participant_paths, interviewer_paths[2:]], seed).samples
        for seed in range(minutes)
    ]
    samples = np.concatenate(parts)[: minutes * 60 * SAMPLE_RATE]
    return samples, concatenate_clips(interviewer_paths[:2])


def _write_interview(directory):
    """Write a 20-minute interview. Return its samples, its directory, and `segment`'s options."""
    samples, enrollment = _synthesize_interview(minutes=20)
    source = write_wav(directory / "short/p1.wav", samples).parent
    return samples, source, ["--interviewer", write_wav(directory / "sample.wav", enrollment)]


def measure_diarization_speed(directory):
    samples, source, enrollment_option = _write_interview(directory)
    audio_seconds = len(samples) / SAMPLE_RATE
    diarization = measure_command("segment", source, directory / "turns", *enrollment_option)
    report_figure(
        "`segment`, 20 minutes: times real time", audio_seconds / diarization.seconds, 100
    )
    model_option = ["--speaker-model", fetch_test_checkpoint()]
    campplus = measure_command(
        "segment", source, directory / "campplus", *enrollment_option, *model_option
    )
    report_figure("  with CAM++", audio_seconds / campplus.seconds, 30)


def measure_long_interview(directory):
    samples, source, enrollment_option = _write_interview(directory)
    audio_seconds = len(samples) / SAMPLE_RATE
    turns_directory = directory / "turns"
    diarization = measure_command("segment", source, turns_directory, *enrollment_option)

    def time_extract(store_name, *options):
        store = directory / store_name
        return measure_command("extract", source, store, *options, "--model", MODEL).seconds

    turns_seconds = time_extract(
        "participant", "--turns", turns_directory, "--speaker", "participant"
    )
    windows_seconds = time_extract("windows", "--window", 5)
    fraction = diarization.output["recordings"][0]["participant_seconds"] / audio_seconds
    report_figure(
        f"`segment`, and `extract` of {fraction:.0%} of the audio: speedup over encoding all of it",
        windows_seconds / (diarization.seconds + turns_seconds),
        1.5,
    )

    long_path = directory / "long.wav"
    repeat_count = 9
    with wave.open(str(long_path), "wb") as file:
        file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        for _ in range(repeat_count):
            file.writeframes((samples * 32767).astype("<i2").tobytes())
    diarization = measure_command("segment", long_path, turns_directory, *enrollment_option)
    speed = repeat_count * audio_seconds / diarization.seconds
    report_figure("`segment`, three hours: times real time", speed, 100)
    report_figure("  peak memory", diarization.peak_gb, 2, "GB", at_most=True)


def measure_vad_speed(_directory):
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    from embedstore.audio.vad.detection import detect_speech
    from embedstore.audio.waveform import Waveform

    samples, _ = _synthesize_interview(minutes=3)
    silero_model = load_silero_vad(onnx=True)
    seconds = time_interleaved(
        {
            "embedstore": lambda: detect_speech(Waveform.from_samples(samples)),
            "silero": lambda: get_speech_timestamps(torch.from_numpy(samples), silero_model),
        }
    )
    speed = 3 * 60 / seconds["embedstore"]
    report_figure(
        f"Voice activity detection ({speed:.0f} s/s): speedup over the silero-vad package",
        seconds["silero"] / seconds["embedstore"],
        2,
    )


def measure_prosody_speed(_directory):
    from embedstore.encoders.handcrafted.prosody import compute_features

    samples, _ = _synthesize_interview(minutes=5)
    clips = np.split(samples, 50)
    compute_features(clips[0])  # warm-up
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    start_time = time.perf_counter()
    for clip in clips:
        compute_features(clip)
    seconds = time.perf_counter() - start_time
    os.sched_setaffinity(0, cores)
    report_figure("`prosody` on one core: times real time", 5 * 60 / seconds, 100)


if __name__ == "__main__":
    run_steps(
        {
            "calls": measure_call_quality,
            "purity": partial(measure_diarization_quality, "resemblyzer"),
            "campplus": partial(measure_diarization_quality, "campplus"),
            "speed": measure_diarization_speed,
            "long": measure_long_interview,
            "prosody": measure_prosody_speed,
            "detector": measure_vad_speed,
        }
    )
