"""The check of whether the recording conditions could explain a result."""

import json
from pathlib import Path

import channels
import numpy as np
import pandas as pd
import pytest
from synthetic import write_store

import embedstore
from embedstore.audio.conditions import (
    BACKGROUND_COLUMNS,
    CONDITION_COLUMNS,
    CONDITION_GROUPS,
    FILE_FORMAT_GROUP,
)
from embedstore.audio.reverberation import REVERBERATION_COLUMNS
from embedstore.encoders.synthetic_speech import make_test_signal
from embedstore.heads.report.text_summary import summarize_result
from embedstore.heads.results.controls import list_confounds
from embedstore.store import conditions, storage
from embedstore.store.feature_sets import FeatureSetWriter, make_vector_chunk
from helpers.audio import make_bursts, write_audio
from helpers.cli import run_cli
from helpers.conditions import measure_whole_waveform, read_stored_conditions

SWEEP_OPTIONS = {"heads": "ridge", "layers": 0, "repeats": 1}


@pytest.fixture(scope="module")
def speech_sample(real_data_directory):
    """The labels and waveforms of three clips of each speechocean762 speaker, with a coin flip."""
    directory = real_data_directory / "speech/speechocean"
    table = pd.read_csv(directory / "labels.csv", dtype={"speaker": str})
    table = table.groupby("speaker").head(3).reset_index(drop=True)
    table["coin"] = np.random.default_rng(0).integers(0, 2, 64)[table["speaker"].factorize()[0]]
    waveforms = [channels.read_waveform(directory / path) for path in table["path"]]
    return table.drop(columns="path"), waveforms


def run_sweep_with_conditions(store, table, condition_rows, target="coin"):
    """Sweep a store whose vectors encode `target`, so that the headline is as high as possible."""
    y = table[target].factorize()[0]
    vectors = np.random.default_rng(0).normal(size=(len(y), 1, 3, 4)) + 5 * y[:, None, None, None]
    write_store(store, table, np.float32(vectors))
    keys = embedstore.open(store).segments["key"]
    conditions.write_conditions(store, dict(zip(keys, condition_rows, strict=True)), "zarr")
    return embedstore.sweep(store, target=target, **SWEEP_OPTIONS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("degradation", "condition_group"),
    [
        ("add_hiss", "background noise"),
        ("add_hum", "hum"),
        ("apply_lowpass", "bandwidth"),
        ("transcode_mp3", "compression"),
        ("add_reverberation", "reverberation"),
    ],
)
def test_degradation_of_one_class_is_detected_and_named(
    speech_sample, store, degradation, condition_group
):
    table, waveforms = speech_sample
    degrade = getattr(channels, degradation)
    rng = np.random.default_rng(0)
    condition_rows = [
        measure_whole_waveform(degrade(waveform, rng) if label else waveform)
        for waveform, label in zip(waveforms, table["coin"], strict=True)
    ]
    result = run_sweep_with_conditions(store, table, condition_rows)
    assert result["recording"]["explains"] is True
    assert condition_group in result["recording"]["differs"]
    true_causes = {condition_group, "bandwidth"} if "mp3" in degradation else {condition_group}
    assert set(result["recording"]["differs"]) <= true_causes
    report = Path(result["report"]).read_text()
    warning = report.partition('class="alarm">')[2].partition("</p>")[0]
    assert "confounded with the recording conditions" in warning
    assert condition_group in warning


@pytest.mark.parametrize("target", ["coin", "gender"])
def test_differences_between_voices_are_not_reported_as_a_confound(speech_sample, store, target):
    table, waveforms = speech_sample
    condition_rows = [measure_whole_waveform(waveform) for waveform in waveforms]
    result = run_sweep_with_conditions(store, table, condition_rows, target)
    assert result["recording"]["explains"] is False


def test_speech_level_is_reported_separately(speech_sample, store):
    table, waveforms = speech_sample
    condition_rows = [
        measure_whole_waveform(waveform * (0.1 if label else 1))
        for waveform, label in zip(waveforms, table["coin"], strict=True)
    ]
    recording = run_sweep_with_conditions(store, table, condition_rows)["recording"]
    assert recording["level"]["clear"]
    assert not recording["length"]["clear"]
    assert recording["explains"] is False


@pytest.mark.slow
def test_sample_rate_that_predicts_a_numeric_target_is_detected(store):
    speakers = np.arange(40)
    table = pd.DataFrame({"speaker": speakers, "phq": speakers % 2 * 10 + speakers % 7 / 7})
    condition_rows = [measure_whole_waveform(make_test_signal()) for _ in speakers]
    for speaker, row in enumerate(condition_rows):
        row[CONDITION_COLUMNS.index("rate")] = (44_100, 48_000)[speaker % 2]
    result = run_sweep_with_conditions(store, table.assign(coin=table["phq"] > 5), condition_rows)
    assert result["recording"]["differs"] == ["file format"]
    assert embedstore.sweep(store, target="phq", **SWEEP_OPTIONS)["recording"]["explains"] is True


@pytest.mark.slow
def test_confound_of_a_rare_class_survives_subsampling_in_a_large_study(store):
    speakers = np.arange(3000) // 15
    table = pd.DataFrame({"speaker": speakers, "coin": speakers % 20 == 0})
    rooms = np.random.default_rng(0).standard_normal((200, len(CONDITION_COLUMNS)), "f4")
    rooms[:, [CONDITION_COLUMNS.index(name) for name in CONDITION_GROUPS[FILE_FORMAT_GROUP]]] = 1
    rooms[::20, : len(BACKGROUND_COLUMNS)] += 3
    result = run_sweep_with_conditions(store, table, rooms[speakers])
    assert result["recording"]["differs"] == ["background noise"]


def test_store_without_conditions_is_not_checked_until_the_next_extract(extract_tone_corpus, store):
    extract_tone_corpus()
    original_conditions = read_stored_conditions(store)
    storage.delete_published(conditions.CONDITIONS_SPEC.get_directory(store))
    command = ("sweep", store, "--target", "kind", "--heads", "ridge", "--layers", 1, "--folds", 3)
    assert "not checked" in run_cli(*command).stdout
    assert json.loads(run_cli(*command, "--json").stdout)["recording"]["explains"] is None

    assert extract_tone_corpus()["encoded"] == 0
    pd.testing.assert_frame_equal(read_stored_conditions(store), original_conditions)
    assert json.loads(run_cli(*command, "--json").stdout)["recording"]["score"] is not None


def test_amount_of_speech_that_matches_the_model_is_in_the_headline(store):
    speakers = np.repeat(np.arange(24), [2, 6] * 12)
    table = pd.DataFrame({"speaker": speakers, "coin": speakers % 2})
    condition_rows = [measure_whole_waveform(make_test_signal())] * len(table)
    result = run_sweep_with_conditions(store, table, condition_rows)
    assert result["confounds"] == ["the amount of speech"]
    assert "the amount of speech alone scores 100%" in summarize_result(result)[1]

    result["recording"]["length"]["clear"] = False  # as if its interval were wide
    assert list_confounds({**result, "beats_guessing": True}) == ["the amount of speech"]
    assert list_confounds({**result, "beats_guessing": False}) == []


@pytest.mark.slow
def test_conditions_of_an_earlier_release_are_used_until_the_next_extract(corpus, extract, store):
    for index in range(6):
        write_audio(corpus / f"{index}/{index % 2}.wav", make_bursts(seed=index))
    extract(corpus, pattern="{speaker}/{kind}.wav")
    current_conditions = read_stored_conditions(store)
    storage.delete_published(conditions.CONDITIONS_SPEC.get_directory(store))
    old_spec = conditions._VERSION_1_SPEC
    writer = FeatureSetWriter(store, old_spec, "zarr")
    old_rows = current_conditions[old_spec.columns].to_numpy(np.float32)
    for key, row in zip(embedstore.open(store).segments["key"], old_rows, strict=True):
        writer.add_chunk(make_vector_chunk(key, row))
    writer.flush()
    expected = current_conditions.assign(**dict.fromkeys(REVERBERATION_COLUMNS, np.nan))
    pd.testing.assert_frame_equal(read_stored_conditions(store), expected)
    command = ("sweep", store, "--target", "kind", "--heads", "ridge", "--layers", 1, "--folds", 3)
    assert "Reverberation was not checked" in run_cli(*command).stdout

    assert extract(corpus, pattern="{speaker}/{kind}.wav")["encoded"] == 0
    assert "Reverberation was not checked" not in run_cli(*command).stdout
