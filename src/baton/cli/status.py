"""Show where each run stands; for one run, its attempts as well.

    baton status
    baton status logs/hf_wikitext/default --json

With no DIR it looks in $BATON_LOG_DIR, in logs, and in each log_dir that was used from here.
Goodput is the share of the attempts' time that went into steps which were kept.
"""

import json
from dataclasses import dataclass
from typing import Annotated

from typer import Argument, Option

from baton.cluster.slurm import client as slurm
from baton.errors import InputError
from baton.runs import log_dirs
from baton.runs.directory import Run, as_typed
from baton.runs.status_table import show_attempts, show_runs


@dataclass
class Flags:
    dir: Annotated[str | None, Argument(metavar="DIR", help="a run, or a folder of runs")] = None
    json: Annotated[bool, Option("--json", help="print a JSON list")] = False


def run(args: Flags) -> None:
    folder = args.dir and args.dir.removeprefix("log_dir=")  # as it was given for training
    root = log_dirs.log_dir(folder)
    if folder and not root.is_dir():
        raise InputError(f"{folder} is not a directory.")
    runs = log_dirs.runs_in(folder)
    summaries = slurm.summaries({each: each.history.read() for each in runs})
    if args.json:
        print(json.dumps(summaries, indent=1))
    elif not runs:
        print(f"No runs under {as_typed(root)}.")
    else:
        show_runs(summaries)
        if runs == [Run(root)]:  # the user named one run
            show_attempts(summaries[0]["history"])
