"""Scoring a network on lm-eval's tasks. Only `harness` and `loading` import that library."""
