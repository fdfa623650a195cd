"""Starting a run from any step of another run."""
