"""Read turn files, which say who speaks when. Each format is a module with `parse_turns`."""

from embedstore.corpora.turns.registry import TURN_SUFFIXES, detect_turn_format, read_turns
from embedstore.corpora.turns.turn import SpeakerTurn

__all__ = ["TURN_SUFFIXES", "SpeakerTurn", "detect_turn_format", "read_turns"]
