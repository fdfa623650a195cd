"""Composing overrides onto a run's stored config, in place of the shipped YAML."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore

from baton.branches.changes import moved
from baton.config.parse import literal, to_dict
from baton.config.schema import Config
from baton.errors import InputError
from baton.runs.directory import Run
from baton.runs.stored_config import AS_SUBMITTED, stored_launcher


def keys_of(overrides: Sequence[str]) -> set[str]:
    """Without `+recipe=`, which adds a group of the user's and is judged by the keys it sets."""
    named = (override.split("=")[0] for override in overrides)
    return {key.lstrip("+~") for key in named if key != "+recipe"}


def values_of(config: Config, overrides: Sequence[str]) -> dict[str, Any]:
    """As OmegaConf takes them. Paths in the run follow `run_dir`, since it may be another now."""
    values: dict[str, Any] = literal(to_dict(config))
    for group in ("logger", "callbacks"):
        nodes = {} if group in keys_of(overrides) else values[group]
        values[group] = moved(nodes, literal(str(config.run_dir)), "${run_dir}")
    if config.log_dir and not Path(config.log_dir).is_dir():  # the run has come from elsewhere
        values["log_dir"] = None
    return values


def store(values: dict[str, Any]) -> None:
    ConfigStore.instance().store(name="stored", node=values)


def store_launcher(run: Run, overrides: Sequence[str]) -> None:
    """Make `hydra/launcher=as_submitted` an option, if it is asked for."""
    if AS_SUBMITTED not in overrides:
        return
    if (settings := stored_launcher(run)) is None:
        raise InputError(
            f"{run} has no readable record of a submission. Use hydra/launcher=submitit_slurm."
        )
    group, name = AS_SUBMITTED.split("=")
    node = {"defaults": ["submitit_slurm", "_self_"], **literal(settings)}
    ConfigStore.instance().store(group=group, name=name, node=node)
