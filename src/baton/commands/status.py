"""Show where each run stands; for one run, its attempts as well.

    baton status
    baton status logs/hf_wikitext/default --json

Goodput is the share of the attempts' time that went into steps which were kept.
"""

import argparse
import json
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from baton.cluster import slurm
from baton.config.parse import absolute
from baton.errors import InputError
from baton.runs import attempts, lock
from baton.runs.directory import Run, find_runs

Summary = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dir", nargs="?", help="a run, or a folder of runs (default: logs)")
    parser.add_argument("--json", action="store_true", help="print a JSON list")


def run(args: argparse.Namespace) -> None:
    root = Path(absolute(args.dir or "logs"))
    if args.dir and not root.is_dir():
        raise InputError(f"{args.dir} is not a directory.")
    runs = find_runs(root)
    queue = slurm.queue(filter(None, map(job_of, runs)), timeout=0.6) or {}
    summaries = [summarise(found, queue) for found in runs]
    if args.json:
        print(json.dumps(summaries, indent=1))
    elif not runs:
        print(f"No runs under {Run(root)}.")
    else:
        show_runs(summaries)
        if runs == [Run(root)]:
            _show_attempts(summaries[0]["history"])


def job_of(run: Run) -> str | None:
    """The SLURM job that last took up the run, or was last asked to."""
    last = run.history.read()[-1:]
    if _awaits_its_job(run, last):
        return run.submitted_job()
    return last[0].job_id if last else None


def _awaits_its_job(run: Run, history: list[attempts.Attempt]) -> bool:
    """Whether no attempt has followed the last submission."""
    job = run.submitted_job()
    return job is not None and not any(
        attempt.job_id == job or attempt.started > run.submitted_at() for attempt in history
    )


def summarise(run: Run, queue: dict[str, str]) -> Summary:
    history, job_id = run.history.read(), job_of(run)
    last = history[-1] if history else attempts.Attempt(0, 0)
    running = lock.is_held(run.path) or queue.get(job_id or "") == "RUNNING"
    cause = ""
    awaited = _awaits_its_job(run, history)
    if running and (awaited or last.cause != attempts.FINISHED):
        state = "running"
    elif job_id in queue and not running and (awaited or last.cause != attempts.FINISHED):
        state = "queued"
    elif awaited or not history:
        state, cause = "stopped", "its job ended before the run began"
    elif last.cause == attempts.FINISHED:
        state = "finished"
    else:
        failed = last.cause in (attempts.ERROR, *attempts.CRASHES) and not last.got_sigterm
        state, cause = "failed" if failed else "stopped", last.message or last.cause
    step = last.step if state == "running" else last.saved_step
    timed = [attempt for attempt in history if attempt.steps_done > 0][-1:]
    seconds_left = None
    if timed and last.max_steps and state != "finished":
        seconds = timed[0].seconds_training + timed[0].seconds_validating
        seconds_left = round((last.max_steps - step) * seconds / timed[0].steps_done)
    return {
        "run_dir": str(run.path),
        "state": state,
        "cause": cause or None,
        "job_id": job_id,
        "step": step,
        "max_steps": last.max_steps,
        "train_loss": timed[0].train_loss if timed else None,
        "val_loss": last.val_loss,
        "seconds_left": seconds_left,
        "attempts": len(history),
        "steps_redone": sum(attempt.steps_redone for attempt in history),
        "goodput": attempts.goodput(history, running),
        "history": [
            asdict(attempt)
            | {"steps_done": attempt.steps_done, "steps_redone": attempt.steps_redone}
            | ({"cause": "running"} if attempt is last and state == "running" else {})
            for attempt in history
        ],
    }


def show_runs(summaries: list[Summary]) -> None:
    """Each run's path has a line of its own, so that it can be copied whole from 80 columns."""
    template = "  {:<9}{:<11}{:>13}{:>7}{:>7}{:>10}{:>6}{:>7}{:>8}"
    print(
        template.format("state", "job", "step", "loss", "val", "left", "tries", "redone", "goodput")
    )
    for summary in summaries:
        print(Run(Path(summary["run_dir"])))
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
