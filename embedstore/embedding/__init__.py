"""Waveforms to embeddings, independent of any store. `encoding` is the one path for all callers."""
