"""The contract that every part back end must satisfy, and the catalog."""

import pickle
import re
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import embedstore
from embedstore import CoverageError, StoreError, UsageError
from embedstore.embedding.arrays import EncodedChunk
from embedstore.paths import STORE_MARKER_FILENAME
from embedstore.store import catalog, layout, storage
from embedstore.store.catalog import Catalog, write_delta
from embedstore.store.feature_sets import FeatureSetSpec, FeatureSetWriter
from embedstore.store.parts import BACKENDS, parse_array_names
from embedstore.store.segments import infer_column_type
from helpers.files import REPOSITORY_ROOT

SPEC = FeatureSetSpec({"precision": "float32"}, "synthetic", "synthetic", None, layers=13, dim=4)
SOURCES = {
    "x": {"name": "s", "location": "", "corpus": "", "options": {}, "ordered": {}, "finished": True}
}


def make_key(number):
    return f"{number:032x}"


def make_chunk(number):
    """Return the arrays of segment `number`, which are random but reproducible."""
    rng = np.random.default_rng(number)
    frame_count = 1 + number % 5
    sample_count = frame_count * 7
    arrays = {
        "pooled": rng.normal(size=(13, 3, 4)).astype("f4"),
        "frames/2": rng.normal(size=(frame_count, 4)).astype("f2"),
        "frames/10": rng.normal(size=(frame_count, 4)).astype("f2"),
        "conv": rng.normal(size=(frame_count, 6)).astype("f2"),
        "audio": rng.normal(size=sample_count).astype("f4"),
    }
    return EncodedChunk(make_key(number), 0, 1, sample_count, frame_count, arrays)


def make_catalog_rows(numbers, **extra_columns):
    numbers = list(numbers)
    ids = [str(number) for number in numbers]
    return pd.DataFrame(
        {"source": "x", "id": ids, "entry": ids, "key": [make_key(number) for number in numbers]}
        | {"position": numbers, "channel": -1, "copy": 0, "start": 0, "end": 7, "samples": 7}
        | extra_columns
    )


def add_segments(store, format, numbers):
    writer = FeatureSetWriter(layout.create_store(store), SPEC, format)
    for number in numbers:
        writer.add_chunk(make_chunk(number))
    writer.flush()
    labels = {"label:group": ["ab"[number % 2] for number in numbers]}
    write_delta(store, listed=make_catalog_rows(numbers, **labels), sources=SOURCES)
    writer.merge_small_parts()


def write_label(store, segment_id, name, value):
    cells = pd.DataFrame({"source": ["x"], "id": segment_id, f"label:{name}": value})
    write_delta(store, labelled=cells)


def assert_has_segments(features, segment_count):
    expected_arrays = [make_chunk(number).arrays for number in range(segment_count)]
    for statistic_index, (layer, statistic) in enumerate([(0, "mean"), (12, "std"), (-1, "max")]):
        expected = [arrays["pooled"][layer, statistic_index] for arrays in expected_arrays]
        np.testing.assert_array_equal(features.pooled(layer, statistic), expected)
    for number, arrays in enumerate(expected_arrays):
        for name in arrays.keys() - {"pooled"}:
            np.testing.assert_array_equal(features.read_array(f"s/{number}", name), arrays[name])


def list_feature_parts(store):
    paths = storage.list_published(SPEC.get_parts_directory(store)).present
    return [path for path in paths if parse_array_names(path) != {"audio"}]


def list_files(path):
    return [member for member in (path, *path.rglob("*")) if member.is_file()]


def find_largest_file(part_path):
    return max(list_files(part_path), key=lambda path: path.stat().st_size)


def assert_verify_reports_only(store, path):
    (problem,) = embedstore.verify(store)["problems"]
    assert problem["path"] in str(path)


@pytest.fixture(params=BACKENDS)
def format(request):
    return request.param


@pytest.fixture
def filled_store(store, format):
    """`store`, with six segments that were written out of order in two parts."""
    add_segments(store, format, [4, 0, 2])
    add_segments(store, format, [1, 3, 5])
    return store


class TestBackendContract:
    def test_arrays_are_read_in_segment_order(self, filled_store):
        assert_has_segments(embedstore.open(filled_store).features(), 6)

    def test_duplicate_chunks_and_mixed_formats_are_read_correctly(self, filled_store):
        for format in BACKENDS:
            add_segments(filled_store, format, [5, 6])
        assert_has_segments(embedstore.open(filled_store).features(), 7)

    def test_reader_survives_a_merge_and_keeps_its_snapshot(self, filled_store, format):
        snapshot = embedstore.open(filled_store)
        features = snapshot.features()
        original_parts = list_feature_parts(filled_store)
        for number in range(6, 22):
            add_segments(filled_store, format, [number])
        assert not any(path.exists() for path in original_parts)
        assert len(list_feature_parts(filled_store)) < 10
        assert_has_segments(features, 6)
        snapshot.refresh()
        assert_has_segments(snapshot.features(), 22)
        assert embedstore.verify(filled_store)["ok"]

    def test_merge_does_not_hide_corruption(self, filled_store, format):
        path = find_largest_file(list_feature_parts(filled_store)[0])
        path.write_bytes(path.read_bytes()[:-1] + b"\x55")
        for number in range(6, 16):
            add_segments(filled_store, format, [number])
        assert len(embedstore.verify(filled_store)["problems"]) == 1

    @pytest.mark.parametrize("is_opened_first", [True, False])
    @pytest.mark.parametrize("damage", ["delete", "truncate"])
    def test_read_error_names_the_corrupt_part(self, filled_store, damage, is_opened_first):
        features = embedstore.open(filled_store).features() if is_opened_first else None
        part_path = list_feature_parts(filled_store)[0]
        path = find_largest_file(part_path)
        if damage == "delete":
            path.unlink()
        else:
            path.write_bytes(path.read_bytes()[:100])
        with pytest.raises(StoreError, match=part_path.name):
            (features or embedstore.open(filled_store).features()).pooled(12)

    def test_verify_detects_a_flipped_bit_or_deletion_in_any_file(self, filled_store):
        assert embedstore.verify(filled_store)["ok"]
        for path in list_files(filled_store):
            content = path.read_bytes()
            if path.name == STORE_MARKER_FILENAME or not content:
                continue
            corrupt_content = bytearray(content)
            corrupt_content[len(content) // 2] ^= 1
            path.write_bytes(corrupt_content)
            assert_verify_reports_only(filled_store, path)
            path.unlink()
            assert_verify_reports_only(filled_store, path)
            path.write_bytes(content)

    def test_verify_names_the_corrupt_segment(self, filled_store):
        frames = make_chunk(3).arrays["frames/10"].tobytes()
        for path in list_files(filled_store):
            path.write_bytes(path.read_bytes().replace(frames, bytes(len(frames))))
        assert embedstore.verify(filled_store)["problems"][0]["segments"] == ["s/3"]

    # Forking is the behaviour under test, and the test process has threads.
    @pytest.mark.filterwarnings("ignore:This process .* is multi-threaded:DeprecationWarning")
    @pytest.mark.parametrize("start_method", ["fork", "spawn"])
    def test_dataset_works_in_data_loader_workers(self, filled_store, start_method):
        features = embedstore.open(filled_store).features()
        features.frames(0, 2)  # so that the parent process has a cached reader
        dataset = features.dataset(10, None, target="Group")
        loader = torch.utils.data.DataLoader(
            dataset,
            batch_size=2,
            num_workers=2,
            multiprocessing_context=start_method,
            collate_fn=dataset.collate,
        )
        items = []
        for batch in loader:
            columns = [batch[name] for name in ("id", "features", "lengths", "target")]
            items += zip(*columns, strict=True)
        assert len(items) == 6
        for number, (segment_id, frames, length, target) in enumerate(items):
            assert segment_id == f"s/{number}"
            np.testing.assert_array_equal(frames[:length], make_chunk(number).arrays["frames/10"])
            assert dataset.classes[target] == "ab"[number % 2]

    def test_documented_example_reads_a_part_with_zarr_or_h5py(self, filled_store):
        document = (REPOSITORY_ROOT / "docs/format.md").read_text()
        namespace = {}
        exec(re.search(r"```python\n(.*?)```", document, re.DOTALL)[1], namespace)
        arrays_by_chunk = {}
        for path in list_feature_parts(filled_store):
            arrays_by_chunk |= namespace["read_part"](path, 10)
        for number in range(6):
            mean, frames = arrays_by_chunk[make_key(number), 0]
            expected_arrays = make_chunk(number).arrays
            np.testing.assert_array_equal(mean, expected_arrays["pooled"][10, 0])
            np.testing.assert_array_equal(frames, expected_arrays["frames/10"])


def test_100000_segments_take_under_2000_files(store):
    """Scaled down tenfold. Segments are flushed 180 at a time, as when encoding on a CPU."""
    writer = FeatureSetWriter(layout.create_store(store), SPEC, "zarr")
    arrays = {name: make_chunk(0).arrays[name] for name in ("pooled", "frames/2", "frames/10")}
    for start in range(0, 10_000, 180):
        numbers = range(start, start + 180)
        for number in numbers:
            writer.add_chunk(EncodedChunk(make_key(number), 0, 1, 7, 1, arrays))
        writer.flush()
        write_delta(store, listed=make_catalog_rows(numbers), sources=SOURCES)
        writer.merge_small_parts()
    assert len(embedstore.open(store).features().pooled(3)) > 10_000
    assert len(list_files(store)) < 200


def test_layer_and_statistic_are_validated(filled_store):
    features = embedstore.open(filled_store).features()
    np.testing.assert_array_equal(features.pooled(-1), features.pooled(12))
    for layer in (13, -14, 1.5):
        with pytest.raises(UsageError, match="0 to 12"):
            features.pooled(layer)
    with pytest.raises(CoverageError, match="frames=6"):
        features.frames(0, 6)
    with pytest.raises(UsageError, match="median"):
        features.pooled(1, "median")


def test_rows_are_selected_by_mask_id_or_position(filled_store):
    snapshot = embedstore.open(filled_store)
    features = pickle.loads(pickle.dumps(snapshot.features()))
    segments = snapshot.segments
    all_vectors = features.pooled(1, "mean+std")
    for rows, expected_positions in [
        (segments["group"] == "b", [1, 3, 5]),
        (["s/4", "s/0", "s/4"], [4, 0, 4]),
        ([5, 2], [5, 2]),
        ([], []),
    ]:
        vectors = features.pooled(1, "mean+std", rows)
        np.testing.assert_array_equal(vectors, all_vectors[expected_positions])
    dataset = features.dataset(1, "mean+std", rows=[3])
    np.testing.assert_array_equal(dataset[0]["features"], all_vectors[3])

    segments["id"] = "changed"
    segments = segments.sort_values("group")
    assert snapshot.segments["id"].tolist() == [f"s/{number}" for number in range(6)]
    for invalid_rows in (segments["group"] == "b", ["s/9"], [6]):
        with pytest.raises(UsageError):
            features.pooled(1, rows=invalid_rows)


def test_other_directories_and_newer_formats_are_rejected(filled_store, tmp_path):
    with pytest.raises(StoreError, match="is not a store"):
        embedstore.open(tmp_path)
    (filled_store / STORE_MARKER_FILENAME).write_text('{"format": 3}')
    for open_store in (embedstore.open, layout.create_store):
        with pytest.raises(StoreError, match=r"version 3.*Upgrade"):
            open_store(filled_store)


def test_lost_delta_raises_instead_of_restoring_an_older_label(filled_store):
    write_label(filled_store, "1", "group", "c")
    storage.list_published(filled_store / "catalog").present[-1].unlink()
    with pytest.raises(StoreError, match="is missing"):
        embedstore.open(filled_store)


def test_delta_published_after_a_merge_keeps_its_order(store, monkeypatch, tmp_path):
    write_delta(store, listed=make_catalog_rows([0, 1], **{"label:a": "old"}), sources=SOURCES)
    slow_writer_store = shutil.copytree(store, tmp_path / "slow")
    write_label(slow_writer_store, "0", "a", "late")
    monkeypatch.setattr(catalog, "_MIN_DELTAS_TO_MERGE", 3)
    for value in "xyz":
        write_label(store, "1", "a", value)
    for path in slow_writer_store.glob("catalog/0000000002*"):
        shutil.copy(path, store / "catalog")
    assert Catalog(store).get_rows()["label:a"].tolist() == ["late", "z"]


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["add", "remove", "a", "b"]),
            st.integers(0, 2),
            st.sampled_from(["", "u", "v"]),
        ),
        max_size=20,
    )
)
def test_catalog_matches_a_dictionary_of_latest_cells(tmp_path_factory, steps):
    store = tmp_path_factory.mktemp("catalog")
    cells_by_number = {}
    for action, number, value in steps:
        if action == "add":
            write_delta(store, listed=make_catalog_rows([number]), sources=SOURCES)
            cells_by_number.setdefault(number, {})["key"] = True
        elif action == "remove":
            write_delta(store, removed=pd.DataFrame({"source": ["x"], "id": str(number)}))
            cells_by_number.pop(number, None)
        else:
            write_label(store, str(number), action, value)
            cells_by_number.setdefault(number, {})[action] = value
    rows = Catalog(store).get_rows().reindex(columns=["id", "label:a", "label:b"], fill_value="")
    expected_rows = [
        [str(number), cells.get("a", ""), cells.get("b", "")]
        for number, cells in sorted(cells_by_number.items())
        if "key" in cells
    ]
    assert rows.values.tolist() == expected_rows


@pytest.mark.parametrize(
    ("text", "dtype", "values"),
    [
        (["1", "-20", "3.0"], "int64", [1, -20, 3]),
        (["1", "", "NA"], "Int64", [1, None, None]),
        (["1.5", "2e-05"], "float64", [1.5, 2e-05]),
        (["007", "7"], "str", ["007", "7"]),
        (["NA", "EU", ""], "str", ["NA", "EU", None]),
        (["12345678901234567", "1"], "str", ["12345678901234567", "1"]),
        (["1e5", "3"], "str", ["1e5", "3"]),
    ],
)
def test_label_type_is_inferred(text, dtype, values):
    pd.testing.assert_series_equal(
        infer_column_type(pd.Series(text)), pd.Series(values, dtype=dtype)
    )
