"""MFCCs as a feature set of one layer."""
