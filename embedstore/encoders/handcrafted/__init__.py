"""Named acoustic features: prosody, phonation and eGeMAPS."""
