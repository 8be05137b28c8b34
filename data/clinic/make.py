"""Make the synthetic clinic: interviews of espeak-ng voices, and a table of their visits.

Needs espeak-ng on the PATH. Run it from anywhere; it writes beside itself.
"""

import csv
import subprocess
from pathlib import Path

import av
import numpy as np
from scipy.signal import resample_poly

OUTPUT_DIRECTORY = Path(__file__).parent
SAMPLE_RATE = 16_000
INTERVIEWER = ("klatt2", 25, 170)  # voice, pitch, and words a minute
VOICES = "f1 m2 f2 m3 f3 m4 f4 m6 f5 m7 Annie Andy linda steph belinda".split()  # noqa: SIM905
QUESTIONS = [
    "Thank you for coming in today. How has your week been so far?",
    "Could you tell me a little about how you have been sleeping?",
    "And what did you do over the weekend, if I may ask?",
    "Is there anything else that you would like to talk about?",
]
ANSWERS = [
    "I went to the market on Tuesday, and then I cooked some soup for my neighbour.",
    "Mostly I stayed at home, because the roof was being mended and it kept raining.",
    "My sister rang in the evening, and we talked about the garden for an hour.",
    "I usually wake before the alarm, and then I listen to the radio for a while.",
    "We took the early train to the coast, and walked along the harbour wall.",
    "The office has moved again, so I have had to find another bus to get there.",
]


def synthesize_speech(text, voice, pitch, speed):
    command = ["espeak-ng", "--stdout", "-v", f"en+{voice}", "-p", str(pitch), "-s", str(speed)]
    wav_bytes = subprocess.run([*command, text], capture_output=True, check=True).stdout
    waveform = resample_poly(
        np.frombuffer(wav_bytes[44:], "<i2").astype(float), SAMPLE_RATE, 22_050
    )
    return waveform * 0.08 / waveform.std()


def write_recording(path, turns, rng):
    """Write `turns` as Opus, with random pauses between them and a random noise level."""
    waveform = np.concatenate(
        [np.pad(turn, (int(rng.uniform(0.6, 1) * SAMPLE_RATE), 0)) for turn in turns]
    )
    waveform = np.pad(waveform, (0, SAMPLE_RATE)) + rng.normal(
        0, rng.uniform(3e-4, 1e-3), len(waveform) + SAMPLE_RATE
    )
    (OUTPUT_DIRECTORY / path).parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(OUTPUT_DIRECTORY / path), "w", options={"fflags": "+bitexact"}) as file:
        stream = file.add_stream("libopus", SAMPLE_RATE, layout="mono")
        stream.codec_context.bit_rate = 14_000
        frame = av.AudioFrame.from_ndarray(np.float32(waveform)[None], "flt", "mono")
        frame.rate = SAMPLE_RATE
        file.mux(stream.encode(frame) + stream.encode())


def write_interview(path, voice, score, rng):
    """Write one interview, in which the speaking rate falls as the synthetic `score` rises."""
    speed = round(205 - 4 * score + rng.normal(0, 5))
    turns = []
    for question, answer in zip(QUESTIONS[:3], rng.permutation(ANSWERS), strict=False):
        turns += [
            synthesize_speech(question, *INTERVIEWER),
            synthesize_speech(answer, voice, 55, speed),
        ]
    write_recording(path, turns, rng)


def main():
    rng = np.random.default_rng(0)
    rows = [("record_id", "visit", "phq9", "age")]
    write_recording(
        "interviewer.ogg", [synthesize_speech(text, *INTERVIEWER) for text in QUESTIONS], rng
    )
    for number, voice in enumerate(VOICES[:-1], 1):
        mean_score = (4, 9, 16)[number % 3]
        age = rng.integers(20, 70)
        for visit in (1, 2):
            score = int(np.clip(mean_score + rng.normal(0, 4), 0, 27))
            write_interview(f"interviews/p{number:02}/visit{visit}.ogg", voice, score, rng)
            rows.append((f"p{number:02}", visit, score, age))
    write_interview("new/p15/visit1.ogg", VOICES[-1], 19, rng)
    with (OUTPUT_DIRECTORY / "visits.csv").open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


if __name__ == "__main__":
    main()
