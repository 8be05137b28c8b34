"""Speech encoders: waveforms to hidden states.

`registry` lists the encoder families, `checkpoint` finds a model's files, `loading` builds its
network, and `inference` and `training` run it.

`architecture`, `registry`, `checkpoint` and each family's `config` import no torch, so a command
with nothing to encode never loads it.
"""
