"""The user's source as a part of a run: finding it, comparing it, storing it and importing it."""
