"""The schema of a run's result, as TypedDicts. It imports only the standard library."""
