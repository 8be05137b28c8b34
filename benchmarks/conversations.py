"""Synthetic interviews, assembled from real clips of single speakers. Tests use them too."""

import io
import wave
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.signal import butter, fftconvolve, sosfilt

from embedstore.audio import decoding

SAMPLE_RATE = 16_000
_FRAME_LENGTH = 320  # 20 ms
_SPEECH_RMS = 0.05
_EMODB_MALE_SPEAKERS = ("03", "10", "11", "12", "15")


class Speaker(NamedTuple):
    clip_paths: list[Path]
    sex: str  # "f", "m", or "" if unknown


class SpeakerPair(NamedTuple):
    """The clips for one interview. The enrollment clips are more of the interviewer's."""

    name: str
    participant_paths: list[Path]
    interviewer_paths: list[Path]
    enrollment_paths: list[Path]


@dataclass
class Conversation:
    samples: np.ndarray
    turns: np.ndarray  # (speakers, samples) of bool: within one of the speaker's turns
    audible: np.ndarray  # the same, without the pauses within turns

    def save(self, path):
        return write_wav(path, self.samples)


@cache
def list_speakers(speech_directory):
    """Return the speakers of the three corpora, by names of the form "CORPUS-ID"."""
    speakers = {
        f"librispeech-{directory.name}": Speaker(sorted(directory.glob("*.flac")), "")
        for directory in sorted(Path(speech_directory, "librispeech").glob("*/"))
    }
    for corpus in ("emodb", "speechocean"):
        table = pd.read_csv(Path(speech_directory, corpus, "labels.csv"), dtype=str)
        for speaker_id, rows in table.groupby("speaker"):
            clip_paths = [Path(speech_directory, corpus, path) for path in rows["path"]]
            if "gender" in rows:
                sex = rows["gender"].iloc[0]
            else:
                sex = "m" if speaker_id in _EMODB_MALE_SPEAKERS else "f"
            speakers[f"{corpus}-{speaker_id}"] = Speaker(clip_paths, sex)
    return speakers


@cache
def load_clip(path):
    """Return the samples of `path` at a fixed level, without leading and trailing silence."""
    (waveform,) = decoding.decode_audio(io.BytesIO(path.read_bytes())).values()
    samples = waveform.read([(0, waveform.sample_count)])
    audible_indices = np.flatnonzero(is_audible(samples))
    gain = _SPEECH_RMS / samples[audible_indices].std()
    return samples[audible_indices[0] : audible_indices[-1]] * gain


def is_audible(samples):
    """Return a mask of the samples whose frame's power is within 25 dB of the 95th percentile."""
    frames = np.pad(samples, (0, -len(samples) % _FRAME_LENGTH)).reshape(-1, _FRAME_LENGTH)
    power = frames.var(1)
    return np.repeat(power > np.quantile(power, 0.95) / 300, _FRAME_LENGTH)[: len(samples)]


def write_wav(path, samples):
    """Write (samples,) or (samples, channels) floats as 16-bit PCM, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with wave.open(str(path), "wb") as file:
        file.setparams((samples.size // len(samples), 2, SAMPLE_RATE, 0, "NONE", ""))
        file.writeframes((samples.clip(-1, 1) * 32767).astype("<i2").tobytes())
    return path


def synthesize_conversation(
    paths_by_speaker, seed, seconds=90, noise_db=25, room=False, microphone_change=False
):
    """Return a Conversation in which the speakers take turns, given a list of clips for each.

    A fifth of the turns overlap the previous one. `noise_db` is the signal-to-noise ratio, and
    `room` adds reverberation. With `microphone_change`, the second half of the first speaker's
    speech is 6 dB quieter and limited to the telephone band.
    """
    rng = np.random.default_rng(seed)
    speaker_count = len(paths_by_speaker)
    tracks = np.zeros((speaker_count, (seconds + 30) * SAMPLE_RATE), np.float32)
    turns = np.zeros(tracks.shape, bool)
    audible = np.zeros(tracks.shape, bool)
    gains = 10 ** (rng.uniform(-4, 4, speaker_count) / 20)
    unused_clips = [
        [load_clip(path) for path in rng.permutation(paths)] for paths in paths_by_speaker
    ]

    offset = SAMPLE_RATE
    speaker = rng.integers(speaker_count)
    while offset < seconds * SAMPLE_RATE and any(unused_clips):
        clips = unused_clips[speaker]
        if clips:
            turn = _pop_turn(clips, rng)
            span = slice(offset, offset + len(turn))
            tracks[speaker, span] += turn * gains[speaker]
            turns[speaker, span] = True
            audible[speaker, span] = is_audible(turn)
            gap_seconds = rng.uniform(-0.6, 0) if rng.random() < 0.2 else rng.uniform(0.15, 1.5)
            offset += len(turn) + int(gap_seconds * SAMPLE_RATE)
        elif speaker_count <= 2:
            break
        if rng.random() < 0.8 or not clips:
            speaker = (speaker + 1) % speaker_count

    if microphone_change:
        change_index = int(np.median(np.flatnonzero(turns[0])))
        band_pass = butter(2, (300, 3400), "bandpass", fs=SAMPLE_RATE, output="sos")
        tracks[0, change_index:] = sosfilt(band_pass, tracks[0, change_index:]) / 2
    samples = tracks[:, : offset + SAMPLE_RATE].sum(0)
    if room:
        samples = _add_reverberation(samples, rng)
    samples = _add_pink_noise(samples, noise_db, rng)
    return Conversation(np.float32(samples), turns[:, : len(samples)], audible[:, : len(samples)])


def _pop_turn(clips, rng):
    """Remove and return the last of `clips`, or only its start if it exceeds a random length."""
    turn = clips.pop()
    turn_length = int(rng.uniform(1.5, 9) * SAMPLE_RATE)
    if len(turn) > turn_length + SAMPLE_RATE:
        turn, remainder = np.split(turn, [turn_length])
        clips.append(remainder)
    return turn


def _add_reverberation(samples, rng):
    impulse_response = rng.normal(0, 0.02, 6400) * np.exp(-np.arange(6400) / 930)  # RT60 of 0.4 s
    return samples + fftconvolve(samples, impulse_response)[: len(samples)]


def _add_pink_noise(samples, snr_db, rng):
    spectrum = np.fft.rfft(rng.normal(size=len(samples)))
    noise = np.fft.irfft(spectrum / np.sqrt(np.arange(len(spectrum)) + 400), len(samples))
    return samples + noise * (_SPEECH_RMS * 10 ** (-snr_db / 20) / noise.std())


def score_turns(conversation, turns):
    """Return the seconds of audible speech that are (correct, selected, expected).

    These are the first speaker's within `turns`, any speaker's within `turns`, and the first
    speaker's in the whole `conversation`.
    """
    is_selected = np.zeros(len(conversation.samples), bool)
    for start, end in turns:
        is_selected[round(start * SAMPLE_RATE) : round(end * SAMPLE_RATE)] = True
    is_participant = conversation.audible[0]
    is_speech = conversation.audible.any(0)
    masks = (is_selected & is_participant, is_selected & is_speech, is_participant)
    return np.array([mask.sum() for mask in masks]) / SAMPLE_RATE


def read_turns(path, role="participant"):
    """Return the (start, end) seconds of `role`'s turns in an RTTM file, which may be absent."""
    if not path.exists():
        return []
    rows = map(str.split, path.read_text().splitlines())
    return [(float(row[3]), float(row[3]) + float(row[4])) for row in rows if row[7] == role]


def concatenate_clips(paths):
    return np.concatenate([np.pad(load_clip(path), SAMPLE_RATE // 4) for path in paths])


def sample_speaker_pairs(speech_directory, count, seed, emotions="NT"):
    """Yield `count` random SpeakerPairs.

    Both speakers are from one corpus, so EmoDB's share a room. Every other pair has the same sex,
    where it is known. `emotions` are EmoDB's codes: N is neutral, T sad, W angry and F happy.
    """
    rng = np.random.default_rng(seed)
    speakers = list_speakers(speech_directory)

    def list_clips(name):
        paths = speakers[name].clip_paths
        return [path for path in paths if not name.startswith("emodb") or path.stem[5] in emotions]

    for index in range(count):
        corpus = ("librispeech", "emodb", "speechocean")[index % 3]
        participant, *others = rng.permutation(
            [name for name in speakers if name.startswith(corpus)]
        )
        if index % 2 == 0:
            others = [name for name in others if speakers[name].sex == speakers[participant].sex]
        interviewer = others[0]
        interviewer_paths = list(rng.permutation(list_clips(interviewer)))
        yield SpeakerPair(
            name=f"{participant}_{interviewer}_{index}",
            participant_paths=list_clips(participant),
            interviewer_paths=interviewer_paths[2:],
            enrollment_paths=interviewer_paths[:2],
        )
