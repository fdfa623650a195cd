"""When to save a checkpoint, and how its state is written and read."""
