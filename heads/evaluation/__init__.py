"""Targets, labeled datasets, cross-validation splits, metrics and confidence intervals."""
