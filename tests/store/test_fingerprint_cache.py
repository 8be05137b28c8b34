"""The cache of file fingerprints."""

from unittest.mock import Mock

import pytest

from embedstore.audio.fingerprints import Fingerprint, get_stat_signature
from embedstore.audio.recordings import Recording
from embedstore.store import fingerprint_cache
from embedstore.store.fingerprint_cache import FingerprintCache
from helpers.files import write_file


@pytest.mark.parametrize(("has_store", "expected_call_count"), [(True, 1), (False, 2)])
def test_fingerprints_are_saved_only_with_a_store(
    store, corpus, monkeypatch, has_store, expected_call_count
):
    monkeypatch.setattr(fingerprint_cache, "is_signature_stable", lambda *_: True)
    recording = Recording(str(write_file(corpus / "a.wav", b"content")))
    fingerprint = Fingerprint(get_stat_signature(recording), "digest", 7)
    compute_fingerprint = Mock(return_value=fingerprint)
    for _ in range(2):
        cache = FingerprintCache(store if has_store else None)
        assert cache.get_or_compute([recording], compute_fingerprint) == {recording: fingerprint}
        cache.save_entries()
    assert compute_fingerprint.call_count == expected_call_count
    assert store.exists() == has_store
