"""Search on synthetic vectors."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from synthetic import write_store

import embedstore
from embedstore import SourceError, UsageError
from embedstore.embedding.arrays import normalize_l2
from embedstore.search import index, knn, voiceprint
from embedstore.search.neighbours import Neighbours
from helpers.audio import make_noise, write_audio
from helpers.cli import run_cli
from helpers.files import write_file


def make_speaker_store(path, speaker_count=20, clips_per_speaker=6, dim=32, has_duplicate=True):
    """Write a store in which each clip is its speaker's vector plus much larger content variation.

    The variation has rank 3. If `has_duplicate`, speakers 0 and 1 have the same vector.
    """
    rng = np.random.default_rng(0)
    speakers = np.arange(speaker_count * clips_per_speaker) // clips_per_speaker
    speaker_vectors = rng.normal(size=(speaker_count, 5, 3, dim))
    if has_duplicate:
        speaker_vectors[1] = speaker_vectors[0]
    content = rng.normal(size=(len(speakers), 3)) @ rng.normal(size=(3, 5 * 3 * dim)) * 2
    vectors = speaker_vectors[speakers] + content.reshape(-1, 5, 3, dim)
    vectors += rng.normal(0, 0.3, vectors.shape)
    labels = {
        "speaker": speakers,
        "sex": np.array(["f", "m"])[speakers % 2],
        "take": np.arange(len(speakers)) % clips_per_speaker,
    }
    return write_store(path, pd.DataFrame(labels), np.float32(vectors))


def get_speaker_ids(result):
    return [neighbour["speaker"] for neighbour in result["neighbours"]]


def get_duplicate_pairs(result):
    return [pair["speakers"] for pair in result["duplicates"]]


def parse_row(segment):
    """Return the row number in the id of a synthetic `segment`."""
    return int(segment["id"].partition("/")[2])


def test_neighbours_have_labels_and_closest_segments(store):
    make_speaker_store(store)
    result = json.loads(run_cli("similar", store, "--speaker", "0", "-k", 30, "--json").stdout)
    assert sorted(get_speaker_ids(result), key=int) == list(map(str, range(1, 20)))
    nearest, second_nearest = result["neighbours"][:2]
    assert nearest["speaker"] == "1"
    assert nearest["labels"] == {"sex": "m"}
    assert nearest["segments"] == 6
    assert nearest["score"] > 0.9
    assert second_nearest["score"] < 0.9
    assert all(6 <= parse_row(segment) < 12 for segment in nearest["closest"])


def test_segment_search_excludes_the_query_speaker(store):
    make_speaker_store(store)
    result = embedstore.similar(store, segment="synthetic/2", segments=True, k=6)
    assert set(get_speaker_ids(result)) == {"1"}


def test_segment_neighbours_have_plain_integer_labels(store):
    make_speaker_store(store)
    (nearest,) = embedstore.similar(store, speaker="0", segments=True, k=1)["neighbours"]
    assert type(nearest["labels"]["take"]) is int


def test_filter_restricts_speakers_and_their_closest_segments(store):
    make_speaker_store(store)
    result = embedstore.similar(store, speaker="0", where="sex == f and take == 2", k=30)
    assert [len(neighbour["closest"]) for neighbour in result["neighbours"]] == [1] * 9
    command = run_cli("similar", store, "--speaker", "0", "--where", "speaker == 0")
    assert "no other candidate" in command.stdout


def test_single_layer_scores_are_untransformed_cosines(store):
    vectors = normalize_l2(embedstore.open(make_speaker_store(store)).features().pooled(4))
    result = embedstore.similar(store, segment="synthetic/0", segments=True, layer=-1)
    scores = [neighbour["score"] for neighbour in result["neighbours"]]
    expected_scores = np.sort(vectors[6:] @ vectors[0])[::-1][:5]
    np.testing.assert_allclose(scores, expected_scores, rtol=1e-5)


def test_whitening_outperforms_a_single_layer_on_held_out_speakers(store, monkeypatch):
    make_speaker_store(store, has_duplicate=False)
    fitted_rows = []
    scored_rows = []
    original_fit = voiceprint.fit_voiceprint_transform
    original_compute = voiceprint.VoiceprintTransform.compute_voiceprints

    def record_and_fit(features, rows, *arguments):
        fitted_rows.append(rows)
        return original_fit(features, rows, *arguments)

    def record_and_compute(transform, features, rows):
        scored_rows.append(rows)
        return original_compute(transform, features, rows)

    monkeypatch.setattr(voiceprint, "fit_voiceprint_transform", record_and_fit)
    monkeypatch.setattr(voiceprint.VoiceprintTransform, "compute_voiceprints", record_and_compute)
    whitened = embedstore.similar(store, evaluate=True)
    single_layer = embedstore.similar(store, evaluate=True, layer=1)
    assert whitened["top1"] == 1
    assert whitened["clips"] == 120
    assert whitened["eer"] < 0.01
    assert single_layer["eer"] > 0.2
    assert set(fitted_rows[0] // 6).isdisjoint(scored_rows[0] // 6)


def test_duplicate_ids_are_found(store, tmp_path):
    result = embedstore.similar(make_speaker_store(store), duplicates=True)
    assert get_duplicate_pairs(result) == [["0", "1"]]
    distinct_store = make_speaker_store(tmp_path / "distinct", has_duplicate=False)
    assert "No two ids" in run_cli("similar", distinct_store, "--duplicates").stdout


def test_duplicate_ids_with_one_clip_each_are_found(store, tmp_path):
    shape = {"speaker_count": 40, "clips_per_speaker": 1, "dim": 128}
    result = embedstore.similar(make_speaker_store(store, **shape), duplicates=True)
    assert get_duplicate_pairs(result) == [["0", "1"]]
    distinct_store = make_speaker_store(tmp_path / "distinct", **shape, has_duplicate=False)
    assert "cannot rule out" in run_cli("similar", distinct_store, "--duplicates").stdout


@pytest.mark.parametrize(
    ("speaker_count", "clips_per_speaker"), [(1, 1), (2, 1), (3, 1), (3, 4), (12, 1)]
)
def test_very_small_stores_can_be_searched_but_not_evaluated(
    store, speaker_count, clips_per_speaker
):
    rng = np.random.default_rng(0)
    speakers = np.arange(speaker_count * clips_per_speaker) // clips_per_speaker
    speaker_vectors = rng.normal(size=(speaker_count, 5, 3, 64))
    speaker_vectors[-1] = speaker_vectors[0] + 0.3 * speaker_vectors[-1]
    vectors = speaker_vectors[speakers] + rng.normal(0, 0.1, speaker_vectors[speakers].shape)
    write_store(store, pd.DataFrame({"speaker": speakers}), np.float32(vectors))
    result = json.loads(run_cli("similar", store, "--speaker", "0", "--json").stdout)
    expected_nearest = [str(speaker_count - 1)] if speaker_count > 1 else []
    assert get_speaker_ids(result)[:1] == expected_nearest
    assert run_cli("similar", store, "--duplicates").exit_code == 0
    assert run_cli("similar", store, "--evaluate").exit_code == 2


def test_index_is_cached_and_rebuilt_when_stale_or_corrupt(store, tmp_path, monkeypatch):
    make_speaker_store(store)
    first_result = embedstore.similar(store, speaker="0")
    with monkeypatch.context() as patch:
        patch.setattr(voiceprint, "fit_voiceprint_transform", None)
        assert embedstore.similar(store, speaker="0") == first_result
        embedstore.label(store, write_file(tmp_path / "l.csv", "speaker,sex\n1,x"))
        assert embedstore.similar(store, speaker="0")["neighbours"][0]["labels"] == {"sex": "x"}

    (vectors_path,) = store.glob("cache/search/*/*/vectors")
    vectors_path.write_bytes(bytes(vectors_path.stat().st_size))
    assert get_speaker_ids(embedstore.similar(store, speaker="0")) == get_speaker_ids(first_result)

    merged_speakers = "path,speaker\n" + "\n".join(f"{row},0" for row in range(6, 12))
    embedstore.label(store, write_file(tmp_path / "l.csv", merged_speakers))
    assert "1" not in get_speaker_ids(embedstore.similar(store, speaker="0", k=30))
    assert len(list(store.glob("cache/search/*/*.index"))) == 1


@pytest.mark.slow
def test_large_store_uses_quantized_codes_and_searches_added_rows(store, monkeypatch):
    monkeypatch.setattr(knn, "MAX_EXACT_SEARCH_ELEMENTS", 10_000)
    monkeypatch.setattr(voiceprint, "_MAX_UNREDUCED_ELEMENTS", 10_000)
    monkeypatch.setattr(index, "_MAX_ALWAYS_REBUILT_ROWS", 100)
    make_speaker_store(store, speaker_count=500, clips_per_speaker=8, dim=200)
    snapshot = embedstore.open(store)
    features = snapshot.features()
    searcher = Neighbours(snapshot, features)
    assert list(store.glob("cache/search/*/*/codes.npy"))
    vectors = searcher.index.get_vectors(np.arange(4000))
    speakers = np.arange(4000) // 8
    recalls = []
    for row in range(0, 4000, 100):
        is_candidate = (speakers % 2 == 1) & (speakers != speakers[row])
        expected_rows = np.argsort(-np.where(is_candidate, vectors @ vectors[row], -np.inf))[:10]
        neighbours = searcher.search_by_segment(
            f"synthetic/{row}", k=10, segments=True, where="sex == m"
        )
        recalls.append(np.isin(list(map(parse_row, neighbours)), expected_rows).mean())
    assert np.mean(recalls) >= 0.95

    # Add a copy of a clip of speaker 10, which must be found without refitting.
    monkeypatch.setattr(voiceprint, "fit_voiceprint_transform", None)
    copied_vectors = [
        [features.pooled(layer, statistic, [80])[0] for statistic in ("mean", "std", "max")]
        for layer in range(5)
    ]
    added_segment = pd.DataFrame({"speaker": ["new"], "key": [9999]})
    write_store(store, added_segment, np.array([copied_vectors]), first_position=9999)
    assert get_speaker_ids(embedstore.similar(store, speaker="10"))[0] == "new"
    assert get_speaker_ids(embedstore.similar(store, speaker="10", segments=True))[0] == "new"


def test_audio_search_imports_torch_only_for_unstored_audio(corpus, extract, store, tmp_path):
    for speaker in range(4):
        write_audio(corpus / f"s{speaker}/a.wav", make_noise(2.5, seed=speaker))
    extract(corpus, pattern="{speaker}/*", context=1)
    # The padding changes the file's digest, but not its samples.
    query_path = write_file(tmp_path / "query.wav", (corpus / "s2/a.wav").read_bytes() + b"\0\0")
    (nearest,) = embedstore.similar(store, audio=query_path, k=1)["neighbours"]
    assert nearest["speaker"] == "s2"
    assert nearest["score"] == pytest.approx(1, abs=1e-3)
    with pytest.raises(SourceError, match="silent"):
        embedstore.similar(store, audio=write_file(tmp_path / "silent.wav", make_noise(1) * 0))
    with pytest.raises(UsageError, match="no speaker 's9'"):
        embedstore.similar(store, speaker="s9")
    script = f"""import sys, embedstore
embedstore.similar({str(store)!r}, speaker="s0")
embedstore.similar({str(store)!r}, audio={str(corpus / "s1/a.wav")!r})
sys.exit("torch" in sys.modules)"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("vowel_strength", [0, 5])
def test_threshold_for_similar_voices_follows_the_scores_of_different_speakers(
    store, vowel_strength
):
    """Voices vary in few dimensions, and two different vowels make a speaker's clips dissimilar."""
    rng = np.random.default_rng(0)
    speakers = np.arange(200) // 2
    voices = rng.normal(size=(100, 4))[speakers] + rng.normal(0, 0.3, (200, 4))
    vowels = np.resize([vowel_strength, -vowel_strength], 200)
    vectors = np.c_[voices, vowels] @ rng.normal(size=(5, 5 * 3 * 16))
    write_store(
        store, pd.DataFrame({"speaker": speakers}), np.float32(vectors).reshape(-1, 5, 3, 16)
    )
    assert len(embedstore.similar(store, duplicates=True, layer=1)["duplicates"]) <= 2
