"""The public `extract` function."""

import time
from collections.abc import Sequence
from pathlib import Path

from embedstore import defaults, workers
from embedstore.arguments import collect_options
from embedstore.embedding.arrays import LayerSelection
from embedstore.errors import UsageError
from embedstore.extraction.directory_watcher import watch_directory
from embedstore.extraction.dry_run import estimate_extraction
from embedstore.extraction.options import ExtractOptions
from embedstore.extraction.results import DryRunResult, ExtractResult, ExtractSummary
from embedstore.extraction.source_pass import extract_source
from embedstore.message_log import MessageLog
from embedstore.option_names import format_option
from embedstore.paths import PathLike
from embedstore.store import layout
from embedstore.store.missing_codes import MissingCodesArgument
from embedstore.tables import TableSource, resolve_source


def extract(
    source: TableSource,
    store: PathLike | None = None,
    *,
    model: PathLike | Sequence[PathLike] | None = None,
    last_layer: int | None = None,
    frames: LayerSelection = None,
    augment: int | None = None,
    keep_audio: bool = False,
    format: str | None = None,
    corpus: str | None = None,
    pattern: str | None = None,
    labels: TableSource | None = None,
    on: str | None = None,
    dates: str | None = None,
    times: str | None = None,
    missing: MissingCodesArgument = None,
    exact_labels: bool = False,
    channel: str | int | None = None,
    track: int | None = None,
    speech: bool = False,
    window: float | None = None,
    hop: float | None = None,
    with_whole: bool = False,
    turns: PathLike | None = None,
    speaker: TableSource | int | None = None,
    join: int | None = None,
    keep_overlap: bool = False,
    errata: bool = defaults.ERRATA,
    picture_valence: str | None = None,
    name: str | None = None,
    same_speakers: bool = False,
    speaker_prefix: str | None = None,
    prune: bool = False,
    context: float | None = None,
    device: str = defaults.DEVICE,
    precision: str | None = None,
    dry_run: bool = False,
    watch: bool = False,
    shard: str | None = None,
    scheduler: str | None = None,
    pcm: str | None = None,
) -> ExtractResult | DryRunResult:
    """Encode the segments of `source` that are missing from `store`, and update its catalog.

    Repeating a call encodes nothing, and resumes an interrupted one. Unreadable audio does not
    raise an error: it is listed under `skipped` in the result.

    Parameters
    ----------
    source : path or DataFrame
        An audio file, a directory, a manifest, or a corpus in its original layout. `"-"` reads WAV
        or raw PCM from standard input.
    store : path, optional
        The store to create or update. Only `dry_run` works without one.
    model : str, path or list of these, optional
        The encoders: a short name such as `whisper-base`, `wavlm-base-plus` or `prosody`, a Hugging
        Face id, or a checkpoint directory. `text` embeds the source's transcripts, and `text:NAME`
        does so with another sentence-transformers model. Defaults to the store's models, or
        `wav2vec2-base`.
    last_layer : int, optional
        Stop the encoder after this layer, to save time. Defaults to the store's setting, or the
        last layer.
    frames : int, str or list of int, optional
        Also store every frame of these layers, such as `[6, 8]`, `"6,8"` or `"all"`.
    augment : int, optional
        Also encode this many copies of each segment with random reverberation, noise and channel
        effects, for training. Defaults to the store's count, or 0.
    keep_audio : bool
        Also copy the 16 kHz audio into the store.
    format : {"zarr", "hdf5"}, optional
        The file format of new vectors. Defaults to the store's format, or `zarr`.
    corpus : str, optional
        The reader for `source`: `manifest`, `folder`, `turns`, `huggingface`, `common-voice`,
        `bids`, `speechbrain`, `audformat`, `kaldi`, `lhotse`, `daic-woz`, `e-daic` or `modma`.
        Detected by default.
    pattern : str, optional
        Read the speaker and labels from each file's path, as in `"{group}/{speaker}/*.wav"`.
    labels : path or DataFrame, optional
        A table of labels, joined by its path or speaker column.
    on : str, optional
        The columns to join `labels` by, such as `"speaker=record_id,visit"`.
    dates : {"dmy", "mdy", "ymd"}, optional
        The field order of ambiguous dates such as 03/04/2021.
    times : str, optional
        The unit of a table's start and end columns: `seconds`, `ms` or `samples`. `labels` reads
        those columns as labels.
    missing : str, number or list of these, optional
        The codes that mean a missing label, such as `-999` or `"phq9=99"`, or `"none"`.
    exact_labels : bool
        Accept classes that differ only in case or spaces.
    channel : str or int, optional
        The channel to encode: `left`, `right`, a number from 0, or `mix`. Defaults to the source's
        channel column, or the mix.
    track : int, optional
        The audio track to read, in files that have several.
    speech : bool
        Keep only speech, and cut it at pauses.
    window : float, optional
        Cut the audio into windows of this many seconds.
    hop : float, optional
        Seconds between the starts of consecutive windows. Defaults to `window`.
    with_whole : bool
        Keep each whole segment in addition to its windows.
    turns : path, optional
        A file or directory of speaker turns for the recordings.
    speaker : str, int, path or DataFrame, optional
        Whose turns to keep: comma-separated names, `"all"`, or a table with path and role columns.
        For standard input, the speaker's id.
    join : int, optional
        Join this many turns into one segment. Defaults to 5 for DAIC, and otherwise 1.
    keep_overlap : bool
        Keep the parts of turns in which another person also speaks.
    errata : bool
        Correct the known errors in the DAIC corpora.
    picture_valence : str, optional
        The valences of MODMA's pictures 26 to 28. Defaults to `"positive,neutral,negative"`.
    name : str, optional
        The source's name in the store. Defaults to the name of its directory.
    same_speakers : bool
        Treat speaker ids that other sources also use as the same people, and accept an id
        that has two sexes or far-apart ages.
    speaker_prefix : str, optional
        Prefix each speaker id with this text, to keep it distinct from those of other sources.
    prune : bool
        Remove this source's segments whose files no longer exist.
    context : float, optional
        The maximum number of seconds that are encoded at once, from 1 to 120. A longer segment is
        split into equal chunks. Defaults to the store's context, or 30. Named features, such as
        `prosody`, are measured on the whole segment.
    device : str
        Where to encode: `cpu`, `cuda`, `cuda:N`, `cuda:all`, or `auto` for a GPU if there is one.
    precision : {"float32", "float16", "bfloat16", "int8"}, optional
        The encoder's numeric precision. Defaults to the store's precision, or `float32` on a CPU
        and `float16` on a GPU.
    dry_run : bool
        Count the segments, classes and disk space, without loading a model or writing anything.
    watch : bool
        Keep extracting files as they arrive in the directory `source`, until Ctrl-C or SIGTERM.
    shard : str, optional
        Extract only part I of N, written as `"I/N"`, for one job of a job array.
    scheduler : str, optional
        Encode on the workers of the Dask scheduler at this address.
    pcm : str, optional
        The encoding, sample rate and channel count of raw audio on standard input. Defaults to
        `"s16le,16000,1"`.

    Returns
    -------
    ExtractResult or DryRunResult
        The counts of encoded, reused and skipped segments; with `dry_run`, the estimates.

    Raises
    ------
    UsageError
        If an argument is invalid, or does not apply to `source`.
    SourceError
        If `source` or `labels` is unreadable or ambiguous, or conflicts with the store.
    ModelError
        If a model cannot be found or loaded.
    StoreError
        If `store` is not a writable store, or has too little free disk space.
    """
    options = collect_options(ExtractOptions, locals())
    start_time = time.perf_counter()
    notes = MessageLog()
    store_path = None
    if store is not None:
        store_path = layout.resolve_writable_store(store)
        options = options.resolve_store_defaults(store_path, notes)
    elif not dry_run:
        raise UsageError(f"Name a store to write, or pass {format_option('dry_run', True)}.")
    options.validate_for_source(is_stdin=_is_stdin(source))

    if store_path is None or dry_run:
        estimate = estimate_extraction(resolve_source(source), store_path, options, notes)
        return DryRunResult(**estimate, notes=list(notes), seconds=time.perf_counter() - start_time)
    summary = _fill_store(source, store_path, options, notes)
    return ExtractResult(**summary, notes=list(notes), seconds=time.perf_counter() - start_time)


def _is_stdin(source: TableSource) -> bool:
    return isinstance(source, str) and source == "-"


def _fill_store(
    source: TableSource, store: Path, options: ExtractOptions, notes: MessageLog
) -> ExtractSummary:
    if _is_stdin(source):
        from embedstore.extraction.streaming import extract_stdin

        return extract_stdin(store, options, notes)
    if options.watch:
        return watch_directory(resolve_source(source), store, options, notes)
    with workers.keep_workers():
        return extract_source(resolve_source(source), store, options, notes)
