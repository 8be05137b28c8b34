"""The paper that describes each kind of encoder, for the methods section of a report."""

import os

_PARSELMOUTH_CITATION = (
    "Jadoul et al. (2018). Introducing Parselmouth: A Python interface to Praat. "
    "Journal of Phonetics 71."
)
# Keyed by a substring of the model's published name. The first match is used.
_CITATIONS = {
    "text:sentence-transformers/": "Reimers and Gurevych (2019). Sentence-BERT: Sentence "
    "Embeddings using Siamese BERT-Networks. arXiv:1908.10084.",
    "xlsr": "Conneau et al. (2020). Unsupervised Cross-lingual Representation Learning for Speech "
    "Recognition. arXiv:2006.13979.",
    "xls-r": "Babu et al. (2021). XLS-R: Self-supervised Cross-lingual Speech Representation "
    "Learning at Scale. arXiv:2111.09296.",
    "wav2vec2": "Baevski et al. (2020). wav2vec 2.0: A Framework for Self-Supervised Learning of "
    "Speech Representations. arXiv:2006.11477.",
    "hubert": "Hsu et al. (2021). HuBERT: Self-Supervised Speech Representation Learning by Masked "
    "Prediction of Hidden Units. arXiv:2106.07447.",
    "wavlm": "Chen et al. (2021). WavLM: Large-Scale Self-Supervised Pre-Training for Full Stack "
    "Speech Processing. arXiv:2110.13900.",
    "whisper": "Radford et al. (2022). Robust Speech Recognition via Large-Scale Weak Supervision. "
    "arXiv:2212.04356.",
    "campplus": "Wang et al. (2023). CAM++: A Fast and Efficient Network for Speaker Verification "
    "Using Context-Aware Masking. Interspeech 2023.",
    "egemaps": "Eyben et al. (2016). The Geneva Minimalistic Acoustic Parameter Set (GeMAPS) for "
    "Voice Research and Affective Computing. IEEE Transactions on Affective Computing 7(2).",
    "prosody": _PARSELMOUTH_CITATION,
    "phonation": _PARSELMOUTH_CITATION,
}


def find_citation(origin: str) -> str | None:
    """Return the citation for a hub name or a built-in model, or None if there is none.

    A directory has no citation, because its name does not identify the model.
    """
    if os.path.isabs(origin.removeprefix("text:")):
        return None
    for substring, citation in _CITATIONS.items():
        if substring in origin.lower():
            return citation
    return None
