"""Use the time in which a large source is hashed: load the models, and then start encoding.

A pass needs every digest before it can plan its catalog changes. An empty store has nothing that
they could conflict with, so the files hashed so far are extracted meanwhile, as shards are. A file
is then decoded while it is still in the page cache, and a slow disk is read once.
"""

import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from embedstore.audio import SAMPLE_RATE
from embedstore.audio.fingerprints import Fingerprint
from embedstore.audio.recordings import Recording
from embedstore.errors import AudioError, EmbedstoreError, SourceError
from embedstore.extraction import cutting, missing_features, planning, source_segments
from embedstore.extraction.catalog_writer import CatalogWriter
from embedstore.extraction.feature_set_target import FeatureSetTarget
from embedstore.extraction.options import ExtractOptions
from embedstore.extraction.pipeline import PipelineResult
from embedstore.extraction.source_segments import LabeledSource
from embedstore.message_log import SilentMessageLog
from embedstore.store import missing_codes, storage, tombstones
from embedstore.store.fingerprint_cache import HashingJob

if TYPE_CHECKING:
    from embedstore.encoders.runtime.device import ComputeDevice

# Each partial pass drains the pipeline, so it pays only while the hashing is far from done.
MIN_REMAINING_SECONDS = 5.0
PASS_INTERVAL_SECONDS = 1.0
_MAX_PASS_SAMPLES = 200_000 * SAMPLE_RATE  # 6 GB of 16-bit WAV, which the page cache can hold


@dataclass
class EarlyStart:
    """The work of one pass that overlaps its hashing. `result` has what was encoded."""

    source: LabeledSource
    store: Path
    targets: Sequence[FeatureSetTarget]
    options: ExtractOptions
    measures_timing: bool
    result: PipelineResult = field(default_factory=PipelineResult)

    def run_while_hashing(self, job: HashingJob) -> None:
        options = self.options
        if options.scheduler or options.device == "cuda:all" or not self.targets:
            return
        try:
            device = self._load_models()
        except EmbedstoreError:
            return  # the pass raises it again, if it has to encode
        if device.is_gpu and self._can_encode_early():
            with suppress(SourceError):  # the whole source may be valid where a part of it is not
                self._encode_hashed_files(job)

    def _load_models(self) -> "ComputeDevice":
        from embedstore.encoders.runtime.device import ComputeDevice

        device = ComputeDevice(self.options.device)
        for target in self.targets:
            target.preload_encoder(device)
        return device

    def _can_encode_early(self) -> bool:
        options = self.options
        needs_vad = options.speech or self.measures_timing
        directories = (self.store / "catalog", self.store / tombstones.TOMBSTONE_DIRECTORY)
        is_empty = not any(map(storage.list_names, directories))
        return is_empty and not (needs_vad or options.shard or options.watch or options.prune)

    def _encode_hashed_files(self, job: HashingJob) -> None:
        indices_by_recording = None
        while job.estimate_remaining_seconds() > MIN_REMAINING_SECONDS:
            start_time = time.monotonic()
            rows = self.source.rows
            if indices_by_recording is None:
                indices_by_recording = rows.groupby(["path", "member"]).indices
            if fingerprints := _take_fingerprints(job):
                indices = [indices_by_recording[recording] for recording in fingerprints]
                part = replace(self.source, rows=rows.iloc[np.sort(np.concatenate(indices))])
                self._extract_part(part, fingerprints)
            job.wait(PASS_INTERVAL_SECONDS - (time.monotonic() - start_time))

    def _extract_part(
        self, part: LabeledSource, fingerprints: dict[Recording, Fingerprint | AudioError]
    ) -> None:
        """Store the segments of `part`. The whole pass gives the messages and final positions."""
        notes = SilentMessageLog()
        options = replace(self.options, shard="0/1")
        settings = source_segments.build_cut_settings(part, options)
        cut = cutting.cut_segments(part.rows, fingerprints, settings, notes)
        listed = source_segments.resolve_segments(part, cut, self.store, options, notes)
        listed = replace(listed, source_row_count=sys.maxsize)  # the source stays unfinished
        plan = planning.plan_catalog_changes(listed, options, notes)
        missing_codes.save_missing_codes(self.store, part.missing_codes, plan.labeled_rows, notes)
        catalog_writer = CatalogWriter(self.store, listed, plan)
        self.result = missing_features.encode_missing(
            self.store, listed, self.targets, catalog_writer, options, notes, self.result
        )
        self.result.errors_by_key.clear()  # the whole pass tries those segments again


def _take_fingerprints(job: HashingJob) -> dict[Recording, Fingerprint | AudioError]:
    """Remove the oldest results from `job`, and return those of the readable files."""
    fingerprints: dict[Recording, Fingerprint | AudioError] = {}
    sample_count = 0
    while job.results and sample_count < _MAX_PASS_SAMPLES:
        recording, fingerprint = job.results.popleft()
        if isinstance(fingerprint, Fingerprint):
            fingerprints[recording] = fingerprint
            sample_count += fingerprint.sample_count
    return fingerprints
