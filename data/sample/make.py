"""Make the synthetic sample: twelve espeak-ng voices, each in two speaking styles.

Needs espeak-ng and ffmpeg on the PATH. Run it from anywhere; it writes beside itself.
"""

import csv
import random
import subprocess
from pathlib import Path

OUTPUT_DIRECTORY = Path(__file__).parent
VOICES = ["m1", "f1", "m2", "f2", "m3", "f3", "m4", "f4", "m5", "f5", "m7", "Annie"]
# Words a minute, and the change to the voice's own pitch.
STYLES = {"brisk": (190, 10), "slow": (135, -10)}
SENTENCES = [
    "The kettle boiled over.",
    "We walked to the old mill.",
    "Her bicycle needs a chain.",
    "Rain fell all afternoon.",
    "Please shut the garden gate.",
    "I lost my yellow scarf.",
    "The bus was late again.",
    "They painted the fence blue.",
]


def main():
    rng = random.Random(0)
    rows = [("path", "speaker", "style")]
    for number, voice in enumerate(VOICES, 1):
        speaker = f"s{number:02}"
        pitch = rng.randint(35, 65)
        for take, sentence in enumerate(rng.sample(SENTENCES, 6)):
            style = list(STYLES)[take % 2]
            speed, shift = STYLES[style]
            path = Path(speaker, f"{style}_{take // 2 + 1}.ogg")
            (OUTPUT_DIRECTORY / speaker).mkdir(exist_ok=True)
            espeak_command = [
                "espeak-ng",
                "--stdout",
                "-v",
                f"en+{voice}",
                "-p",
                str(pitch + shift),
            ]
            espeak_command += ["-s", str(speed + rng.randint(-15, 15)), sentence]
            wav = subprocess.run(espeak_command, capture_output=True, check=True).stdout
            ffmpeg_command = [
                "ffmpeg",
                "-v",
                "error",
                "-y",
                "-i",
                "-",
                "-ar",
                "16000",
                "-c:a",
                "libopus",
            ]
            ffmpeg_command += ["-b:a", "32k", "-fflags", "+bitexact", str(OUTPUT_DIRECTORY / path)]
            subprocess.run(ffmpeg_command, input=wav, check=True)
            rows.append((path.as_posix(), speaker, style))
    with (OUTPUT_DIRECTORY / "manifest.csv").open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


if __name__ == "__main__":
    main()
