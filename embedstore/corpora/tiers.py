"""Interpret the tiers of TextGrid, ELAN and Audacity files.

A tier can be one speaker, a sequence of speaker names, a speech detector's output, or comments.
"""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable

from embedstore.corpora.turns.turn import (
    ROLE_NAME_PATTERN,
    SpeakerTurn,
    parse_speaker_prefixes,
    remove_speaker_prefix,
)

type _TurnsByTier = dict[str, list[SpeakerTurn]]
type _NamePredicate = Callable[[str], bool]

_SILENCE_TEXT_PATTERN = re.compile(
    r"sp|#|<p:?>|\(\.+\)|[<\[(]?(?i:silent|silence|sil|pause|non[-_ ]?speech)[>\])]?"
)
_BLANK_AUDIO_TEXT = "[BLANK_AUDIO]"  # whisper.cpp's transcript of silence.
_COMMENT_TIER_PATTERN = re.compile(
    r"(?i)(^|[\W_])(comments?|notes?|remarks?|gestures?|gaze|topics?)($|[\W_])"
)
_TRANSCRIPT_TIER_PATTERN = re.compile(r"(?i)word|text|transcri|utterance|sentence|ortho")
_VAD_TIER_PATTERN = re.compile(r"(?i)silen|vad|pause|activity")
_VAD_TEXTS = {"sounding", "speech", "sound"}  # Praat's is "sounding".
# Also matches the empty name of Audacity's only tier.
_SPEAKER_TIER_PATTERN = re.compile(
    r"(?i)|speakers?( ?_?id)?|spk|who|roles?|turns?|talkers?|diari.*|sprecher"
)
_MAX_SPEAKER_COUNT = 12
_MAX_NAME_WORDS = 3


def resolve_tier_speakers(
    turns: list[SpeakerTurn], is_selected: _NamePredicate, *, has_selection: bool
) -> list[SpeakerTurn]:
    """Return one recording's `turns` without silences, with a person's name as each `speaker`.

    `is_selected` says whether the user selected a name, and `has_selection` whether they selected
    any. A selected name decides how an ambiguous tier is read.
    """
    tiers = _group_speech_by_tier(turns, is_selected)
    for tier in [tier for tier in tiers if _is_vad_tier(tier, tiers[tier])]:
        # It covers every speaker, so next to their tiers it would overlap them all.
        vad_turns = tiers.pop(tier)
        if not tiers or is_selected(tier):
            return [turn._replace(speaker="", alias=tier, text="") for turn in vad_turns]

    names_by_tier = _find_speaker_names(tiers, is_selected, has_selection)
    # Next to a tier of speaker names, a tier that is not named as a role has only words.
    word_tiers = [
        tier
        for tier in tiers
        if names_by_tier and tier not in names_by_tier and not ROLE_NAME_PATTERN.fullmatch(tier)
    ]
    transcript_tier = next(filter(_TRANSCRIPT_TIER_PATTERN.search, word_tiers), None)
    resolved_turns = []
    for tier, tier_turns in tiers.items():
        if tier in names_by_tier:
            pairs = zip(tier_turns, names_by_tier[tier], strict=True)
            named_turns = [_assign_speaker(turn, name) for turn, name in pairs]
            if transcript_tier and not any(turn.text for turn in named_turns):
                named_turns = _assign_words(named_turns, tiers[transcript_tier])
            resolved_turns += named_turns
        elif tier not in word_tiers:
            resolved_turns += tier_turns
    return resolved_turns


def _assign_words(turns: list[SpeakerTurn], words: list[SpeakerTurn]) -> list[SpeakerTurn]:
    """Give each of `turns` the text of the `words` whose midpoints it contains."""
    words = sorted(words, key=lambda word: word.start + word.end)
    midpoints = [(word.start + word.end) / 2 for word in words]
    turns_with_words = []
    for turn in turns:
        contained = words[bisect_right(midpoints, turn.start) : bisect_right(midpoints, turn.end)]
        turns_with_words.append(turn._replace(text=" ".join(word.text for word in contained)))
    return turns_with_words


def is_role_tier(tier: str) -> bool:
    """Return whether the name `tier` denotes one person, as `PAR` does and `speaker` does not."""
    return bool(ROLE_NAME_PATTERN.fullmatch(tier)) and not _SPEAKER_TIER_PATTERN.fullmatch(tier)


def _assign_speaker(turn: SpeakerTurn, name: str) -> SpeakerTurn:
    text = "" if turn.text == name else remove_speaker_prefix(turn.text, name)
    return turn._replace(speaker=name, alias="", text=text)


def _group_speech_by_tier(turns: list[SpeakerTurn], is_selected: _NamePredicate) -> _TurnsByTier:
    """Group `turns`, dropping silences, and dropping comment tiers if any other tier remains."""
    tiers: _TurnsByTier = defaultdict(list)
    for turn in turns:
        if not _SILENCE_TEXT_PATTERN.fullmatch(turn.annotation) and turn.text != _BLANK_AUDIO_TEXT:
            tiers[turn.speaker].append(turn)
    speech_tiers = {
        tier: tier_turns
        for tier, tier_turns in tiers.items()
        if not _COMMENT_TIER_PATTERN.search(tier) or is_selected(tier)
    }
    return speech_tiers or tiers


def _is_vad_tier(tier: str, turns: list[SpeakerTurn]) -> bool:
    texts = {turn.annotation.lower() for turn in turns}
    if not texts <= _VAD_TEXTS:
        return False
    if _VAD_TIER_PATTERN.search(tier):
        return True
    return texts == {"sounding"} and not ROLE_NAME_PATTERN.fullmatch(tier)


def _find_speaker_names(
    tiers: _TurnsByTier, is_selected: _NamePredicate, has_selection: bool
) -> dict[str, list[str]]:
    """Return a speaker's name for each turn, for the tiers whose texts name the speakers."""
    names_by_tier = {}
    for tier, turns in tiers.items():
        if names := _parse_explicit_names(tier, turns):
            names_by_tier[tier] = names
        elif is_selected(tier) or is_selected(turns[0].alias):
            return {}  # The user selected a tier as a speaker, so every tier is one.
    if names_by_tier:
        return names_by_tier
    is_only_candidate = not has_selection and len(tiers) == 1
    return {
        tier: [turn.annotation for turn in turns]
        for tier, turns in tiers.items()
        if _is_probable_name_tier(tier, turns, is_selected, is_only_candidate)
    }


def _parse_explicit_names(tier: str, turns: list[SpeakerTurn]) -> list[str] | None:
    """Return the names if most texts have a `Name:` prefix, or are roles such as `PAR`."""
    if is_role_tier(tier):
        return None
    texts = [turn.annotation for turn in turns]
    prefixes = parse_speaker_prefixes(texts)
    if 2 * sum(map(bool, prefixes)) > len(texts):
        return prefixes
    role_count = sum(bool(ROLE_NAME_PATTERN.fullmatch(text)) for text in texts)
    distinct_count = len(set(texts))
    if 5 * role_count < 4 * len(texts) or distinct_count > _MAX_SPEAKER_COUNT:
        return None
    return texts if distinct_count > 1 or _SPEAKER_TIER_PATTERN.fullmatch(tier) else None


def _is_probable_name_tier(
    tier: str, turns: list[SpeakerTurn], is_selected: _NamePredicate, is_only_candidate: bool
) -> bool:
    """Return whether the texts are probably names: few and short, and selected or recurring."""
    texts = {turn.annotation for turn in turns}
    has_selected_text = any(map(is_selected, texts))
    if not tier and has_selected_text:
        return True
    max_word_count = max(len(text.split()) for text in texts)
    if len(texts) > _MAX_SPEAKER_COUNT or max_word_count > _MAX_NAME_WORDS:
        return False
    if has_selected_text:
        return True
    if len(texts) == 1:
        return False
    if _SPEAKER_TIER_PATTERN.fullmatch(tier):
        return True
    return is_only_candidate and len(turns) > len(texts) and not ROLE_NAME_PATTERN.fullmatch(tier)
