"""Compare a store with an in-memory model over random sequences of commands."""

import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import embedstore
from helpers.audio import make_noise, write_audio
from helpers.files import write_file

FILE_NUMBERS = st.integers(0, 5)
FORMATS = st.sampled_from(["zarr", "hdf5"])


class ExpectedRow(NamedTuple):
    audio_seed: int
    label: int


def get_speaker(file_number):
    return f"s{file_number % 3}"


class StoreMachine(RuleBasedStateMachine):
    def __init__(self, model, vectors_by_seed):
        super().__init__()
        self.model = model
        self.vectors_by_seed = vectors_by_seed  # the first vector seen, shared by all examples
        self.directory = Path(tempfile.mkdtemp())
        self.store = self.directory / "store"
        self.expected_rows = {}  # by file number
        self.corrected_labels = {}  # by file number; they outlast a row's absence
        self.forgotten_speakers = set()

    def teardown(self):
        shutil.rmtree(self.directory)

    @rule(takes=st.dictionaries(FILE_NUMBERS, st.integers(0, 1), min_size=1), format=FORMATS)
    def extract_files(self, takes, format):
        lines = ["path,speaker,y"]
        expected_rows = {}
        for number, take in takes.items():
            audio_seed = 2 * number + take
            write_audio(self.directory / f"{number}.wav", make_noise(0.05, audio_seed))
            lines.append(f"{number}.wav,{get_speaker(number)},0")
            if get_speaker(number) not in self.forgotten_speakers:
                label = self.corrected_labels.get(number, 0)
                expected_rows[number] = ExpectedRow(audio_seed, label)
        manifest = write_file(self.directory / "m.csv", "\n".join(lines))
        embedstore.extract(manifest, self.store, model=self.model, format=format, prune=True)
        self.expected_rows = expected_rows

    @precondition(lambda self: self.expected_rows)
    @rule(data=st.data(), label=st.integers(1, 3))
    def label_file(self, data, label):
        number = data.draw(st.sampled_from(sorted(self.expected_rows)))
        table = write_file(self.directory / "l.csv", f"path,y\n{number}.wav,{label}")
        embedstore.label(self.store, table)
        self.corrected_labels[number] = label
        self.expected_rows[number] = self.expected_rows[number]._replace(label=label)

    @precondition(lambda self: self.expected_rows)
    @rule(format=FORMATS)
    def compact_store(self, format):
        embedstore.compact(self.store, format=format)

    @precondition(lambda self: self.expected_rows)
    @rule()
    def forget_speaker(self):
        speaker = get_speaker(min(self.expected_rows))
        embedstore.forget(self.store, speaker=speaker, yes=True)
        self.forgotten_speakers.add(speaker)
        self.expected_rows = {
            number: row
            for number, row in self.expected_rows.items()
            if get_speaker(number) != speaker
        }

    @precondition(lambda self: self.expected_rows)
    @rule()
    def delete_part_and_repair(self):
        paths = self.store.glob("features/[!s]*/parts/*")
        part_path = min(path for path in paths if path.suffix != ".ok")
        if part_path.is_dir():
            shutil.rmtree(part_path)
        else:
            part_path.unlink()
        assert embedstore.verify(self.store, repair=True)["repaired"]

    @precondition(lambda self: self.store.exists())
    @invariant()
    def check_store_matches_model(self):
        snapshot = embedstore.open(self.store)
        labels = [(int(Path(row.path).stem), row.y) for row in snapshot.segments.itertuples()]
        assert labels == [(number, row.label) for number, row in self.expected_rows.items()]
        for position, row in enumerate(self.expected_rows.values()):
            vector = snapshot.features().pooled(1, "mean", [position])
            expected_vector = self.vectors_by_seed.setdefault(row.audio_seed, vector)
            np.testing.assert_allclose(vector, expected_vector, atol=1e-4)
        assert embedstore.verify(self.store)["ok"]


@pytest.mark.slow
def test_store_matches_an_in_memory_model(tiny_model):
    vectors_by_seed = {}
    run_state_machine_as_test(
        lambda: StoreMachine(tiny_model, vectors_by_seed),
        settings=settings(max_examples=10, stateful_step_count=12),
    )
