"""Runs and their attempts, as tables."""

import time
from collections.abc import Sequence
from pathlib import Path

from baton.runs.directory import as_typed
from baton.runs.status import Summary

_RUN = ("state", "job", "step", "loss", "val", "left", "tries", "redone", "goodput", "disk")
_SECONDS = ("starting", "training", "saving")
_ATTEMPT = ("#", "started", "steps", "redone", *_SECONDS, "ranks", "ended by")
_WORDS = ("state", "job", "started", "ended by")


def show_runs(summaries: list[Summary]) -> None:
    """Each run's path has a line of its own, so that it can be copied whole from 80 columns."""
    header, *rows = _lines(_RUN, [*map(_run_cells, summaries)])
    print(header)
    for summary, row in zip(summaries, rows, strict=True):
        print(as_typed(Path(summary["run_dir"])), row, sep="\n")
        if branch := summary["branch"]:
            print(f"  branch of {as_typed(Path(branch['parent']))}, after step {branch['step']}")
        if summary["cause"]:
            print(f"  cause: {summary['cause'].splitlines()[0]}")
        if summary["gave_up"]:
            print(f"  not requeued: {summary['gave_up']}")
        if summary["left_out"]:
            print(f"  nodes left out after a failure: {', '.join(summary['left_out'])}")
            if summary["state"] == "queued" and "NodeNotAvail" in (summary["cause"] or ""):
                print(f"  to allow all: scontrol update JobId={summary['job_id']} ExcNodeList=")


def show_attempts(history: list[Summary]) -> None:
    print("", *_lines(_ATTEMPT, [*map(_attempt_cells, history)]), sep="\n")


def _lines(headers: Sequence[str], rows: list[list[object]]) -> list[str]:
    """One for the header and one a row. rich would take a second for a thousand."""
    table = [[*headers], *([*map(str, row)] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    gap = 2 if sum(widths) + 2 * len(widths) <= 80 else 1
    styles = [
        f"{'<' if name in _WORDS else '>'}{n}" for name, n in zip(headers, widths, strict=True)
    ]
    return ["  " + (" " * gap).join(map(format, row, styles)).rstrip() for row in table]


def _run_cells(summary: Summary) -> list[object]:
    return [
        summary["state"],
        summary["job_id"] or "-",
        f"{summary['step']}/{summary['max_steps'] or '?'}",
        _number(summary["train_loss"], ".3f"),
        _number(summary["val_loss"], ".3f"),
        _duration(summary["seconds_left"]),
        summary["attempts"],
        summary["steps_redone"],
        _number(summary["goodput"], ".0%"),
        _size(summary["disk_bytes"]),
    ]


def _attempt_cells(attempt: Summary) -> list[object]:
    return [
        attempt["number"],
        time.strftime("%b %d %H:%M", time.localtime(attempt["started"])),
        f"{attempt['start_step']}-{attempt['step']}",
        attempt["steps_redone"],
        *(_duration(attempt[f"seconds_{kind}"]) for kind in _SECONDS),
        attempt["world_size"],
        attempt["cause"] + (f" on {attempt['crashed_on']}" if attempt["crashed_on"] else ""),
    ]


def _number(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)


def _size(size: float) -> str:
    """In four characters at most, by powers of 1,000: 512B, 4.1M, 89G."""
    for unit in "BkMGTP":  # noqa: B007
        if size < 999.5:
            break
        size /= 1000
    return f"{size:.{int(size < 9.95 and unit != 'B')}f}{unit}"


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{rest:02}" if hours < 100 else f"{hours} h"
