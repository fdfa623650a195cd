"""The Lightning callbacks that Baton adds to a run."""
