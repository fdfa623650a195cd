"""Scoring a network on lm-eval's tasks. `selection` and `passes` do without that library."""
