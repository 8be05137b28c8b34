"""Session configuration, and the fixtures that several test packages share."""

import gc
import os
from pathlib import Path

import pandas as pd
import pytest
from huggingface_hub import constants
from hypothesis import settings

import embedstore
from embedstore import arguments
from embedstore.heads.models import forest
from helpers.audio import make_noise, make_stereo_interview, make_voice, make_vowel, write_audio
from helpers.datasets import FAST_SWEEP_OPTIONS, make_store
from helpers.files import write_file
from helpers.models import REAL_MODEL, save_tiny_model
from helpers.schemas import with_result_validation

REAL_FSYNC = os.fsync

# Triton reads this when it is imported, and then runs kernels on the CPU.
os.environ["TRITON_INTERPRET"] = "1"

# As in the command line: importing torch creates many objects for the collector to traverse.
gc.set_threshold(50_000)
# transformers also calls the hub, whose client overflows on a timeout of over 24 days.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 86_400)
settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")

# Every public function is wrapped on first use, so the whole suite checks the result schemas.
_with_argument_validation = arguments.with_argument_validation
arguments.with_argument_validation = lambda function: with_result_validation(
    _with_argument_validation(function)
)


@pytest.fixture(scope="session", autouse=True)
def _stub_fsync():
    """Make `os.fsync` a no-op, because its latency on a busy disk would dominate the suite.

    The scope is the session so that session- and module-scoped fixtures are covered too.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


@pytest.fixture(autouse=True)
def _stub_slow_operations(request, monkeypatch, _stub_fsync):
    """Stub or shrink each slow operation, unless the test has the marker that restores it."""
    markers = {marker.name for marker in request.node.iter_markers()}
    if "real_fsync" in markers:
        monkeypatch.setattr(os, "fsync", REAL_FSYNC)
    if "real_figures" not in markers:
        monkeypatch.setattr("embedstore.heads.report.figures.render_figures", lambda *_: ())
    if "real_vad" not in markers:
        monkeypatch.setattr(
            "embedstore.segmentation.speech_regions.SpeechFractionEstimator.add_waveforms",
            lambda *_: None,
        )
    if "default_heads" not in markers:
        monkeypatch.setitem(forest.FOREST_HYPERPARAMETERS, "n_estimators", 10)
        monkeypatch.setattr("embedstore.heads.selection.fitting.EPOCH_GRID", (1, 2))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The directory of a random-weight wav2vec2-base checkpoint: 3 hidden states of width 32."""
    return save_tiny_model(tmp_path_factory.mktemp("models") / "tiny", "base")


@pytest.fixture(scope="session")
def tiny_xlsr_model(tmp_path_factory):
    """As `tiny_model`, with the XLSR architecture."""
    return save_tiny_model(tmp_path_factory.mktemp("models") / "tiny-xlsr", "xlsr")


@pytest.fixture(scope="session")
def tiny_deep_model(tmp_path_factory):
    """As `tiny_model`, with 12 transformer blocks."""
    return save_tiny_model(tmp_path_factory.mktemp("models") / "deep", "base", num_hidden_layers=12)


@pytest.fixture(scope="session")
def real_data_directory():
    """The directory that contains `speech/`. Skips unless EMBEDSTORE_TEST_DATA is set."""
    if "EMBEDSTORE_TEST_DATA" not in os.environ:
        pytest.skip("needs real speech; set EMBEDSTORE_TEST_DATA")
    return Path(os.environ["EMBEDSTORE_TEST_DATA"])


@pytest.fixture(scope="session")
def real_model():
    """The Hugging Face id of a pretrained checkpoint."""
    return REAL_MODEL


@pytest.fixture(scope="session")
def campplus_checkpoint():
    """The path of CAM++'s pretrained weights."""
    from campplus_peer import fetch_test_checkpoint

    return fetch_test_checkpoint()


@pytest.fixture
def store(tmp_path):
    """The path of the test's store, which does not exist yet."""
    return tmp_path / "study.store"


@pytest.fixture
def corpus(tmp_path):
    """An empty directory for the test's audio and tables."""
    directory = tmp_path / "corpus"
    directory.mkdir()
    return directory


@pytest.fixture
def clip_waveforms(corpus):
    """Write three noise clips to `corpus`, and return their waveforms in path order."""
    waveforms = {
        "a/1.wav": make_noise(0.7, seed=1),
        "a/2.wav": make_noise(3, seed=2),
        "b/1.wav": make_noise(1.2, seed=3, amplitude=0.005),
    }
    for relative_path, waveform in waveforms.items():
        write_audio(corpus / relative_path, waveform)
    return list(waveforms.values())


@pytest.fixture
def extract(store, tiny_model):
    """`embedstore.extract`, by default into `store` with `tiny_model` on the CPU."""

    def run_extract(source, store_path=store, **options):
        defaults = {"model": tiny_model, "device": "cpu"}
        return embedstore.extract(source, store_path, **defaults | options)

    return run_extract


@pytest.fixture
def get_encoder_inputs(monkeypatch, store):
    """A function that returns the waveform passed to the encoder for each segment of `store`."""
    from embedstore.embedding import encoding

    waveforms_by_key = {}
    original_encode = encoding.encode_batch

    def record_and_encode(batch):
        waveforms_by_key.update({clip.segment_key: clip.waveform for clip in batch})
        return original_encode(batch)

    monkeypatch.setattr(encoding, "encode_batch", record_and_encode)
    return lambda: [waveforms_by_key[key] for key in embedstore.open(store).segments["key"]]


@pytest.fixture
def read_column(store):
    """A function that returns a catalog column of `store` as a list, with "-" for nulls."""
    return lambda name: embedstore.open(store).segments[name].astype(object).fillna("-").tolist()


@pytest.fixture
def extract_tone_corpus(corpus, extract):
    """Write a low and a high voice for six speakers, and return a function that extracts them."""
    for speaker in range(6):
        for kind in ("low", "high"):
            write_audio(corpus / f"s{speaker}/{kind}.wav", make_voice(kind, speaker))
    return lambda **options: extract(corpus, pattern="{speaker}/{kind}.wav", **options)


@pytest.fixture
def extract_finetuning_corpus(corpus, extract):
    """Write a manifest of ten speakers, and return a function that extracts it.

    Two clips are shorter than ten frames, and one is longer than the 1 s context.
    """
    durations = {(0, "low"): 0.025, (1, "high"): 2.5, (2, "low"): 0.1}
    lines = ["path,speaker,kind,score"]
    for speaker in range(10):
        for kind_index, kind in enumerate(("low", "high")):
            relative_path = f"s{speaker}/{kind}.wav"
            seconds = durations.get((speaker, kind), 0.6)
            write_audio(corpus / relative_path, make_voice(kind, speaker, seconds))
            lines.append(f"{relative_path},s{speaker},{kind},{10 * kind_index + speaker / 7}")
    manifest = write_file(corpus / "m.csv", "\n".join(lines))
    return lambda source=manifest, **options: extract(source, context=1, **options)


@pytest.fixture
def run_finetune(store):
    """`embedstore.finetune`, by default on `store` for one epoch on the CPU."""
    defaults = {"target": "kind", "schedule": "full:1", "rate": 1e-3, "device": "cpu"}
    return lambda store_path=store, **options: embedstore.finetune(store_path, **defaults | options)


@pytest.fixture
def service_store(extract_tone_corpus, store):
    """`store`, filled with the tone corpus and the frames of layer 1."""
    extract_tone_corpus(frames=1, context=1)
    return store


@pytest.fixture
def trained_store(store, tmp_path):
    """`store`, with synthetic vectors, two label corrections and a `train` run."""
    make_store(store)
    for age in (41, 42):
        embedstore.label(store, write_file(tmp_path / "l.csv", f"speaker,age\n0,{age}"))
    embedstore.train(store, target="ill", **FAST_SWEEP_OPTIONS)
    return store


@pytest.fixture(scope="module")
def tone_study_directory(tmp_path_factory, tiny_model):
    """A directory with six speakers' 0.2 s clips in `audio/`, and their store in `s/`."""
    directory = tmp_path_factory.mktemp("limits")
    for speaker in range(6):
        for kind in ("low", "high"):
            write_audio(directory / f"audio/s{speaker}/{kind}.wav", make_voice(kind, speaker, 0.2))
    pattern = "{speaker}/{kind}.wav"
    embedstore.extract(directory / "audio", directory / "s", model=tiny_model, pattern=pattern)
    return directory


@pytest.fixture
def tone_table(corpus):
    """A DataFrame manifest of a low and a high voice for each of six speakers."""
    rows = []
    for speaker in range(6):
        for kind in ("low", "high"):
            path = write_audio(corpus / f"{speaker}{kind}.wav", make_voice(kind, speaker, 0.4))
            rows.append((path, f"0{speaker}", kind, 20 + speaker))
    return pd.DataFrame(rows, columns=["path", "speaker", "group", "age"])


@pytest.fixture
def stereo_manifest(corpus):
    """The path of a manifest of 12 stereo interviews, which selects the right channel."""
    lines = ["path,speaker,kind,channel"]
    for index in range(12):
        kind = ("low", "high")[index % 2]
        write_audio(corpus / f"audio/{index}.wav", make_stereo_interview(kind, index))
        lines.append(f"audio/{index}.wav,s{index // 2},{kind},Right")
    return write_file(corpus / "m.csv", "\n".join(lines))


@pytest.fixture(scope="module")
def speech_paths_by_speaker(real_data_directory):
    """The paths of each real speaker's clips."""
    from conversations import list_speakers

    return {
        name: paths for name, (paths, _) in list_speakers(real_data_directory / "speech").items()
    }


@pytest.fixture(scope="session")
def speechocean_store(real_data_directory, tmp_path_factory):
    """A store of speechocean762 in the first layers of Whisper base, the fastest that suffices."""
    store_path = tmp_path_factory.mktemp("speechocean") / "store"
    manifest = real_data_directory / "speech/speechocean/labels.csv"
    embedstore.extract(manifest, store_path, model="whisper-base", last_layer=2)
    return store_path


@pytest.fixture
def extract_vowel_corpus(corpus, extract):
    """Write two vowels for each of 12 speakers, and return a function that extracts them.

    The first take of speaker 0 is noise, which has no pitch.
    """
    from conversations import write_wav

    for speaker in range(12):
        kind, base_frequency = (("low", 110), ("high", 190))[speaker % 2]
        for take in range(2):
            if speaker == 0 and take == 0:
                waveform = make_noise(1)
            else:
                waveform = make_vowel(1, base_frequency + 3 * speaker, seed=take)
            write_wav(corpus / f"{kind}/s{speaker}/{take}.wav", waveform)
    return lambda **options: extract(corpus, pattern="{kind}/{speaker}/*.wav", **options)
