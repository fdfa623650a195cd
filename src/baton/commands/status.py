"""Show where each run stands; for one run, its attempts as well.

    baton status
    baton status logs/hf_wikitext/default --json

Goodput is the share of the attempts' time that went into steps which were kept.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from baton.config.parse import absolute
from baton.errors import InputError
from baton.resilience import slurm
from baton.runs.directory import Run, as_typed, find_runs
from baton.runs.status import job_of, summarise
from baton.runs.status_table import show_attempts, show_runs


@dataclass
class Flags:
    dir: Annotated[
        str | None, Argument(metavar="DIR", help="a run, or a folder of runs (default: logs)")
    ] = None
    json: Annotated[bool, Option("--json", help="print a JSON list")] = False


def run(args: Flags) -> None:
    root = Path(absolute(args.dir or "logs"))
    if args.dir and not root.is_dir():
        raise InputError(f"{args.dir} is not a directory.")
    runs = find_runs(root)
    queue = slurm.queue(filter(None, map(job_of, runs)), timeout=0.6) or {}
    summaries = [summarise(found, queue) for found in runs]
    if args.json:
        print(json.dumps(summaries, indent=1))
    elif not runs:
        print(f"No runs under {as_typed(root)}.")
    else:
        show_runs(summaries)
        if runs == [Run(root)]:
            show_attempts(summaries[0]["history"])
