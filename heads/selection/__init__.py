"""Fit many candidate models, and select among them by nested cross-validation."""
