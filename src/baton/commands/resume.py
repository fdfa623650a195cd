"""Continue a run from its own stored config, whatever the YAML says today.

baton resume RUN [OVERRIDES...]
baton resume logs/quickstart/default
baton resume logs/quickstart/default trainer.max_steps=400 trainer.devices=2
baton resume logs/hf_wikitext/default -m hydra/launcher=submitit_slurm
baton resume logs/hf_wikitext/default -m hydra/launcher=as_submitted    # as its last job was
baton resume logs/quickstart/default checkpoint.keep_last=1    # prunes a finished run
"""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from rich.filesize import decimal

from baton.config.parse import absolute, literal, to_dict
from baton.config.schema import Config
from baton.errors import InputError
from baton.flags import Overrides
from baton.launch.compose import run_hydra
from baton.launch.train import train
from baton.resilience.layout import layout_from_launcher
from baton.resilience.other_job import refuse_if_taken
from baton.runs import lock
from baton.runs.checkpoint_store import Keep, publish
from baton.runs.checkpoints import saved_steps
from baton.runs.directory import Run
from baton.runs.stored_config import (
    AS_SUBMITTED,
    check_run,
    is_damaged,
    resume_command,
    store_config,
    stored_config,
    stored_launcher,
)

log = logging.getLogger(__name__)

_FIXED = (
    "experiment",
    "model",
    "datamodule",
    "loss",
    "optimizer",
    "scheduler",
    "trainer",
    "run_dir",
    "hydra.run.dir",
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
        raise InputError(_why_not(run))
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
    if stored.log_dir and not Path(stored.log_dir).is_dir():  # the run has come from elsewhere
        values["log_dir"] = None
    ConfigStore.instance().store(name="stored", node=literal(values))
    if AS_SUBMITTED in overrides:
        _store_launcher(run)
    prunes = any(override.lstrip("+").startswith("checkpoint.keep_") for override in overrides)
    run_hydra(_train_or_prune if prunes else train, overrides, trains=True, root="resume")


def _store_launcher(run: Run) -> None:
    if (settings := stored_launcher(run)) is None:
        raise InputError(
            f"{run} has no readable record of a submission. Use hydra/launcher=submitit_slurm."
        )
    group, name = AS_SUBMITTED.split("=")
    node = {"defaults": ["submitit_slurm", "_self_"], **literal(settings)}
    ConfigStore.instance().store(group=group, name=name, node=node)


def _why_not(run: Run) -> str:
    if is_damaged(run):
        return (
            f"{run}/config.yaml is damaged, and no checkpoint has a copy. Run the command that "
            "began the run again."
        )
    if run.has_checkpoint():
        return f"{run} was made by a script's own Trainer: run that script again."
    if job := run.submitted_job():
        return f"Job {job} never began {run}. Run the command that submitted it again."
    return f"{run} is not a run: it has no config.yaml. `baton status` lists runs."


def _train_or_prune(config: Config) -> float | None:
    """Only `resume` prunes: another command may lack the keys by which checkpoints were kept."""
    if not _is_finished(config) or layout_from_launcher():
        return train(config)  # whose saves prune
    _prune(config)  # with no ranks, so that a login node can do it for a run of any size
    return Run.of(config).val_loss()


def _is_finished(config: Config) -> bool:
    """Whole or not: passing over a damaged checkpoint would start training where the user types."""
    saved, limits = saved_steps(Run.of(config).checkpoints), config.trainer
    with suppress(OSError, ValueError, TypeError):
        return saved[max(saved)].progress().finished(limits.max_steps, limits.max_epochs)
    return False


def _prune(config: Config) -> None:
    run = Run.of(config)
    check_run(config)
    refuse_if_taken(run)
    keys = vars(config.checkpoint)
    for name, node in config.callbacks.items():  # HpcCheckpoint's own arguments outrank those
        if node and (name == "hpc_checkpoint" or "HpcCheckpoint" in node["_target_"]):
            keys = keys | node | ({"keep_best": bool(node["monitor"])} if "monitor" in node else {})
    keep = Keep(*(keys[f"keep_{name}"] for name in ("last", "every_n_steps", "epochs", "best")))
    with lock.acquire(run.path):
        saved = saved_steps(run.checkpoints)
        if damage := saved[max(saved)].verify():
            raise InputError(
                f"Nothing was removed, since step_{max(saved)} is damaged: {damage}. To go back "
                f"to a whole checkpoint and finish again: {resume_command(config)}"
            )
        publish(saved[max(saved)], keep)
        store_config(config)
    kept = sorted(saved_steps(run.checkpoints))
    log.info(
        "Removed %d checkpoint(s), and kept step %s. The run takes %s.",
        len(saved) - len(kept),
        ", ".join(map(str, kept)),
        decimal(run.disk_bytes()),
    )


def _moved(node: Any, old: str, new: str) -> Any:
    """Follow the run, if it has been moved or copied since `${run_dir}` was resolved."""
    if isinstance(node, dict):
        return {name: _moved(item, old, new) for name, item in node.items()}
    if isinstance(node, str) and Path(node).is_relative_to(old):
        return new + node.removeprefix(old)
    return node
