"""The wav2vec2 and HuBERT encoders."""
