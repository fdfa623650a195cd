"""Fetch and tokenize what a run will read, so that it then needs no network.

baton prepare experiment=hf_wikitext trainer.max_steps=20000
baton prepare experiment=fineweb_124m -m hydra/launcher=submitit_slurm    # as a job array
"""

from dataclasses import dataclass

from baton.cli.flags import Overrides
from baton.launch.compose import run_hydra
from baton.launch.prepare import prepare


@dataclass
class Flags:
    overrides: Overrides


def run(args: Flags) -> None:
    run_hydra(prepare, args.overrides, trains=False, prepares=True)
