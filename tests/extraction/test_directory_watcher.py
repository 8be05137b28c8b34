"""`extract` with `watch`."""

import json
import signal
import subprocess

import pytest

import embedstore
from embedstore.extraction import directory_watcher
from helpers.audio import encode_wav, make_noise, write_audio
from helpers.cli import CLI_COMMAND
from helpers.files import write_file
from helpers.polling import wait_until
from helpers.results import has_note


class ScriptedClock:
    """Replaces the `time` module. Each sleep takes one second, and runs one step of `script`."""

    def __init__(self, script):
        self._script = script
        self._seconds = 0

    def monotonic(self):
        return self._seconds

    def sleep(self, seconds):
        self._seconds += 1
        next(self._script)


def test_partially_written_files_are_not_stored(corpus, extract, store, monkeypatch):
    wav_bytes = encode_wav(make_noise(1))
    # A recorder writes a placeholder for the length, so truncation cannot be detected.
    unsized_wav_bytes = wav_bytes[:40] + b"\xff" * 4 + wav_bytes[44:]
    pass_count = 0
    original_extract_source = directory_watcher.extract_source

    def count_and_extract(*arguments, **options):
        nonlocal pass_count
        pass_count += 1
        return original_extract_source(*arguments, **options)

    def write_files_slowly():
        yield from range(5)
        for size in range(4000, 32_000, 4000):
            yield write_file(corpus / "s1/a.wav", unsized_wav_bytes[:size])
        write_file(corpus / "s1/a.wav", unsized_wav_bytes)
        write_file(corpus / "s2/b.wav", wav_bytes[:20_000])  # a stalled copy
        assert pass_count == 0
        yield from range(6)
        assert embedstore.open(store).segments["duration"].tolist() == [1]
        write_file(corpus / "s2/b.wav", encode_wav(make_noise(1, 1)))
        yield from range(6)
        raise KeyboardInterrupt

    monkeypatch.setattr(directory_watcher, "time", ScriptedClock(write_files_slowly()))
    monkeypatch.setattr(directory_watcher, "extract_source", count_and_extract)
    result = extract(corpus, pattern="{speaker}/*", watch=True)
    assert result["encoded"] == 2
    assert result["segments"] == 2
    assert result["skipped"] == []
    assert pass_count == 2
    assert has_note(result, "b.wav: truncated")


def test_stopping_before_any_file_arrives_returns_zero_counts(corpus, extract, monkeypatch):
    def stop_after_one_poll():
        yield
        raise KeyboardInterrupt

    monkeypatch.setattr(directory_watcher, "time", ScriptedClock(stop_after_one_poll()))
    result = extract(corpus, watch=True)
    assert result["segments"] == 0
    assert result["encoded"] == 0
    assert "source" not in result


@pytest.mark.slow
def test_command_prints_its_result_on_sigterm(corpus, store, tiny_model):
    command = [*CLI_COMMAND, "extract", corpus, store, "--model", tiny_model, "--watch", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        write_audio(corpus / "a.wav", make_noise(1))
        wait_until(lambda: b"in the store" in process.stderr.readline())
        process.send_signal(signal.SIGTERM)
        assert json.loads(process.communicate()[0])["encoded"] == 1
