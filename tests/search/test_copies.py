"""The same audio is recognised under another id, and silence, beeps and prompts are not."""

import shutil
from itertools import chain, combinations
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from copies import FORMATS, read_waveform, write_copy
from synthetic import write_store

import embedstore
from embedstore import workers
from embedstore.audio import decoding
from embedstore.search.copies import clip_tasks, shared_audio
from embedstore.search.copies.hamming import find_similar_codes
from embedstore.search.copies.shared_audio import find_shared_audio
from helpers.audio import SAMPLE_RATE, make_noise, make_tone, make_vowel, write_audio

COPY_REASON = "a copy of the same audio"


def make_take(seed, seconds=2):
    """Return a synthetic sustained vowel. All takes have the same mean pitch and formants."""
    return make_vowel(seconds, 150, seed) + make_noise(seconds, seed, amplitude=0.002)


def find_reasons(store_path):
    store = embedstore.open(store_path)
    return find_shared_audio(store, np.ones(len(store.segments), bool)).reasons


@pytest.fixture
def extract_clips(corpus, extract):
    """A function that extracts (speaker, waveform) pairs as WAV files, under a source name."""

    def write_and_extract(clips, name="clips", **options):
        for index, (speaker, waveform) in enumerate(clips):
            write_audio(corpus / name / f"{speaker}/{index}.wav", waveform)
        extract(corpus / name, pattern="{speaker}/*", model="mfcc", **options)

    return write_and_extract


@pytest.mark.slow
def test_trimmed_copies_of_real_audio_are_found_in_each_format(
    real_data_directory, corpus, extract, store
):
    speech = real_data_directory / "speech"
    sentence_takes = sorted(speech.glob("emodb/audio/*a01N*"))[:5]
    paths = [*sorted(speech.glob("als/ALS/*"))[:5], *sentence_takes]
    format_names = [name for name in FORMATS if "12 kbit" not in name] * 2
    copy_paths = [
        write_copy(corpus / str(index), 0.3 * read_waveform(path)[3001:-2000], format_name)
        for index, (path, format_name) in enumerate(zip(paths, format_names, strict=True))
    ]
    speakers = [f"{kind}{index}" for kind in "ab" for index in range(10)]
    extract(pd.DataFrame({"path": paths + copy_paths, "speaker": speakers}), model="mfcc")
    assert find_reasons(store) == {(f"a{index}", f"b{index}"): COPY_REASON for index in range(10)}


def test_takes_of_one_vowel_are_not_copies_but_windows_of_one_are(extract_clips, store):
    extract_clips([(f"p{seed}", make_take(seed)) for seed in range(4)])
    extract_clips([("twin", -0.5 * make_take(2)[5000:])], "windows", window=0.5)
    assert find_reasons(store) == {("p2", "twin"): COPY_REASON}


def test_copy_with_a_cut_is_found(extract_clips, store):
    waveform = make_take(0, 6)
    extract_clips([("a", waveform), ("b", np.delete(waveform, slice(40_000, 55_000)))])
    assert list(find_reasons(store)) == [("a", "b")]


def test_prompt_links_no_ids_and_hides_no_copy(extract_clips, store):
    prompt = make_take(99, 5)
    clips = [(f"p{seed}", np.r_[prompt, make_take(seed, 1.5)]) for seed in range(5)]
    extract_clips([*clips, ("no-answer", 0.9 * prompt), ("twin", 0.5 * clips[1][1])])
    assert list(find_reasons(store)) == [("p1", "twin")]


@pytest.mark.slow
def test_pool_of_prompts_links_no_ids_and_hides_no_copy_with_cuts(
    extract_clips, store, monkeypatch
):
    monkeypatch.setattr(shared_audio, "_MIN_MATCHED_SECONDS", 1)
    # Each pair of four interviews has a prompt of its own.
    prompts = {pair: make_take(100 + i, 2) for i, pair in enumerate(combinations(range(4), 2))}
    clips = []
    for index in range(4):
        answers = [make_take(10 * index + turn, 4 + index / 4) for turn in range(3)]
        questions = [prompt for pair, prompt in prompts.items() if index in pair]
        clips.append(
            (f"p{index}", np.concatenate(list(chain(*zip(questions, answers, strict=True)))))
        )
    cut_copy = np.r_[
        clips[0][1][2 * SAMPLE_RATE : 6 * SAMPLE_RATE],
        clips[0][1][8 * SAMPLE_RATE : 12 * SAMPLE_RATE],
        make_take(99, 9),
    ]
    extract_clips([*clips, ("twin", cut_copy)])
    assert list(find_reasons(store)) == [("p0", "twin")]


def test_silence_and_a_common_beep_link_no_ids(extract_clips, store):
    beep = make_tone(1, 1000) * np.hanning(SAMPLE_RATE) + make_noise(1, 99, amplitude=0.01)
    clips = [(f"p{seed}", make_take(seed, 1)) for seed in range(6)]
    clips += [(f"p{seed}", beep * (1 - seed // 4 / 2)) for seed in range(6)]
    clips += [(f"p{seed}", np.zeros(SAMPLE_RATE)) for seed in range(2)]
    extract_clips(clips)
    assert find_reasons(store) == {}


def test_shared_comfort_noise_links_no_ids_and_hides_no_copy(extract_clips, store):
    noise = make_noise(12, 99, amplitude=3e-4)
    clips = [(f"p{seed}", np.r_[make_take(seed, 1 + seed), noise]) for seed in range(2)]
    extract_clips([*clips, ("twin", 0.9 * clips[0][1])])
    assert list(find_reasons(store)) == [("p0", "twin")]


def test_constant_silence_after_a_shared_sound_links_no_ids_and_hides_no_copy(extract_clips, store):
    prefix = np.r_[make_take(99, 1), np.full(12 * SAMPLE_RATE, 2**-12)]
    clips = [(f"p{seed}", np.r_[prefix, make_take(seed)]) for seed in range(2)]
    extract_clips([*clips, ("twin", 0.9 * clips[0][1])])
    assert list(find_reasons(store)) == [("p0", "twin")]


def test_ids_with_nothing_but_the_same_audio_are_all_linked(extract_clips, store):
    extract_clips([(f"p{index}", make_take(0, 1) * (1 - index / 10)) for index in range(5)])
    assert len(find_reasons(store)) == 10


def test_copies_of_an_interview_link_each_speaker_only_with_the_same_turns(corpus, extract, store):
    waveform = make_take(0, 4)
    first_path = write_audio(corpus / "first.wav", waveform)
    second_path = write_audio(corpus / "second.wav", waveform[SAMPLE_RATE // 2 :])
    turns = [
        (first_path, "doctor", 0, 2),
        (first_path, "patient", 2, 4),
        (second_path, "doctor2", 0, 1.6),
        (second_path, "patient2", 1.6, 3.5),
    ]
    extract(pd.DataFrame(turns, columns=["path", "speaker", "start", "end"]), model="mfcc")
    assert list(find_reasons(store)) == [("doctor", "doctor2"), ("patient", "patient2")]


def test_stored_audio_is_compared_when_its_file_has_gone(extract_clips, corpus, store):
    extract_clips([("a", make_take(0)), ("b", make_take(0)[4000:])], keep_audio=True)
    shutil.rmtree(corpus)
    assert find_reasons(store) == {("a", "b"): COPY_REASON}


def test_vectors_are_compared_when_the_audio_has_gone(extract_clips, corpus, store):
    clips = [(f"p{seed}", make_take(seed, 0.5)) for seed in range(12)]
    extract_clips([*clips, ("twin", np.r_[clips[3][1], 0])])
    shutil.rmtree(corpus)
    assert find_reasons(store) == {("p3", "twin"): "nearly identical features"}


@pytest.mark.parametrize("dim", [1, 3, 6])
@pytest.mark.parametrize("is_discrete", [False, True])
def test_vectors_of_few_features_do_not_match_by_chance(store, dim, is_discrete):
    vectors = np.random.default_rng(0).normal(size=(400, 1, 3, dim))
    vectors = vectors.round() if is_discrete else vectors
    write_store(store, pd.DataFrame({"speaker": range(400)}), np.float32(vectors))
    assert find_reasons(store) == {}


def test_cache_is_reused_extended_rebuilt_and_forgotten(extract_clips, store, monkeypatch):
    extract_clips([("a", make_take(0)), ("b", make_take(1))])
    assert find_reasons(store) == {}
    extract_clips([("c", make_take(0)[4000:])], "later")
    assert list(find_reasons(store)) == [("a", "c")]
    with monkeypatch.context() as patch:
        patch.setattr(decoding, "decode_audio", None)
        patch.setattr("embedstore.audio.segment_loading.decode_segments", None)
        assert list(find_reasons(store)) == [("a", "c")]
    (cache_path,) = store.glob("cache/copies/*")
    cache_path.write_bytes(cache_path.read_bytes()[:100])
    assert list(find_reasons(store)) == [("a", "c")]
    embedstore.forget(store, speaker="b", yes=True)
    assert not cache_path.exists()


@pytest.mark.slow
def test_worker_processes_decode_files_while_threads_read_stored_audio(
    extract_clips, corpus, store, monkeypatch
):
    extract_clips([("a", make_take(0)), ("b", make_take(1)), ("c", make_take(1)[4000:])])
    extract_clips([("d", make_take(0)[4000:])], "gone", keep_audio=True)
    shutil.rmtree(corpus / "gone")
    monkeypatch.setattr(workers, "count_workers", lambda *_: 1)
    fingerprint_spy = Mock(wraps=clip_tasks.compute_acoustic_fingerprint)
    monkeypatch.setattr(clip_tasks, "compute_acoustic_fingerprint", fingerprint_spy)
    assert list(find_reasons(store)) == [("a", "d"), ("b", "c")]
    assert fingerprint_spy.call_count == 1  # in this process, for the stored audio


def test_forget_names_the_ids_that_keep_a_copy(extract_clips, store):
    clips = [("a", make_take(0)), ("b", make_take(1)), ("identical", make_take(0))]
    extract_clips([*clips, ("twin", 0.5 * make_take(0)[4000:])])
    result = embedstore.forget(store, speaker="a", yes=True)
    assert result["other_ids"] == ["identical"]
    assert result["shared_audio_ids"] == ["twin"]
    assert not list(store.glob("cache/copies/*"))


def test_shared_audio_is_listed_first_and_with_named_features_too(extract_clips, store):
    clips = [(f"p{seed}", make_take(seed, 1)) for seed in range(4)]
    extract_clips([*clips, ("twin", 0.5 * clips[0][1])])
    table = embedstore.open(store).segments[["path"]].assign(pitch=np.arange(5) / 7)
    embedstore.import_features(store, table, name="table")
    expected_pair = {"speakers": ["p0", "twin"], "score": 1, "reason": COPY_REASON}
    assert embedstore.similar(store, duplicates=True)["duplicates"][0] == expected_pair
    assert embedstore.similar(store, duplicates=True, model="table")["duplicates"] == [
        expected_pair
    ]


def test_similar_codes_are_found_only_between_groups():
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 256, (2000, 32), np.uint8)
    codes[-2:] = codes[:2] ^ np.packbits(rng.random((2, 256)) < 0.1, axis=1)
    groups = np.r_[np.arange(1999), 1]
    first, second, _ = find_similar_codes(codes, groups, np.ones(2000, bool), 64)
    assert first.tolist() == [0]
    assert second.tolist() == [1998]
