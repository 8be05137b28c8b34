"""The catalog follows its sources as they are edited, moved, added and relabeled."""

import shutil

import numpy as np
import pytest

import embedstore
from embedstore import SourceError
from helpers.audio import encode_wav, make_noise, write_audio
from helpers.files import write_file
from helpers.results import has_note

MANIFEST_TEXT = "path,speaker,group\n1.wav,007,NA\n2.wav,7,mdd\n3.wav,NA,mdd"


@pytest.fixture
def manifest(corpus, extract):
    """The path of MANIFEST_TEXT, already extracted. The corpus also has an unlisted `4.wav`."""
    for number in range(1, 5):
        write_audio(corpus / f"{number}.wav", make_noise(0.3, number))
    path = write_file(corpus / "m.csv", MANIFEST_TEXT)
    extract(path)
    return path


@pytest.fixture
def apply_labels(corpus, store):
    """A function that runs `embedstore.label` on `store` with a table of the given CSV text."""
    return lambda text, **options: embedstore.label(
        store, write_file(corpus / "l.csv", text), **options
    )


def test_speaker_ids_and_classes_are_stored_verbatim(manifest, read_column):
    assert read_column("speaker") == ["007", "7", "NA"]
    assert read_column("group") == ["NA", "mdd", "mdd"]


def test_edited_manifest_updates_the_catalog_without_encoding(
    manifest, extract, read_column, store
):
    original_vectors = embedstore.open(store).features().pooled(1)
    result = extract(write_file(manifest, "path,speaker,kind\n3.wav,NA,x\n1.wav,008,"))
    assert result["encoded"] == 0
    assert has_note(result, "Removing 1 segment")
    assert read_column("id") == ["corpus/3.wav", "corpus/1.wav"]
    assert read_column("speaker") == ["NA", "008"]
    assert read_column("kind") == ["x", "-"]
    reader = embedstore.open(store)
    assert "group" not in reader.segments
    np.testing.assert_array_equal(reader.features().pooled(1), original_vectors[[2, 0]])
    assert extract(write_file(manifest, MANIFEST_TEXT))["encoded"] == 0
    assert read_column("group") == ["NA", "mdd", "mdd"]


@pytest.mark.parametrize("relocate", [shutil.move, shutil.copytree])
def test_relocated_corpus_updates_paths_without_encoding(
    manifest, corpus, extract, read_column, tmp_path, relocate
):
    original_ids = read_column("id")
    relocate(corpus, tmp_path / "disk2")
    assert extract(tmp_path / "disk2/m.csv")["encoded"] == 0
    assert read_column("id") == original_ids
    assert read_column("path") == [str(tmp_path / f"disk2/{number}.wav") for number in (1, 2, 3)]


def test_renamed_file_keeps_its_id_and_labels(manifest, corpus, extract, read_column, apply_labels):
    apply_labels("path,score\n1.wav,5")
    (corpus / "1.wav").rename(corpus / "one.wav")
    write_file(manifest, MANIFEST_TEXT.replace("1.wav", "one.wav"))
    assert extract(manifest)["encoded"] == 0
    assert read_column("id")[0] == "corpus/1.wav"
    assert read_column("score")[0] == 5

    write_audio(corpus / "1.wav", make_noise(0.3, 9))
    extract(write_file(manifest, manifest.read_text() + "\n1.wav,9,mdd"))
    assert read_column("id") == ["corpus/1.wav", "corpus/2.wav", "corpus/3.wav", "corpus/1.wav~2"]
    assert read_column("score") == [5, "-", "-", "-"]


@pytest.mark.parametrize("window", [None, 0.1])
def test_deleted_or_corrupted_audio_keeps_its_stored_segments(
    manifest, corpus, extract, read_column, window
):
    extract(manifest, window=window)
    original_keys = read_column("key")
    (corpus / "1.wav").unlink()
    write_file(corpus / "2.wav", encode_wav(make_noise(1))[:5000])
    write_file(corpus / "3.wav", make_noise(0.3) * 0)
    result = extract(manifest, window=window)
    assert len(result["skipped"]) == 3
    assert "earlier version" in result["skipped"][2]["reason"]
    assert read_column("key") == original_keys


def test_files_deleted_from_a_directory_stay_until_pruned(corpus, extract, read_column):
    for index in range(2):
        write_audio(corpus / f"s{index}/a.wav", make_noise(0.3, index))
    extract(corpus, pattern="{speaker}/*")
    (corpus / "s0/a.wav").unlink()
    assert has_note(extract(corpus), "Keeping 1 segment")
    assert read_column("speaker") == ["s0", "s1"]
    extract(corpus, prune=True)
    assert read_column("speaker") == ["s1"]


def test_new_windows_replace_old_segments_unless_the_source_is_renamed(
    manifest, extract, read_column
):
    extract(manifest, window=0.15)
    assert read_column("duration") == [0.15] * 6
    assert extract(manifest, name="whole")["encoded"] == 0
    assert read_column("source") == ["corpus"] * 6 + ["whole"] * 3


def test_manifest_overwritten_with_unrelated_recordings_is_rejected(manifest, extract, read_column):
    write_file(manifest, "path,speaker\n4.wav,8")
    with pytest.raises(SourceError, match="`name='NEW'` to keep both"):
        extract(manifest)
    extract(manifest, name="second")
    assert read_column("speaker") == ["007", "7", "NA", "8"]


def test_speaker_prefix_resolves_an_id_conflict_and_is_remembered(
    manifest, extract, read_column, tmp_path
):
    write_audio(tmp_path / "other/corpus/1.wav", make_noise(0.3, 11))
    other_manifest = write_file(tmp_path / "other/corpus/m.csv", "path,speaker\n1.wav,7")
    with pytest.raises(SourceError, match=r"'7'.*same_speakers=True.*speaker_prefix="):
        extract(other_manifest)
    assert len(read_column("id")) == 3
    extract(other_manifest, speaker_prefix="b-")
    extract(other_manifest)
    assert read_column("id")[::3] == ["corpus/1.wav", "corpus-2/1.wav"]
    assert read_column("speaker") == ["007", "7", "NA", "b-7"]


def test_same_speakers_is_needed_only_once(manifest, extract, read_column, tmp_path):
    write_audio(tmp_path / "visit2/7/a.wav", make_noise(0.3, 11))
    extract(tmp_path / "visit2", pattern="{speaker}/*", same_speakers=True)
    extract(tmp_path / "visit2", pattern="{speaker}/*")
    extract(manifest)
    assert read_column("speaker") == ["007", "7", "NA", "7"]


def test_overlapping_sources_list_each_segment_once(
    manifest, corpus, extract, read_column, tmp_path
):
    assert extract(corpus)["encoded"] == 1
    result = extract(write_file(corpus / "n.csv", "path,speaker,group,age\n2.wav,7,hc,30"))
    assert has_note(result, "a different group")
    assert read_column("speaker") == ["007", "7", "NA", "-"]
    assert read_column("group") == ["NA", "hc", "mdd", "-"]
    assert read_column("age") == ["-", 30, "-", "-"]
    shutil.move(corpus, tmp_path / "moved")
    extract(tmp_path / "moved")
    assert read_column("path") == [str(tmp_path / f"moved/{number}.wav") for number in (1, 2, 3, 4)]


def test_repeated_rows_are_kept_and_reported(manifest, extract, read_column):
    result = extract(write_file(manifest, MANIFEST_TEXT + "\n1.wav,007,hc"))
    assert has_note(result, "repeats 1 segment, such as '1.wav'.")
    assert read_column("group") == ["NA", "mdd", "mdd", "hc"]


def test_labels_do_not_replace_reserved_columns(manifest, extract, read_column):
    extract(write_file(manifest, "path,id,duration,_order\n1.wav,x,99,y"))
    assert read_column("label_id") == ["x"]
    assert read_column("duration") == [0.3]
    assert read_column("_order") == ["y"]


class TestLabelTables:
    def test_join_by_speaker_reports_unmatched_rows_on_both_sides(
        self, manifest, apply_labels, read_column
    ):
        result = apply_labels("Speaker;PHQ\n007;1,5\n7;12\n99;3")
        assert result["changed"] == {"phq": 2}
        assert read_column("phq") == [1.5, 12, "-"]
        assert has_note(result, "without audio: '99'")
        assert has_note(result, "no row for 1 speaker: 'NA'")

    def test_join_by_partial_path_assigns_speakers(self, corpus, extract, read_column, tmp_path):
        for seed, name in enumerate(("a/x.wav", "b/x.wav", "b/y.wav")):
            write_audio(corpus / name, make_noise(0.4, seed))
        table = write_file(tmp_path / "l.csv", "file,speaker\na\\x.wav,1\nb/x,2\ny.wav,3")
        extract(corpus, labels=table, window=0.2)
        assert read_column("speaker") == ["1", "1", "2", "2", "3", "3"]
        with pytest.raises(SourceError, match=r"row 2: 'x\.wav' could be"):
            extract(corpus, labels=write_file(table, "path,speaker\nx.wav,1"))

    def test_join_by_path_and_start(self, manifest, extract, apply_labels, read_column):
        extract(manifest, window=0.15)
        apply_labels("path,start,ok\n1.wav,0.15,y\n1.wav,0,n")
        assert read_column("ok")[:3] == ["n", "y", "-"]

    def test_correction_persists_until_the_source_changes_that_cell(
        self, manifest, extract, apply_labels, read_column
    ):
        apply_labels("speaker,group\n7,hc")
        extract(manifest, frames=1)
        assert read_column("group") == ["NA", "hc", "mdd"]
        extract(write_file(manifest, MANIFEST_TEXT.replace("7,mdd", "7,bd")))
        assert read_column("group") == ["NA", "bd", "mdd"]

    def test_changing_the_speaker_clears_the_previous_speakers_labels(
        self, manifest, extract, apply_labels, read_column
    ):
        apply_labels("speaker,phq\n007,1\n7,20")
        result = extract(write_file(manifest, MANIFEST_TEXT.replace(",7,", ",8,")))
        assert has_note(result, "changed speaker")
        assert read_column("phq") == [1, "-", "-"]

    def test_blank_cells_clear_labels_only_with_clear_blanks(
        self, manifest, apply_labels, read_column
    ):
        table_text = "speaker,group\n7,"
        assert has_note(apply_labels(table_text), "Blank cells")
        assert read_column("group")[1] == "mdd"
        apply_labels(table_text, clear_blanks=True)
        assert read_column("group")[1] == "-"

    @pytest.mark.parametrize(
        ("table_text", "expected_message"),
        [
            ("speaker,phq\n7,1\n007,2\n7,3", "'7' has phq '1' in row 2 and '3' in row 4"),
            (
                "speaker,phq\n7,1\n07,2",
                "row 3: speaker '07' matches nobody, but the audio has '007'",
            ),
            ("speaker,phq\nx,1", "No speaker in"),
            ("speaker,group\n7,MDD", r"'mdd' \(in the store\) and 'MDD'"),
            ("speaker,new\n7,very low\n007,verylow", "differ only in case or spaces"),
            ("speaker\n7", "no column of labels"),
            ("name,phq\n7,1", "no header with a column called path or speaker"),
        ],
    )
    def test_invalid_table_changes_nothing(
        self, manifest, store, apply_labels, table_text, expected_message
    ):
        original_segments = embedstore.open(store).segments
        with pytest.raises(SourceError, match=expected_message):
            apply_labels(table_text)
        assert embedstore.open(store).segments.equals(original_segments)

    def test_exact_labels_allows_classes_that_differ_in_case(self, manifest, extract, read_column):
        write_file(manifest, "path,gene\n1.wav,Aa\n2.wav,aa")
        with pytest.raises(SourceError, match=r"'Aa' \(row 2\) and 'aa' \(row 3\)"):
            extract(manifest)
        extract(manifest, exact_labels=True)
        assert read_column("gene") == ["Aa", "aa"]

    def test_new_windows_inherit_corrections(self, corpus, extract, apply_labels, read_column):
        for name in "ab":
            write_audio(corpus / f"{name}.wav", make_noise(1, ord(name)))
        manifest = write_file(corpus / "m.csv", "path,speaker,ill\na.wav,1,0\nb.wav,2,0")
        extract(manifest)
        apply_labels("path,speaker,ill,age\nb.wav,1,1,30")
        for with_whole, rows_per_file in ((False, 2), (True, 3)):
            extract(manifest, window=0.5, with_whole=with_whole)
            assert read_column("speaker") == ["1"] * 2 * rows_per_file
            assert read_column("ill") == [0] * rows_per_file + [1] * rows_per_file
            assert read_column("age") == ["-"] * rows_per_file + [30] * rows_per_file
        apply_labels("path,start,ill\na.wav,0.5,1")
        assert has_note(extract(manifest, window=0.25), "4 new segments did not inherit the ill")
