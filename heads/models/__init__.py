"""Classification and regression heads: one module for each, and a registry."""
