"""Baton's Hydra launchers. Hydra accepts launchers only from the `hydra_plugins` namespace.

Hydra's scan for plugins skips modules whose names begin with `_`. That is why these do: other Hydra
programs in the same environment keep the stock launchers.
"""
