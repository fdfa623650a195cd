"""Continue a run from its own stored config, whatever the YAML says today.

baton resume RUN [OVERRIDES...]
baton resume logs/quickstart/default
baton resume logs/quickstart/default trainer.max_steps=400 trainer.devices=2
baton resume logs/hf_wikitext/default -m hydra/launcher=submitit_slurm
baton resume logs/hf_wikitext/default -m hydra/launcher=as_submitted    # as its last job was
baton resume logs/quickstart/default checkpoint.keep_last=1    # prunes a finished run
"""

import logging
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rich.filesize import decimal

from baton.branches.offers import branch_offer, other_offers
from baton.branches.parent import refuse_a_checkpoint
from baton.cli.flags import Overrides
from baton.cluster.slurm.client import refuse_if_taken
from baton.config.parse import absolute, literal
from baton.config.schema import Config
from baton.engine.layout import layout_from_launcher
from baton.errors import InputError
from baton.launch import stored
from baton.launch.compose import run_hydra
from baton.launch.train import train
from baton.runs import lock
from baton.runs.checkpoint_store import Keep, publish
from baton.runs.checkpoints import saved_steps
from baton.runs.directory import Run
from baton.runs.stored_config import (
    check_run,
    config_of_run,
    resume_command,
    store_config,
)

log = logging.getLogger(__name__)

_FIXED = (
    "experiment",
    "recipe",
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
    refuse_a_checkpoint(run)
    config = config_of_run(run)
    for key in sorted(stored.keys_of(overrides) & {*_FIXED}):
        raise InputError(
            f"{key}= cannot be changed when resuming, though single keys can.\n"
            + _instead(run, config, key, overrides)
        )
    values = stored.values_of(config, overrides)
    stored.store(values | {"run_dir": literal(str(run.path))})
    stored.store_launcher(run, overrides)
    prunes = any(override.lstrip("+").startswith("checkpoint.keep_") for override in overrides)
    run_hydra(_train_or_prune if prunes else train, overrides, trains=True, root="resume")


def _instead(run: Run, config: Config, key: str, overrides: Sequence[str]) -> str:
    is_another = key == "optimizer" and f"optimizer={config.optimizer.name}" not in overrides
    if is_another or key in ("experiment", "recipe", "model"):
        return other_offers(run, config, is_same_model=key != "model")
    return branch_offer(run, config, [*map(shlex.quote, overrides)])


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
