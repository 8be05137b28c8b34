"""Join the entries of a word-level transcript into utterances."""

import statistics

from embedstore.corpora.turns.turn import SpeakerTurn

_MIN_WORD_COUNT = 5
_MAX_MEDIAN_WORD_SECONDS = 0.7
_MAX_PAUSE_SECONDS = 0.5
_SENTENCE_ENDINGS = (".", "?", "!", "。", "？", "！")


def is_word_level(turns: list[SpeakerTurn]) -> bool:
    """Return whether each of `turns` is one word, as with whisper.cpp's `--max-len 1`."""
    if len(turns) < _MIN_WORD_COUNT or any(turn.annotation for turn in turns):
        return False
    word_count = sum(len(turn.text.split()) == 1 for turn in turns)
    median_seconds = statistics.median(turn.end - turn.start for turn in turns)
    return word_count >= 0.8 * len(turns) and median_seconds < _MAX_MEDIAN_WORD_SECONDS


def join_words(words: list[SpeakerTurn]) -> list[SpeakerTurn]:
    """Join each speaker's consecutive `words`, up to a pause or the end of a sentence."""
    groups = [words[:1]]
    for word in words[1:]:
        previous = groups[-1][-1]
        if (
            word.speaker != previous.speaker
            or previous.text.endswith(_SENTENCE_ENDINGS)
            or word.start < previous.start
            or word.start - previous.end > _MAX_PAUSE_SECONDS
        ):
            groups.append([])
        groups[-1].append(word)
    return [
        group[0]._replace(end=group[-1].end, text=" ".join(word.text for word in group).strip())
        for group in groups
    ]
