"""The layouts in which other tools keep recordings with their labels."""

from pathlib import Path

from embedstore.corpora import audformat, bids, common_voice, huggingface, speechbrain
from embedstore.corpora.listing import CorpusReader

# In order of detection. Stores record the keys.
DATASET_READERS: dict[str, CorpusReader] = {
    "audformat": audformat.READER,
    "bids": bids.READER,
    "common-voice": common_voice.READER,
    "speechbrain": speechbrain.READER,
    "huggingface": huggingface.READER,
}


def detect_dataset_reader(source: Path) -> CorpusReader | None:
    readers = DATASET_READERS.values()
    return next((reader for reader in readers if reader.is_supported_source(source)), None)
