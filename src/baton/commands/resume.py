"""Continue a run from its own stored config, whatever the YAML says today.

baton resume RUN [OVERRIDES...]
baton resume logs/quickstart/default
baton resume logs/quickstart/default trainer.max_steps=400 trainer.devices=2
baton resume logs/hf_wikitext/default -m hydra/launcher=submitit_slurm
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore

from baton.config.parse import absolute, literal, to_dict
from baton.errors import InputError
from baton.flags import Overrides
from baton.launch.compose import run_hydra
from baton.launch.train import train
from baton.runs.directory import Run
from baton.runs.stored_config import stored_config

_FIXED = (
    "experiment",
    "model",
    "datamodule",
    "loss",
    "optimizer",
    "scheduler",
    "trainer",
    "run_dir",
)


@dataclass
class Flags:
    overrides: Overrides  # the first is the run


def run(args: Flags) -> None:
    resume(args.overrides)


def resume(argv: Sequence[str]) -> None:
    if not argv or argv[0].startswith("-"):
        raise InputError("Name the run first: baton resume RUN [OVERRIDES...]")
    run, overrides = Run(Path(absolute(argv[0]))), argv[1:]
    if run.path.parent.name == "checkpoints" or run.path.name.startswith("hpc_ckpt_"):
        raise InputError(f"{run} is a checkpoint. Give its run's directory, or use init_from=.")
    if (stored := stored_config(run)) is None:
        if run.has_checkpoint():
            raise InputError(f"{run} was made by a script's own Trainer: run that script again.")
        raise InputError(f"{run} is not a run: it has no config.yaml. `baton status` lists runs.")
    values = to_dict(stored)
    for group in ("logger", "callbacks"):
        values[group] = _moved(values[group], str(stored.run_dir), str(run.path))
    for key in (override.split("=")[0].lstrip("+~") for override in overrides):
        if key in _FIXED:
            raise InputError(
                f"{key}= cannot be changed when resuming. Override single keys, or start a new "
                f"run from this one's weights with init_from={run}."
            )
        if key in ("logger", "callbacks"):
            values[key] = {}
    values["run_dir"] = str(run.path)
    ConfigStore.instance().store(name="stored", node=literal(values))
    run_hydra(train, overrides, trains=True, root="resume")


def _moved(node: Any, old: str, new: str) -> Any:
    """Follow the run, if it has been moved or copied since `${run_dir}` was resolved."""
    if isinstance(node, dict):
        return {name: _moved(item, old, new) for name, item in node.items()}
    if isinstance(node, str) and Path(node).is_relative_to(old):
        return new + node.removeprefix(old)
    return node
