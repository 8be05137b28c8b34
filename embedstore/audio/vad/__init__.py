"""Voice activity detection (VAD), and the timing measures derived from it."""
