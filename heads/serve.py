"""`serve`, which starts the service with the store's runs as its `RunRepository`."""

import re
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from embedstore import defaults
from embedstore.arguments import collect_options
from embedstore.embedding.encoding import EncodeRequest
from embedstore.embedding.model import EmbeddingModel
from embedstore.encoders.sentence_encoder import SentenceEncoder
from embedstore.errors import ModelError, NotFoundError, StoreError, UsageError
from embedstore.extraction.interview_turns import load_training_speaker_model
from embedstore.extraction.text_features import find_spec_text_checkpoint
from embedstore.heads.report.formatting import describe_run_priors
from embedstore.heads.report.text_summary import summarize_result
from embedstore.heads.runs.comparison import runs
from embedstore.heads.runs.model_evaluation import load_evaluated_model
from embedstore.heads.runs.ood import find_ood_kinds, format_ood_warning
from embedstore.heads.runs.out_of_fold import find_worst_errors, list_segment_predictions
from embedstore.heads.runs.run_directory import (
    REPORT_FILENAME,
    get_all_predictions_path,
    read_run_result,
    read_run_table,
)
from embedstore.heads.runs.saved_model import MODEL_ARRAYS_FILENAME, SavedModel, load_model
from embedstore.message_log import logger
from embedstore.option_names import format_command
from embedstore.paths import PathLike, resolve_local_path
from embedstore.segmentation.preparation import SegmentEmbeddings
from embedstore.segmentation.recipe import DiarizationSettings
from embedstore.service.results import JsonObject, ServeResult
from embedstore.service.run_repository import AudioPredictions, RunEncoder, RunPredictor
from embedstore.store import layout
from embedstore.store.checksum_manifest import RESULT_FILENAME
from embedstore.store.feature_sets import FeatureSetSpec, make_vector_chunk
from embedstore.store.missing_codes import MissingCodesArgument
from embedstore.store.reader import Store

if TYPE_CHECKING:  # it imports torch
    from embedstore.diarization.speaker_models import SpeakerModel


def serve(
    store: PathLike,
    *,
    host: str = defaults.HOST,
    port: int = defaults.PORT,
    token: str | None = None,
    no_token: bool = False,
    allow_host: Sequence[str] = (),
    writable: bool = False,
    audio: bool = False,
    model: str | None = None,
    encoder: str | None = None,
    run: Sequence[PathLike] = (),
    speaker_model: PathLike | None = None,
    max_upload_mb: float = defaults.MAX_UPLOAD_MB,
    max_seconds: float = defaults.MAX_UPLOAD_SECONDS,
    queue_seconds: float | None = None,
    missing: MissingCodesArgument = None,
    device: str = defaults.DEVICE,
) -> ServeResult:
    """Serve a store over HTTP and WebSocket, with a web page, until Ctrl-C or SIGTERM.

    Requests that were accepted are completed before it returns. Requires the `serve` extra.

    Parameters
    ----------
    store : path
        The store to serve. Segments and runs that are added later appear without a restart.
    host : str
        The address to listen on.
    port : int
        The port to listen on, or 0 for any free port.
    token : str, optional
        A secret of at least 16 ASCII characters, which clients send as a bearer token. By default,
        the environment variable `EMBEDSTORE_TOKEN`, or else a random one, in a URL that is printed
        to standard error.
    no_token : bool
        Require no token, so that every user of this machine can read the store. It cannot be
        combined with `allow_host`, or with a `host` that other machines can reach.
    allow_host : list of str
        Host names by which clients reach this server, such as a proxy's.
    writable : bool
        Let clients add labelled audio to the store.
    audio : bool
        Let clients download the audio of the store's segments.
    model : str, optional
        The feature set to serve, if the store has several.
    encoder : str or path, optional
        The current location of that feature set's encoder, if it has moved.
    run : list of paths
        Runs or exported models whose encoders to load. They are served even if they are outside
        the store.
    speaker_model : str or path, optional
        The current location of the speaker model that diarized the runs' interviews, if it has
        moved.
    max_upload_mb : float
        The maximum size of one upload, in megabytes.
    max_seconds : float
        The maximum duration of one upload, after decoding.
    queue_seconds : float, optional
        Reject requests with status 429 while this much audio is waiting to be encoded. By default,
        120 on a CPU and 9,600 on a GPU.
    missing : str, number or list, optional
        Codes that mean that a label has no value, such as `"-999,-99"` or `"phq9=99"`; or `"none"`.
    device : str
        `"cpu"`, `"cuda"`, `"cuda:N"`, or `"auto"` for a GPU if there is one.

    Returns
    -------
    ServeResult
        The URL at which the store was served, without the token.

    Raises
    ------
    UsageError
        If an option is invalid, the address is unavailable, or the `serve` extra is not installed.
    ModelError
        If an encoder cannot be loaded.
    StoreError
        If the store or a named run cannot be read.
    """
    try:
        from embedstore.service.launch import ServeOptions, launch_service
    except ModuleNotFoundError as error:
        raise UsageError(
            f"The service needs {error.name}. In the checkout, run: pip install '.[serve]'"
        ) from error
    options = collect_options(ServeOptions, locals())
    create_repository = partial(StoreRunRepository, speaker_model=speaker_model)
    return {"url": launch_service(store, options, create_repository)}


class StoreRunRepository:
    """Implements `RunRepository` over a store's `runs` directory.

    A run name from a client is only compared with that directory's entries, never joined to a path.
    """

    def __init__(self, store: Store, speaker_model: PathLike | None = None) -> None:
        self._speaker_model_location = speaker_model
        self._speaker_models: dict[str, SpeakerModel] = {}  # by the digest that a run recorded
        self._speaker_model_lock = threading.Lock()
        self._runs_directory = store.path / layout.RUNS_DIRECTORY
        self._external_runs: dict[str, Path] = {}
        self._text_encoders: dict[str, SentenceEncoder] = {}  # by feature-set id
        self._text_lock = threading.Lock()
        # The modification time is part of each cache key, so that a rewritten file is read again.
        self._load_cached_model = lru_cache(16)(lambda run, _mtime_ns: load_evaluated_model(run))
        self._read_cached_table = lru_cache(2)(lambda path, _mtime_ns: read_run_table(path))

    def register_run(self, run: PathLike) -> list[RunEncoder]:
        directory = self._runs_directory / Path(run).name
        external = resolve_local_path(run).resolve()
        if external.is_dir() and external != directory.resolve():
            if directory.exists() or self._external_runs.get(external.name, external) != external:
                raise UsageError(
                    f"Another run is named {external.name} too. Rename the directory {run}."
                )
            self._external_runs[external.name] = external
            directory = external
        model = load_model(directory)
        encoder_directory = model.get_encoder_directory(directory)
        return [RunEncoder(member.spec, encoder_directory) for member in model.audio_members]

    def find_ensemble_specs(self, spec: FeatureSetSpec) -> list[FeatureSetSpec]:
        specs_by_id: dict[str, FeatureSetSpec] = {}
        for directory in self._list_finished_runs():
            with suppress(NotFoundError):
                members = self._load_model(directory.name).audio_members
                if any(member.spec.id == spec.id for member in members):
                    specs_by_id |= {member.spec.id: member.spec for member in members}
        return list(specs_by_id.values())

    def list_runs(self, models: Mapping[str, EmbeddingModel]) -> list[JsonObject]:
        records: list[JsonObject] = []
        for entry in runs(self._runs_directory.parent)["runs"]:
            if not entry["finished"]:
                continue
            result = read_run_result(Path(entry["run"]))
            record = {
                **entry,
                "summary": summarize_result(result),
                "classes": result["target"]["classes"],
                "positive": result["target"]["positive"],
                "assumption": describe_run_priors(result) or None,
                **self._describe_predictor(entry["name"], models),
            }
            del record["run"]  # a path on the server
            records.append(record)
        for name in self._external_runs:
            records.append(
                {"name": name, "finished": None, **self._describe_predictor(name, models)}
            )
        return records

    def list_worst_errors(self, name: str, limit: int) -> Sequence[JsonObject]:
        result = read_run_result(self._find_run(name))
        return find_worst_errors(result, self._read_predictions(name), limit)

    def list_speaker_predictions(self, name: str, speaker: str) -> Sequence[JsonObject]:
        result = read_run_result(self._find_run(name))
        table = self._read_predictions(name)
        return list_segment_predictions(result, table[table["speaker"] == speaker])

    def read_report(self, name: str) -> bytes:
        report = (self._find_run(name) / REPORT_FILENAME).read_bytes()
        # Reports of the first release contain the absolute path of a resumed run.
        return re.sub(rb"Resuming /[^<]*/", b"Resuming ", report)

    def load_predictor(
        self, name: str, models: Mapping[str, EmbeddingModel], prevalence: float | None = None
    ) -> RunPredictor:
        model = self._load_model(name).with_prevalence(prevalence)
        if model.per_speaker:
            raise UsageError(
                f"This model was trained by {format_command('train', per_speaker=True)}, so it "
                "only compares one speaker's recordings with each other. Pass them all to "
                f"{format_command('predict')} at once."
            )
        encode_requests = {}
        for member in model.audio_members:
            if member.spec.is_imported:
                raise UsageError(
                    "This model reads imported features, which cannot be computed from audio."
                )
            encoder = models.get(member.spec.id)
            if encoder is None:
                raise UsageError(
                    "This run's encoder is not loaded. Start the server with "
                    f"{format_command('serve', run=name)}."
                )
            if encoder.architecture.HAS_TIMING_COLUMNS and not model.recipe.uses_whole_recordings:
                raise UsageError(
                    "This model measures pauses between a recording's segments, which the service "
                    f"does not. Use {format_command('predict')}."
                )
            encode_requests[member.spec.id] = EncodeRequest.from_arrays(
                encoder, member.head_input.required_arrays, member.head_input.layers
            )
        text_specs = [member.spec for member in model.text_members]
        return RunPredictor(
            encode_requests,
            model.recipe,
            partial(self._load_speaker_model, model.recipe.diarization),
            partial(_predict_segments, model),
            partial(self._embed_texts, text_specs) if text_specs else None,
        )

    def _load_speaker_model(self, settings: DiarizationSettings | None) -> "SpeakerModel":
        """Return the speaker model of `settings`, which is loaded on first use."""
        digest = settings["weights_digest"] if settings else ""
        with self._speaker_model_lock:
            # The location may be that of another run's model, so the recorded one is tried too.
            for location in dict.fromkeys([self._speaker_model_location, None]):
                if digest not in self._speaker_models:
                    try:
                        self._speaker_models[digest] = load_training_speaker_model(
                            settings, location
                        )
                    except ModelError as error:
                        logger.warning("%s", error)  # not sent, since it contains paths
        if digest not in self._speaker_models:
            raise UsageError(
                "The server cannot load this run's speaker model. Send `turns`, or start it with "
                f"{format_command('serve', speaker_model='CHECKPOINT')}."
            )
        return self._speaker_models[digest]

    def _embed_texts(
        self, specs: Sequence[FeatureSetSpec], texts: Sequence[str]
    ) -> list[SegmentEmbeddings]:
        """Embed `texts` on the CPU with each of `specs`, whose model is loaded on first use."""
        embeddings = []
        with self._text_lock:  # a tokenizer is not thread-safe
            for spec in specs:
                if spec.id not in self._text_encoders:
                    checkpoint = find_spec_text_checkpoint(spec)
                    self._text_encoders[spec.id] = SentenceEncoder(checkpoint, "cpu")
                vectors = self._text_encoders[spec.id].encode_texts(texts).vectors
                chunks = (make_vector_chunk("", vector) for vector in vectors)
                embeddings.append(SegmentEmbeddings.from_chunks(chunks))
        return embeddings

    def _describe_predictor(self, name: str, models: Mapping[str, EmbeddingModel]) -> JsonObject:
        try:
            predictor = self.load_predictor(name, models)
        except UsageError:
            return {"predicts": False}
        recipe = predictor.recipe
        return {
            "predicts": True,
            "tasks": list(recipe.tasks),
            "needs_turns": recipe.needs_turns or recipe.is_channel_specific,
        }

    def _read_predictions(self, name: str) -> pd.DataFrame:
        path = get_all_predictions_path(self._find_run(name))
        return self._read_cached_table(path, path.stat().st_mtime_ns)

    def _load_model(self, name: str) -> SavedModel:
        directory = self._external_runs.get(name) or self._find_run(name)
        try:
            mtime_ns = (directory / MODEL_ARRAYS_FILENAME).stat().st_mtime_ns
            return self._load_cached_model(directory, mtime_ns)
        except (FileNotFoundError, StoreError):
            raise NotFoundError(f"The run {name!r} has no usable model.") from None

    def _find_run(self, name: str) -> Path:
        for directory in self._list_finished_runs():
            if directory.name == name:
                return directory
        raise NotFoundError(f"The store has no finished run {name!r}.")

    def _list_finished_runs(self) -> list[Path]:
        return [path.parent for path in self._runs_directory.glob(f"*/{RESULT_FILENAME}")]


def _predict_segments(
    model: SavedModel, embeddings: Sequence[SegmentEmbeddings], conditions: np.ndarray | None
) -> AudioPredictions:
    values = model.predict_values(embeddings)
    ood_kinds = find_ood_kinds(model.compute_ood_scores(embeddings, conditions))
    overall = {
        **model.describe_outputs(),
        **model.decode_prediction(values.mean(0)),
        "unfamiliar": ood_kinds,
    }
    if ood_kinds:
        overall["warning"] = f"This audio is {format_ood_warning(ood_kinds)}."
    return AudioPredictions(overall, [model.decode_prediction(row) for row in values])
