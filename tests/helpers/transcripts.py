"""A synthetic study whose class is in the words, and not in the audio."""

import pandas as pd

from helpers.audio import make_noise, write_audio

TEXTS_BY_MOOD = {
    "low": "I feel hopeless and exhausted, said zebrafish {}",
    "fine": "We had a wonderful holiday at the beach, said zebrafish {}",
}
SENSITIVE_WORD = b"zebrafish"


def write_transcribed_study(directory, speaker_count=2):
    """Write each speaker's clip for each mood, and one without words. Return the manifest."""
    rows = [
        (f"s{speaker}", mood, text.format(speaker))
        for speaker in range(speaker_count)
        for mood, text in TEXTS_BY_MOOD.items()
    ]
    table = pd.DataFrame([*rows, ("s0", "low", "[noise]")], columns=["speaker", "mood", "text"])
    table["path"] = [
        str(write_audio(directory / f"{index}.wav", make_noise(0.2, index)))
        for index in table.index
    ]
    table.to_csv(directory / "manifest.csv", index=False)
    return directory / "manifest.csv"


def replace_in_file(path, old, new):
    path.write_text(path.read_text().replace(old, new))
