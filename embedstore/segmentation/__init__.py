"""Split audio into windows and speech regions, and record how a model's audio was split."""
