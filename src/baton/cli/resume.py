"""Continue a run from its own stored config, whatever the YAML says today.

baton resume RUN [OVERRIDES...]
baton resume logs/quickstart/default
baton resume logs/quickstart/default trainer.max_steps=400 trainer.devices=2
baton resume logs/hf_wikitext/default -m hydra/launcher=submitit_slurm
baton resume logs/hf_wikitext/default -m hydra/launcher=as_submitted    # as its last job was
baton resume logs/quickstart/default checkpoint.keep_last=1    # prunes a finished run
"""

from dataclasses import dataclass
from pathlib import Path

from baton.branches.parent import refuse_a_checkpoint
from baton.cli.flags import Overrides
from baton.config.parse import absolute, literal
from baton.config.schema import Config
from baton.engine.layout import layout_from_launcher
from baton.errors import InputError
from baton.launch import prune, stored
from baton.launch.compose import run_hydra
from baton.launch.train import train
from baton.runs.directory import Run
from baton.runs.stored_config import config_of_run

# Choosing one of these anew would replace a whole section of the stored config, or move the run.
_FIXED_KEYS = {
    *("experiment", "recipe", "model", "datamodule", "loss", "optimizer", "scheduler", "trainer"),
    *("run_dir", "hydra.run.dir"),
}


@dataclass
class Flags:
    overrides: Overrides  # the first word names the run


def run(args: Flags) -> None:
    if not args.overrides or args.overrides[0].startswith("-"):
        raise InputError("Name the run first: baton resume RUN [OVERRIDES...]")
    path, *overrides = args.overrides
    resumed = Run(Path(absolute(path)))
    refuse_a_checkpoint(resumed)
    config = config_of_run(resumed)
    fixed = sorted(stored.keys_of(overrides) & _FIXED_KEYS)
    if fixed:
        raise InputError(
            f"{fixed[0]}= cannot be changed when resuming, though single keys can. To go on with "
            f"another schedule, loss or data in a new run: baton branch {resumed} branch.step=N"
        )
    stored.store(stored.values_of(config, overrides) | {"run_dir": literal(str(resumed.path))})
    stored.store_launcher(resumed, overrides)
    prunes = any(override.lstrip("+").startswith("checkpoint.keep_") for override in overrides)
    run_hydra(_train_or_prune if prunes else train, overrides, trains=True, root="resume")


def _train_or_prune(config: Config) -> float | None:
    """Prune a finished run, or train any other, which prunes as it saves.

    Only `baton resume` prunes a finished run, since it alone knows all the run's `keep_` keys.
    """
    if not prune.is_finished(config) or layout_from_launcher():
        return train(config)
    prune.prune(config)
    return Run.of(config).val_loss()
