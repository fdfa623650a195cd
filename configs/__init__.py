"""The YAML that Hydra composes, shipped as `baton.configs`."""
