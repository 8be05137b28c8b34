"""CAM++, a speaker model: one embedding for each clip."""
