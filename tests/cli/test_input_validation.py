"""Out-of-range numbers and invalid text are rejected with a clear error."""

import click
import pytest

import embedstore
from embedstore import EmbedstoreError
from embedstore.cli import main
from helpers.audio import encode_wav, make_noise
from helpers.cli import run_cli
from helpers.service import serve_store


def iter_invalid_numeric_options():
    for command in ("extract", "sweep", "finetune", "similar", "serve"):
        for option in main.commands[command].params:
            if option.type is click.INT:
                yield command, option.opts[-1], ["-7", "9" * 30]
            elif option.type is click.FLOAT:
                yield command, option.opts[-1], ["-7", "1e308", "inf", "nan"]
    for name in ("--folds", "--layers"):
        yield "sweep", name, ["9" * 5000, "9" * 400 + ":1:1", "0-" + "9" * 30, "\u00b2"]
    yield "extract", "--frames", ["9" * 5000]
    yield "extract", "--pattern", ["{speaker:" + "9" * 30 + "}"]
    yield "finetune", "--depth", ["9" * 5000]
    yield "finetune", "--device", ["cuda:" + "9" * 5000]


@pytest.mark.parametrize(
    ("command", "option", "values"), [*iter_invalid_numeric_options()], ids=lambda value: value[:20]
)
def test_out_of_range_numbers_are_usage_errors(tone_study_directory, command, option, values):
    store = tone_study_directory / "s"
    if command == "extract":
        arguments = [tone_study_directory / "audio", store]
        if option == "--hop":
            arguments += ["--window", "1"]
    elif command == "similar":
        arguments = [store, "--evaluate"] if option == "--seed" else [store, "--speaker", "s0"]
    elif command == "serve":
        arguments = [store, "--port", "0"]
    else:
        arguments = [store, "--target", "kind"]
    for value in values:
        assert run_cli(command, *arguments, f"{option}={value}").exit_code == 2, value[:30]


def test_a_nul_in_an_id_is_rejected_by_every_interface(tone_study_directory, tmp_path):
    store = tone_study_directory / "s"
    for call in (
        lambda: embedstore.extract(tone_study_directory / "audio", store, speaker_prefix="a\0"),
        lambda: embedstore.extract(tone_study_directory / "audio", store, name="a\0"),
        lambda: embedstore.forget(store, speaker="a\0"),
        lambda: embedstore.similar(store, speaker="a\0"),
        lambda: embedstore.similar(store, segment="a\0"),
        lambda: embedstore.remove(store, run="a\0"),
        lambda: embedstore.runs(store, ["a\0"]),
        lambda: embedstore.open("a\0"),
    ):
        with pytest.raises(EmbedstoreError):
            call()
    with serve_store(store, writable=True) as client:
        for route in ("/segments?speaker=a%00", "/segments?speaker=a&label=x=%00"):
            assert client.post(route, content=encode_wav(make_noise(0.2))).status_code == 422
        assert client.get("/features?id=a%00").status_code == 404
        assert client.post("/embed?window=1e308", content=b"x").status_code == 422
