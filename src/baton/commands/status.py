"""Show where each run stands; for one run, its attempts as well.

    baton status
    baton status logs/hf_wikitext/default --json

Goodput is the share of the attempts' time that went into steps which were kept.
"""

import json
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from baton.config.parse import absolute
from baton.errors import InputError
from baton.resilience import slurm
from baton.runs.directory import Run, as_typed, find_runs
from baton.runs.status import Summary, job_of, summarise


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
            _show_attempts(summaries[0]["history"])


def show_runs(summaries: list[Summary]) -> None:
    """Each run's path has a line of its own, so that it can be copied whole from 80 columns."""
    template = "  {:<9}{:<11}{:>13}{:>7}{:>7}{:>10}{:>6}{:>7}{:>8}"
    print(
        template.format("state", "job", "step", "loss", "val", "left", "tries", "redone", "goodput")
    )
    for summary in summaries:
        print(as_typed(Path(summary["run_dir"])))
        print(
            template.format(
                summary["state"],
                summary["job_id"] or "-",
                f"{summary['step']}/{summary['max_steps'] or '?'}",
                _number(summary["train_loss"], ".3f"),
                _number(summary["val_loss"], ".3f"),
                _duration(summary["seconds_left"]),
                summary["attempts"],
                summary["steps_redone"],
                _number(summary["goodput"], ".0%"),
            )
        )
        if summary["cause"]:
            print(f"  cause: {summary['cause'].splitlines()[0]}")


def _show_attempts(history: list[Summary]) -> None:
    template = "{:>3}  {:<13}{:>13}{:>7}{:>10}{:>10}{:>9}  {}"
    print(
        "\n"
        + template.format(
            "#", "started", "steps", "redone", "starting", "training", "saving", "ended by"
        )
    )
    for attempt in history:
        print(
            template.format(
                attempt["number"],
                time.strftime("%b %d %H:%M", time.localtime(attempt["started"])),
                f"{attempt['start_step']}-{attempt['step']}",
                attempt["steps_redone"],
                *(
                    _duration(attempt[f"seconds_{kind}"])
                    for kind in ("starting", "training", "saving")
                ),
                attempt["cause"],
            )
        )


def _number(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
