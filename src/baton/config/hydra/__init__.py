"""All of Baton's use of Hydra's private API."""
