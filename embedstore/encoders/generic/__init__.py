"""Any other speech encoder that transformers implements."""
