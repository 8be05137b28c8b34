"""Controls and analyses that accompany a headline score."""
