"""Stores that version 0.1.0 wrote, which did not correct gaps in timestamps."""

import shutil

import embedstore
from embedstore.audio import decoding
from embedstore.extraction import sources
from helpers.files import write_file
from helpers.media import make_stepped_tone, write_container
from helpers.results import has_note


def patch_legacy_timestamps(patch):
    """Compute digests and source records as version 0.1.0 did."""
    original_probe = decoding.probe_audio
    original_build_record = sources.build_source_record

    def probe_without_suffix(*arguments):
        return original_probe(*arguments)._replace(digest_suffix="")

    def build_record_without_clock(**fields):
        record = original_build_record(**fields)
        del record["clock"]
        return record

    patch.setattr(decoding, "probe_audio", probe_without_suffix)
    patch.setattr(sources, "build_source_record", build_record_without_clock)


def test_recordings_with_timestamp_gaps_are_encoded_again(
    corpus, extract, store, read_column, monkeypatch
):
    for name, interval in (("gap", (1, 2)), ("gone", (1, 1.5)), ("intact", (0, 0))):
        path = corpus / f"{name}.webm"
        write_container(path, "libopus", make_stepped_tone(4), dropped_interval=interval)
    with monkeypatch.context() as patch:
        patch_legacy_timestamps(patch)
        extract(corpus)
        shutil.rmtree(store / "cache", ignore_errors=True)
    embedstore.label(store, write_file(corpus / "l.csv", "path,phq\ngap.webm,7"))
    original_ids = read_column("id")
    original_keys = read_column("key")
    (corpus / "gone.webm").unlink()

    result = extract(corpus)
    assert result["encoded"] == 1
    assert has_note(result, "wrong timing: 'gap.webm'")
    assert has_note(result, "gone or unreadable: 'gone.webm'")
    assert read_column("id") == original_ids
    assert read_column("phq") == [7, "-", "-"]
    assert read_column("key")[0] != original_keys[0]
    assert read_column("key")[1:] == original_keys[1:]

    second_result = extract(corpus)
    assert second_result["encoded"] == 0
    assert not has_note(second_result, "cannot be checked")
