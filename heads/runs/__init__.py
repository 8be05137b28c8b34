"""A run's directory and saved model, and the commands that read or redact them."""
