"""Opening what earlier releases stored. No other package knows of those releases."""

from baton.runs.migrations.release_1 import event_sizes

__all__ = ["event_sizes"]
