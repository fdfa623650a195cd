"""Baton trains GPT language models, and resumes them exactly after any interruption.

    baton experiment=quickstart              train; the same command again resumes
    baton experiment=hf_wikitext trainer.devices=4 optimizer.lr=1e-3
    baton -m hydra/launcher=submitit_slurm experiment=hf_wikitext seed=1,2

    baton prepare OVERRIDES...      fetch and tokenize ahead of time
    baton plan OVERRIDES...         will it fit, and how long will it take
    baton doctor OVERRIDES...       check the GPUs, the network, the disks and exact resume
    baton resume RUN [OVERRIDES...] continue from the run's stored config
    baton status [DIR]              where each run stands
    baton generate MODEL            sample text
    baton eval MODEL                measure loss, perplexity and bits a byte
    baton export MODEL OUT_DIR      write a Hugging Face model folder
    baton retry STATUS              in an sbatch script: requeue after a crash

`baton COMMAND --help` says more, and `python run.py` is the same as `baton`.
"""

import sys
from typing import NoReturn

from baton.resilience import signals

_WITHOUT_TRAINING = ("prepare", "plan", "doctor", "status", "generate", "eval", "export", "retry")


def main() -> NoReturn:
    argv = sys.argv[1:]
    if not argv or argv[0] not in _WITHOUT_TRAINING:
        signals.listen()  # before any slow import, so that no signal can kill a run
    from baton.commands.dispatch import dispatch
    from baton.launch.exits import exit_code, run_and_exit

    run_and_exit(lambda: exit_code(lambda: dispatch(argv, __doc__)))
