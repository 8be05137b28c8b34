"""Infer which of two classes is the clinical condition from the classes' names."""

import re

import numpy as np

from embedstore.message_log import MessageLog
from embedstore.option_names import format_option

_CASE_WORD = re.compile(
    r"affected|probands?|yes|true|pos(itive)?|present|cases?|patients?|ill|sick|disease[d]?"
    r"|disorder(ed)?|impaired"
    r"|depress\w*|mdd|mde|current|acute|relapsed?|symptomatic|suicid\w*|anxi\w*|gad|ptsd|bipolar"
    r"|mani[ac]|psycho(sis|tic)|schizo\w*|dement\w*|alzheimer\w*|ad|mci|parkinson\w*|pd|abnormal"
    r"|pathological|dysarthri\w*"
)
_CONTROL_WORD = re.compile(
    r"false|neg(ative)?|absent|none|controls?|ctrl|ctl|hcs?|nc|cn|healthy|normal|well|typical"
    r"|remit\w*|remission|recover\w*|euthymi[ac]|asymptomatic|nd"
)
_NEGATIONS = ("no", "not", "non", "never", "without")
# These words have a polarity only when they are the whole class name.
_STANDALONE_POLARITIES = {"1": 1, "y": 1, "0": -1, "n": -1} | dict.fromkeys(_NEGATIONS, -1)


def infer_positive_class(
    target_name: str, class_names: list[str], y: np.ndarray, notes: MessageLog
) -> int:
    """Return the index of the class whose name suggests a condition, or else of the rarer class."""
    first_polarity, second_polarity = map(_compute_name_polarity, class_names)
    if first_polarity != second_polarity:
        return int(second_polarity > first_polarity)
    # The counts are reversed so that a tie selects the second class.
    rarer_index = 1 - int(np.bincount(y)[::-1].argmin())
    is_tie = 2 * np.count_nonzero(y) == len(y)
    notes.info(
        f"The class names of {target_name} do not indicate which is the condition, so "
        f"{'the later' if is_tie else 'the rarer'}, {class_names[rarer_index]!r}, is the positive "
        f"class. Pass {format_option('positive')} to choose."
    )
    return rarer_index


def _compute_name_polarity(class_name: str) -> int:
    """Return 1 for `depressed` and `not remitted`, -1 for `no` and `remitted MDD`, or else 0."""
    words = re.sub(r"[\W_]+", " ", class_name.lower()).split()
    if len(words) == 1 and words[0] in _STANDALONE_POLARITIES:
        return _STANDALONE_POLARITIES[words[0]]
    polarities = set()
    for previous_word, word, next_word in zip(["", *words], words, [*words[1:], ""], strict=False):
        stem = word.removeprefix("non").removeprefix("un")
        polarity = _get_word_polarity(word) or -_get_word_polarity(stem)
        is_negated = previous_word in _NEGATIONS or next_word == "free"
        polarities.add(-polarity if is_negated else polarity)
    return -1 if -1 in polarities else max(polarities, default=0)


def _get_word_polarity(word: str) -> int:
    if _CASE_WORD.fullmatch(word):
        return 1
    return -1 if _CONTROL_WORD.fullmatch(word) else 0
