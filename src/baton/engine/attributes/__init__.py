"""Saving and restoring the plain attributes of a user's objects.

`kinds.py` says which objects Baton looks inside. `watch.py` notes how they stand before training,
and finds what has changed since. `encoding.py` turns a change into data that torch's restricted
unpickler loads, and `state.py` collects the changes for a checkpoint, and applies them again.
"""
