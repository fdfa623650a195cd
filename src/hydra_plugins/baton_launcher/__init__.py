"""Baton's Hydra launchers. Hydra accepts launchers only from the `hydra_plugins` namespace.

Its scan passes over modules whose names begin with `_`, so other Hydra programs in the same
environment keep the stock launchers.
"""
