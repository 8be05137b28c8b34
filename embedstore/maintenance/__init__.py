"""Verify, repair, compact, label and delete the contents of a store."""
