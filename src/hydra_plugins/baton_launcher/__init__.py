"""Hydra launchers. Hydra accepts them only from the `hydra_plugins` namespace."""
