"""transformers at its fastest on a GPU, from WAV files to pooled vectors on disk.

Usage: `padded_peer.py MODEL AUDIO_DIRECTORY OUTPUT_FILE DEVICE [--compile]`. DataLoader workers
read batches of similar length into pinned memory, the model runs in half precision, and one masked
operation pools all clips. It prints the throughput after the first batches, which include any
compilation. It neither hashes the audio nor measures the recording conditions.
"""

import json
import os
import sys
import time
import wave
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from timing import SAMPLE_RATE
from transformers import Wav2Vec2Model

_BATCH_SECONDS = 640
_WARMUP_BATCH_COUNT = 3
# Of wav2vec2's convolutional feature encoder, in samples.
_RECEPTIVE_FIELD = 400
_HOP_LENGTH = 320


class PooledModel(torch.nn.Module):
    """Maps padded waveforms and their lengths to (clips, layers, 3, dim): mean, std and maximum.

    The result is wrong for wav2vec2 base, whose group normalization includes the padding.
    """

    def __init__(self, model):
        super().__init__()
        self.model = model
        # Only checkpoints with layer normalization were trained with an attention mask.
        self._uses_mask = model.config.feat_extract_norm == "layer"

    def forward(self, inputs, lengths):
        mask = None
        if self._uses_mask:
            mask = (torch.arange(inputs.shape[1], device=inputs.device) < lengths[:, None]).long()
        output = self.model(inputs, attention_mask=mask, output_hidden_states=True)
        states = torch.stack([*output.hidden_states[:-1], output.last_hidden_state], 1).float()
        frame_counts = ((lengths - _RECEPTIVE_FIELD) // _HOP_LENGTH + 1)[:, None, None, None]
        is_padding = torch.arange(states.shape[2], device=inputs.device)[:, None] >= frame_counts
        mean = states.masked_fill(is_padding, 0).sum(2, keepdim=True) / frame_counts
        squares = (states - mean).masked_fill(is_padding, 0).square()
        std = (squares.sum(2, keepdim=True) / frame_counts).sqrt()
        maximum = states.masked_fill(is_padding, -torch.inf).amax(2, keepdim=True)
        return torch.cat([mean, std, maximum], 2)


def normalize_waveform(waveform):
    return (waveform - waveform.mean()) / np.sqrt(waveform.var() + 1e-7)


def pad_waveforms(waveforms):
    """Return the normalized `waveforms` as one zero-padded matrix, and their lengths."""
    clips = [torch.from_numpy(normalize_waveform(waveform)) for waveform in waveforms]
    lengths = torch.tensor([len(clip) for clip in clips])
    return torch.nn.utils.rnn.pad_sequence(clips, batch_first=True), lengths


def read_batch(paths):
    waveforms = []
    for path in paths:
        with wave.open(str(path)) as file:
            waveforms.append(np.frombuffer(file.readframes(file.getnframes()), "<i2").astype("f4"))
    return pad_waveforms(waveforms)


def group_by_length(directory):
    """Return batches of the 16-bit WAV files in `directory`, longest first."""
    sizes = {path: path.stat().st_size for path in directory.rglob("*.wav")}
    paths = sorted(sizes, key=sizes.get, reverse=True)
    batches = []
    start = 0
    while start < len(paths):
        clip_count = max(2 * SAMPLE_RATE * _BATCH_SECONDS // sizes[paths[start]], 1)
        batches.append(paths[start : start + clip_count])
        start += clip_count
    return batches


@torch.inference_mode()
def main():
    model_directory, audio_directory, output_path, device_name = sys.argv[1:5]
    is_gpu = device_name != "cpu"
    dtype = torch.float16 if is_gpu else torch.float32
    loader = torch.utils.data.DataLoader(
        group_by_length(Path(audio_directory)),
        batch_size=None,
        collate_fn=read_batch,
        num_workers=max(os.cpu_count() - 4, 1),
        pin_memory=is_gpu,
        multiprocessing_context="fork",
    )
    batches = iter(loader)  # the workers read while the model loads
    model = Wav2Vec2Model.from_pretrained(model_directory, dtype=dtype).to(device_name)
    network = torch.compile(PooledModel(model), dynamic=True, disable="--compile" not in sys.argv)

    sample_counts = []
    finish_times = [time.perf_counter()]

    def write_batch(file, pooled, copied_event):
        if copied_event:
            copied_event.synchronize()
        file.write(pooled.numpy())
        finish_times.append(time.perf_counter())

    with open(output_path, "wb") as file, ThreadPoolExecutor(1) as writer:
        writes = []
        for inputs, lengths in batches:
            sample_counts.append(int(lengths.sum()))
            inputs = inputs.to(device_name, non_blocking=True).to(dtype)
            pooled = network(inputs, lengths.to(device_name, non_blocking=True))
            pooled = pooled.to("cpu", non_blocking=True)
            copied_event = torch.cuda.current_stream().record_event() if is_gpu else None
            writes.append(writer.submit(write_batch, file, pooled, copied_event))
        for write in writes:
            write.result()

    warmup_count = min(_WARMUP_BATCH_COUNT, len(sample_counts) - 1)
    audio_seconds = sum(sample_counts[warmup_count:]) / SAMPLE_RATE
    print(
        json.dumps({"throughput": audio_seconds / (finish_times[-1] - finish_times[warmup_count])})
    )


if __name__ == "__main__":
    main()
