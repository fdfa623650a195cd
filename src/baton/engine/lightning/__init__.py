"""All of the engine's use of Lightning's private API: subclasses of its loops and connectors.

Each of them has Lightning's Trainer, as its base class does, and uses only Lightning's own
attributes of it. Baton's state comes in a `Fit`. The Trainer is typed `Any` here, because
Lightning sets many of those attributes from outside the class.
"""
