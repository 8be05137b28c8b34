"""Baselines that use transformers and scikit-learn directly, as a typical user's script does.

Usage: python plain.py (serve PORT | embed AUDIO... | study MANIFEST)
"""

import io
import sys
from pathlib import Path

import av
import numpy as np
import torch
from timing import MODEL
from transformers import AutoModel

_NETWORK = AutoModel.from_pretrained(MODEL).eval()


@torch.inference_mode()
def compute_pooled_layers(waveform):
    """Return the mean of each layer's frames, as (layers, dim)."""
    inputs = torch.from_numpy((waveform - waveform.mean()) / waveform.std())[None]
    return torch.cat(_NETWORK(inputs, output_hidden_states=True).hidden_states).mean(1).numpy()


def embed_file(file):
    """Return `compute_pooled_layers` of a 16 kHz file, which is a path or a file object."""
    with av.open(file) as container:
        blocks = [frame.to_ndarray()[0] for frame in container.decode(audio=0)]
    return compute_pooled_layers(np.hstack(blocks).astype("f4"))


def embed_files(*paths):
    return [embed_file(path) for path in paths]


def serve_embeddings(port):
    import uvicorn
    from fastapi import Body, FastAPI, Response

    app = FastAPI()

    @app.post("/embed")
    def embed_upload(audio: bytes = Body(media_type="audio/wav")):
        buffer = io.BytesIO()
        np.save(buffer, embed_file(io.BytesIO(audio)))
        return Response(buffer.getvalue())

    uvicorn.run(app, host="127.0.0.1", port=int(port), log_level="warning")


def score_layers(manifest):
    """Print the UAR of logistic regression on each layer, over five speaker-disjoint folds."""
    import pandas as pd
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GroupKFold, cross_val_score
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    table = pd.read_csv(manifest)
    paths = [str(Path(manifest).parent / path) for path in table["path"]]
    head = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    for layer_features in np.stack(embed_files(*paths), axis=1):
        scores = cross_val_score(
            head,
            layer_features,
            table["emotion"],
            groups=table["speaker"],
            cv=GroupKFold(),
            scoring="balanced_accuracy",
        )
        print(scores.mean())


if __name__ == "__main__":
    commands = {"serve": serve_embeddings, "embed": embed_files, "study": score_layers}
    commands[sys.argv[1]](*sys.argv[2:])
