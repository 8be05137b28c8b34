"""The steps that decode clips. Worker processes import this module, so it must not load pandas."""

from contextlib import suppress
from typing import NamedTuple

from embedstore.audio.acoustic_fingerprints import AcousticFingerprint, compute_acoustic_fingerprint
from embedstore.audio.coherence import WaveformComparison, compare_waveforms
from embedstore.audio.segment_loading import WaveformOpener
from embedstore.errors import AudioError


class PartnerClip(NamedTuple):
    clip_id: int
    open_waveform: WaveformOpener
    alignments: list[tuple[int, int]]  # as for `compare_waveforms`


class ComparisonTask(NamedTuple):
    """A long clip, which is decoded once for all of its shorter partners."""

    open_waveform: WaveformOpener
    partners: list[PartnerClip]


def compute_clip_fingerprint(open_waveform: WaveformOpener) -> AcousticFingerprint | None:
    """Return None if the clip cannot be decoded."""
    with suppress(AudioError), open_waveform() as waveform:
        return compute_acoustic_fingerprint(waveform)
    return None


def compare_with_partners(task: ComparisonTask) -> dict[int, WaveformComparison]:
    """Return a comparison for the id of each partner that can be decoded."""
    comparisons = {}
    with suppress(AudioError), task.open_waveform() as waveform:
        for partner in task.partners:
            with suppress(AudioError), partner.open_waveform() as partner_waveform:
                comparisons[partner.clip_id] = compare_waveforms(
                    waveform, partner_waveform, partner.alignments
                )
    return comparisons
