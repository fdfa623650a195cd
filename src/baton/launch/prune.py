"""Pruning a finished run's checkpoints without starting any rank, as a login node can."""

import logging

from rich.filesize import decimal

from baton.cluster.slurm import client as slurm
from baton.config.schema import Config
from baton.errors import InputError
from baton.runs import lock
from baton.runs.checkpoint_store import Keep, publish
from baton.runs.checkpoints import saved_steps
from baton.runs.directory import Run
from baton.runs.stored_config import check_run, resume_command, store_config

log = logging.getLogger(__name__)


def is_finished(config: Config) -> bool:
    """Tell whether the run's newest checkpoint is of its last step.

    That checkpoint counts even if its weights are damaged. Passing over it would start training
    on the machine where the user only meant to prune.
    """
    saved = saved_steps(Run.of(config).checkpoints)
    try:
        progress = saved[max(saved)].progress()
    except (OSError, ValueError, TypeError):  # there is no checkpoint, or its progress is damaged
        return False
    return progress.finished(config.trainer.max_steps, config.trainer.max_epochs)


def prune(config: Config) -> None:
    """Delete the checkpoints that `config` does not keep, if the newest checkpoint is whole."""
    run = Run.of(config)
    check_run(config)
    slurm.refuse_if_taken(run)
    with lock.acquire(run.path):
        saved = saved_steps(run.checkpoints)
        last_step = max(saved)
        damage = saved[last_step].verify()
        if damage:
            raise InputError(
                f"Nothing was removed, since step_{last_step} is damaged: {damage}. To go back "
                f"to a whole checkpoint and finish again: {resume_command(config)}"
            )
        publish(saved[last_step], _keep_rules(config))
        store_config(config)
    kept = sorted(saved_steps(run.checkpoints))
    log.info(
        "Removed %d checkpoint(s), and kept step %s. The run takes %s.",
        len(saved) - len(kept),
        ", ".join(map(str, kept)),
        decimal(run.disk_bytes()),
    )


def _keep_rules(config: Config) -> Keep:
    """Return the `checkpoint.keep_` keys. The arguments of an `HpcCheckpoint` outrank them."""
    rules = dict(vars(config.checkpoint))
    for name, node in config.callbacks.items():
        if node and (name == "hpc_checkpoint" or "HpcCheckpoint" in node["_target_"]):
            rules |= node
            if "monitor" in node:
                rules["keep_best"] = bool(node["monitor"])
    return Keep(
        rules["keep_last"], rules["keep_every_n_steps"], rules["keep_epochs"], rules["keep_best"]
    )
