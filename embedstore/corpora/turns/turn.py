"""A speaker turn, and the speaker names that transcribers prefix to its text."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

_ROLE_WORD_PATTERN = (
    r"(?i:(?:par|inv|int|exa|pat|ther|doc|participant|interviewer|investigator|examiner"
    r"|patient|client|subject|therapist|clinician|doctor|speaker|spk)[ _]?(?:\d{1,3}|\b[a-z])?)"
)
ROLE_NAME_PATTERN = re.compile(rf"[A-Z]\d{{0,2}}|{_ROLE_WORD_PATTERN}")
_PREFIX_PATTERN = re.compile(
    r"(?:>> ?|- ?|\*)?(?:\[(?P<bracketed>[^\]]{1,60})\] ?[:：]"
    r"|[\[(](?P<numbered>(?i:speaker)[ _]?(?:\w{1,3}|\?))[\])]"
    r"|\[\[(?P<doubled>[^\]]{1,60})\]\]"
    rf"|(?P<role>{_ROLE_WORD_PATTERN}) ?[:：]"
    r"|(?P<bare>[^:：\[\]?!]{1,60}?) ?(?:：|:(?=\s|$)))"
)


class SpeakerTurn(NamedTuple):
    speaker: str  # Or the tier's name. Empty if the file has no speaker names.
    start: float  # In `unit`.
    end: float
    recording_name: str = ""  # As the file states it, with or without the suffix.
    channel: str = ""
    alias: str = ""  # Another name that selects this speaker.
    annotation: str = ""  # The value of a tier's interval: words, or perhaps the speaker's name.
    text: str = ""  # The spoken words, if the file has them. Never stored.
    # Only a table has another unit, or "" for none. `convert_to_seconds` applies it.
    unit: str = "seconds"


def parse_speaker_prefixes(texts: Sequence[str]) -> list[str]:
    """Return the name in each `Name: words`, or "" for a text that has none."""
    matches = [_PREFIX_PATTERN.match(text) for text in texts]
    names = [match[match.lastgroup or 0].strip() if match else "" for match in matches]
    name_counts = Counter(names)
    if 2 * name_counts[""] >= len(names):
        # Prefixes are rare, so a bare one is only punctuation, unless it recurs in a transcript
        # that starts with a name.
        starts_with_name = bool(names and names[0])
        for index, match in enumerate(matches):
            if match and match["bare"] and not (starts_with_name and name_counts[names[index]] > 1):
                names[index] = ""
    is_manual_transcript = all(match["bare"] or match["role"] for match in matches if match)
    if is_manual_transcript and _is_named_only_at_changes(names):
        for index in range(1, len(names)):
            names[index] = names[index] or names[index - 1]
    return names


def split_speaker_prefixes(texts: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the names of `parse_speaker_prefixes`, and the texts without them."""
    names = parse_speaker_prefixes(texts)
    return names, list(map(remove_speaker_prefix, texts, names))


def remove_speaker_prefix(text: str, name: str) -> str:
    match = _PREFIX_PATTERN.match(text)
    return text[match.end() :].lstrip() if name and match and name in match[0] else text


def _is_named_only_at_changes(names: list[str]) -> bool:
    """Return whether the transcriber wrote a name only where the speaker changes."""
    present_names = list(filter(None, names))
    if len(present_names) < 2 or not names[0] or 4 * names.count("") <= len(names):
        return False
    return all(name != next_name for name, next_name in pairwise(present_names))
