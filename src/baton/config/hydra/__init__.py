"""Baton's changes to Hydra, and its use of Hydra's private API."""
