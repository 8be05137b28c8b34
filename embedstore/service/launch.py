"""Start the service: validate its options, load its encoders, and listen."""

import os
import secrets
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace

from fastapi import FastAPI

from embedstore import defaults
from embedstore.audio import SAMPLE_RATE
from embedstore.embedding.batcher import DynamicBatcher
from embedstore.encoders.runtime.device import ComputeDevice
from embedstore.errors import ModelError, UsageError
from embedstore.extraction.feature_set_target import FeatureSetTarget
from embedstore.message_log import logger
from embedstore.option_names import format_option
from embedstore.parallel import suppress_stop_signals
from embedstore.paths import PathLike
from embedstore.search.voiceprint import find_speaker_features
from embedstore.service.app import create_app
from embedstore.service.auth import is_loopback
from embedstore.service.engine import ServiceEngine, ServiceLimits
from embedstore.service.metrics import ServiceMetrics
from embedstore.service.run_repository import RunEncoder, RunRepository
from embedstore.service.server import create_server, open_listening_socket
from embedstore.store.feature_sets import FeatureSetSpec
from embedstore.store.layout import validate_deletable
from embedstore.store.missing_codes import MissingCodesArgument
from embedstore.store.reader import Store

_MIN_TOKEN_LENGTH = 16
_GENERATED_TOKEN_BYTES = 24
_MAX_LIMIT = 1e9
_DEFAULT_QUEUE_BATCHES = 15

type RunRepositoryFactory = Callable[[Store], RunRepository]


@dataclass(frozen=True)
class ServeOptions:
    """The keyword parameters of `embedstore.serve`, which documents them."""

    host: str = defaults.HOST
    port: int = defaults.PORT
    token: str | None = field(default=None, repr=False)
    no_token: bool = False
    allow_host: Sequence[str] = ()
    writable: bool = False
    audio: bool = False
    model: str | None = None
    encoder: str | None = None
    run: Sequence[PathLike] = ()
    max_upload_mb: float = defaults.MAX_UPLOAD_MB
    max_seconds: float = defaults.MAX_UPLOAD_SECONDS
    queue_seconds: float | None = None
    missing: MissingCodesArgument = None
    device: str = defaults.DEVICE


def launch_service(
    store_path: PathLike, options: ServeOptions, create_run_repository: RunRepositoryFactory
) -> str:
    """Serve until Ctrl-C or SIGTERM, and return the server's URL."""
    is_token_generated = not (options.no_token or _get_configured_token(options))
    options = replace(options, token=_resolve_token(options))  # fails before the socket is bound
    with (
        open_listening_socket(options.host, options.port) as listener,
        open_service_app(store_path, options, create_run_repository) as app,
    ):
        host = f"[{options.host}]" if ":" in options.host else options.host
        url = f"http://{host}:{listener.getsockname()[1]}"
        mode = "writable" if options.writable else "read-only"
        with suppress_stop_signals():
            if is_token_generated:  # not logged, because a program's log is often a shared file
                message = f"Serving {store_path} at {url}/?token={options.token} ({mode})."
                print(message, file=sys.stderr, flush=True)
            else:
                logger.info("Serving %s at %s (%s).", store_path, url, mode)
            create_server(app).run([listener])
    return url


@contextmanager
def open_service_app(
    store_path: PathLike, options: ServeOptions, create_run_repository: RunRepositoryFactory
) -> Iterator[FastAPI]:
    """Load the encoders, start their worker threads, and yield the application.

    The threads are stopped on any exit, because they would keep the process alive.
    """
    token = _resolve_token(options)
    store = Store(store_path, missing=options.missing)
    device = ComputeDevice(options.device)
    run_repository = create_run_repository(store)
    run_encoders = [encoder for run in options.run for encoder in run_repository.register_run(run)]
    spec = _select_served_spec(store, options.model, run_encoders)
    speaker_features = None if options.model else find_speaker_features(store)
    voiceprint_spec = spec if speaker_features is None else speaker_features.spec
    required_encoders = [*run_encoders, RunEncoder(voiceprint_spec, None)]
    limits = _build_limits(options, device)
    if options.writable:
        validate_deletable(store.path / "catalog")
    # Loading in a short-lived thread leaves no OpenMP thread pool attached to the main thread.
    with ThreadPoolExecutor(1) as pool:
        models = pool.submit(
            _load_models, store, spec, options, device, required_encoders, run_repository
        ).result()
    metrics = ServiceMetrics()
    with closing(DynamicBatcher(device, metrics.record_batch)) as batcher:
        engine = ServiceEngine(
            store=store,
            spec=spec,
            voiceprint_spec=voiceprint_spec,
            models=models,
            device=device,
            batcher=batcher,
            run_repository=run_repository,
            limits=limits,
            metrics=metrics,
        )
        yield create_app(
            engine,
            token=token,
            allowed_hosts=options.allow_host,
            is_writable=options.writable,
            serves_audio=options.audio,
        )


def _get_configured_token(options: ServeOptions) -> str | None:
    return options.token or os.environ.get("EMBEDSTORE_TOKEN")


def _resolve_token(options: ServeOptions) -> str | None:
    """Return the token from `options` or the environment, or a new one; None with `no_token`."""
    if options.no_token:
        no_token_option = format_option("no_token", True)
        if options.token:
            raise UsageError(f"Pass either {format_option('token')} or {no_token_option}.")
        if options.allow_host or not is_loopback(options.host):
            raise UsageError(f"Serving beyond this machine needs a token. Omit {no_token_option}.")
        return None
    token = _get_configured_token(options) or secrets.token_hex(_GENERATED_TOKEN_BYTES)
    if not (len(token) >= _MIN_TOKEN_LENGTH and token.isascii()):
        raise UsageError(f"The token must be at least {_MIN_TOKEN_LENGTH} ASCII characters.")
    return token


def _select_served_spec(
    store: Store, model: str | None, run_encoders: Sequence[RunEncoder]
) -> FeatureSetSpec:
    """Return the feature set `model`, or else the first pretrained one that a named run uses."""
    pretrained_ids = {
        spec.id for spec in store.specs if spec.is_used_by_default and spec.layers > 1
    }
    run_ids = [encoder.spec.id for encoder in run_encoders if encoder.spec.id in pretrained_ids]
    return store.features(model or next(iter(run_ids), None)).spec


def _build_limits(options: ServeOptions, device: ComputeDevice) -> ServiceLimits:
    queue_seconds = options.queue_seconds
    if queue_seconds is None:
        queue_seconds = _DEFAULT_QUEUE_BATCHES * device.max_batch_samples / SAMPLE_RATE
    for name, limit in (
        ("queue_seconds", queue_seconds),
        ("max_seconds", options.max_seconds),
        ("max_upload_mb", options.max_upload_mb),
    ):
        if not 0 < limit <= _MAX_LIMIT:
            raise UsageError(
                f"{format_option(name)} must be above 0 and at most a billion, not {limit:g}."
            )
    return ServiceLimits(
        max_upload_bytes=int(options.max_upload_mb * 1e6),
        max_audio_seconds=options.max_seconds,
        max_queued_audio_seconds=queue_seconds,
    )


def _load_models(
    store: Store,
    served_spec: FeatureSetSpec,
    options: ServeOptions,
    device: ComputeDevice,
    required_encoders: Sequence[RunEncoder],
    run_repository: RunRepository,
) -> dict[str, FeatureSetTarget]:
    """Load every encoder that the service uses, keyed by feature-set id."""

    def load_model(
        spec: FeatureSetSpec, directory: str | None = None, *, stores_uploads: bool = False
    ) -> FeatureSetTarget:
        array_names = ["pooled"] if stores_uploads else []
        target = FeatureSetTarget.from_spec(store.path, spec, array_names, directory)
        if stores_uploads:
            target.load_for_extraction(device)
        else:
            target.load_for_queries(device)
        return target

    served_model = load_model(served_spec, options.encoder, stores_uploads=options.writable)
    models = {served_spec.id: served_model}
    for spec in store.specs:
        if not (options.writable and spec.is_used_by_default) or spec.id in models:
            continue
        try:
            models[spec.id] = load_model(spec, stores_uploads=True)
        except ModelError as error:
            if store.features(spec.id).covered().all():
                raise ModelError(
                    f"Uploads are added to every feature set, and the encoder of {spec.name} "
                    "cannot be loaded. Remove that set, or serve without "
                    f"{format_option('writable', True)}. {error}"
                ) from error
    for spec, directory in required_encoders:
        if spec.id not in models:
            models[spec.id] = load_model(spec, directory)
    for spec in run_repository.find_ensemble_specs(served_spec):
        if spec.id in models:
            continue
        try:
            models[spec.id] = load_model(spec)
        except ModelError as error:
            logger.warning("Runs that also use %s cannot predict. %s", spec.name, error)
    return models
