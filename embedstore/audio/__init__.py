"""Decode any audio to 16 kHz float32 on its playback timeline, in bounded memory."""

SAMPLE_RATE = 16_000
