"""Baton trains GPT language models, and resumes them exactly after any interruption.

    baton experiment=quickstart              train; the same command again resumes
    baton experiment=hf_wikitext trainer.devices=4 optimizer.lr=1e-3
    baton -m hydra/launcher=submitit_slurm experiment=hf_wikitext seed=1,2

    baton prepare OVERRIDES...      fetch and tokenize ahead of time
    baton plan OVERRIDES...         will it fit, and how long will it take
    baton doctor OVERRIDES...       check the GPUs, the network, the disks and exact resume
    baton resume RUN [OVERRIDES...] continue from the run's stored config
    baton branch RUN branch.step=N  a new run from any step, with [OVERRIDES...]
    baton status [DIR]              where each run stands
    baton batch RUN --step N        the text that a step trained on, and its files
    baton compare [DIR]             rank a sweep over its seeds, and plot it
    baton generate MODEL            sample text
    baton eval MODEL...             measure loss and perplexity, or lm-eval's tasks
    baton export MODEL OUT_DIR      write a Hugging Face model folder
    baton retry STATUS              in an sbatch script: requeue if no task has

`baton COMMAND --help` says more, and `python run.py` is the same as `baton`.
"""

import difflib
import re
import sys
from importlib import import_module
from typing import NoReturn

import baton
from baton.engine import signals
from baton.errors import InputError
from baton.launch import streams

# Each has a module in `commands/`, with a dataclass `Flags` and a function `run` that takes it.
COMMANDS = (
    "prepare",
    "plan",
    "doctor",
    "resume",
    "branch",
    "status",
    "batch",
    "compare",
    "generate",
    "eval",
    "export",
    "retry",
)


def main() -> NoReturn:
    streams.restart_if_ascii()
    argv = sys.argv[1:]
    if not argv or argv[0] in ("resume", "branch") or argv[0] not in COMMANDS:
        signals.listen()  # before any slow import, so that no signal can kill a run
    from baton.launch.exits import exit_code, run_and_exit

    run_and_exit(lambda: exit_code(lambda: dispatch(argv)))


def dispatch(argv: list[str]) -> None:
    """Run the command that `argv` names. Anything else is training."""
    name = argv[0] if argv else ""
    if name == "--version":
        print(f"baton {baton.__version__}")
    elif name in COMMANDS:
        from baton.cli.flags import parse

        module = import_module(f"baton.cli.{'evaluate' if name == 'eval' else name}")
        # Not inside Typer, which has exit codes of its own for Ctrl+C and a closed pipe.
        module.run(parse(name, module.Flags, module.__doc__ or "", argv[1:]))
    elif re.fullmatch("[a-z]+", name):
        guess = difflib.get_close_matches(name, COMMANDS, n=1)
        hint = f"Did you mean `baton {guess[0]}`?" if guess else "To train: baton experiment=NAME"
        raise InputError(f"`{name}` is neither a command nor a KEY=VALUE override. {hint}")
    else:
        from baton.launch.compose import run_hydra
        from baton.launch.train import train

        if {"-h", "--help"} & set(argv):
            print(__doc__)
        run_hydra(train, argv, trains=True)
