"""Opening what earlier releases stored. No other package knows of those releases."""

from baton.runs.migrations.release_1 import event_sizes, hardware_in_log, tokenizer_for_step_0

__all__ = ["event_sizes", "hardware_in_log", "tokenizer_for_step_0"]
