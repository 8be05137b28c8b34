"""Search on speechocean762, with Whisper base and with wav2vec 2.0."""

import shutil

import numpy as np
import pytest

import embedstore
from embedstore.encoders.nn.onednn_kernels import has_bfloat16
from embedstore.search.neighbours import Neighbours
from helpers.files import write_file

# Encoding the corpus takes minutes on one slow core.
pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def wav2vec2_store(real_data_directory, real_model, tmp_path_factory):
    store_path = tmp_path_factory.mktemp("speechocean-wav2vec2") / "store"
    manifest = real_data_directory / "speech/speechocean/labels.csv"
    precision = "bfloat16" if has_bfloat16() else "float32"  # for speed
    embedstore.extract(manifest, store_path, model=real_model, last_layer=4, precision=precision)
    return store_path


@pytest.fixture(
    params=[
        pytest.param("speechocean_store", id="whisper"),
        pytest.param("wav2vec2_store", id="wav2vec2"),
    ]
)
def speech_store(request):
    return request.getfixturevalue(request.param)


def test_real_speakers_are_identified_and_neighbours_share_gender(speech_store):
    result = embedstore.similar(speech_store, evaluate=True)
    assert result["top1"] >= 0.98
    assert result["eer"] <= 0.03
    snapshot = embedstore.open(speech_store)
    searcher = Neighbours(snapshot, snapshot.features())
    genders = snapshot.segments.groupby("speaker")["gender"].first()
    is_same_gender = [
        searcher.of_speaker(speaker, k=1)[0]["labels"]["gender"] == gender
        for speaker, gender in genders.items()
    ]
    assert np.mean(is_same_gender) > 0.75


def test_duplicate_ids_with_one_clip_each_are_found(speech_store, tmp_path):
    store = shutil.copytree(speech_store, tmp_path / "store")
    segments = embedstore.open(store).segments
    segments["speaker"] += "-" + segments.groupby("speaker").cumcount().astype(str)
    segments["take"] = segments["speaker"].str[-1]
    labels = segments[["path", "speaker", "take"]].to_csv(index=False)
    embedstore.label(store, write_file(tmp_path / "l.csv", labels))
    duplicates = embedstore.similar(store, duplicates=True, where="take < 2")["duplicates"]
    id_pairs = [pair["speakers"] for pair in duplicates]
    is_correct = [first_id[:-2] == second_id[:-2] for first_id, second_id in id_pairs]
    assert sum(is_correct) >= 38
    assert np.mean(is_correct) > 0.9
