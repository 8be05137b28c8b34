"""ELAN's annotation format, EAF."""

from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from urllib.parse import unquote
from xml.etree import ElementTree

from embedstore import tables
from embedstore.corpora.tiers import is_role_tier
from embedstore.corpora.turns.turn import SpeakerTurn


def parse_turns(path: Path) -> Iterator[SpeakerTurn]:
    document = ElementTree.fromstring(tables.read_text(path).lstrip() or "<ANNOTATION_DOCUMENT/>")
    if document.tag != "ANNOTATION_DOCUMENT":
        raise ValueError("its root element is not ANNOTATION_DOCUMENT")
    media = _choose_media(document, path.stem)
    media_name = _parse_media_path(media).name
    origin_ms = float(media.get("TIME_ORIGIN", 0))  # The media's time at the annotations' zero.
    seconds_by_slot = {
        slot.attrib["TIME_SLOT_ID"]: (origin_ms + float(slot.attrib["TIME_VALUE"])) / 1000
        for slot in document.iter("TIME_SLOT")
        if "TIME_VALUE" in slot.attrib
    }
    for tier in document.iter("TIER"):
        if "PARENT_REF" in tier.attrib:
            continue  # A dependent tier has words or glosses, not a speaker.
        for start, end, text in _iter_timed_texts(tier, seconds_by_slot):
            yield SpeakerTurn(
                tier.attrib["TIER_ID"],
                start,
                end,
                media_name,
                alias=tier.get("PARTICIPANT", ""),
                annotation=text,
                text=text,
            )


def _iter_timed_texts(
    tier: ElementTree.Element, seconds_by_slot: dict[str, float]
) -> Iterator[tuple[float, float, str]]:
    """Yield the start, end and text of the annotations of `tier`, with 0 and 0 for unknown times.

    Annotations that share unaligned slots are merged if both outer slots are aligned. Their inner
    boundaries are unknown, so they are not merged if the speaker could change at one.
    """
    runs: list[list[ElementTree.Element]] = []
    for annotation in tier.iter("ALIGNABLE_ANNOTATION"):
        slot = annotation.attrib["TIME_SLOT_REF1"]
        if runs and slot not in seconds_by_slot and slot == runs[-1][-1].attrib["TIME_SLOT_REF2"]:
            runs[-1].append(annotation)
        else:
            runs.append([annotation])
    is_one_speaker = bool(tier.get("PARTICIPANT")) or is_role_tier(tier.attrib["TIER_ID"])
    for run in runs:
        start = seconds_by_slot.get(run[0].attrib["TIME_SLOT_REF1"])
        end = seconds_by_slot.get(run[-1].attrib["TIME_SLOT_REF2"])
        texts = [annotation.findtext("ANNOTATION_VALUE", "") for annotation in run]
        if start is None or end is None or not (is_one_speaker or len(run) == 1):
            yield from ((0, 0, text) for text in texts)
        else:
            yield start, end, " ".join(filter(None, texts))


def _choose_media(document: ElementTree.Element, stem: str) -> dict[str, str]:
    """Return the attributes of a linked file: preferably one named `stem`, and then audio."""

    def rank_media(media: dict[str, str]) -> tuple[bool, bool]:
        return _parse_media_path(media).stem != stem, "audio" not in media.get("MIME_TYPE", "")

    candidates = [descriptor.attrib for descriptor in document.iter("MEDIA_DESCRIPTOR")]
    return min(candidates, key=rank_media, default={})


def _parse_media_path(media: dict[str, str]) -> PureWindowsPath:
    # A Windows path accepts both kinds of separator.
    return PureWindowsPath(unquote(media.get("MEDIA_URL", "")))
