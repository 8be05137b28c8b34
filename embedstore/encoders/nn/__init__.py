"""Transformer blocks and kernels that the encoder families share."""
