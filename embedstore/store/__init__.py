"""The on-disk store, whose format is specified in docs/format.md."""
