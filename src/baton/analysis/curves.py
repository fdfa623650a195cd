"""A run's metric against steps, tokens, FLOPs or time, and the mean of several runs'."""

import math
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from baton.analysis.run_summary import RunSummary
from baton.runs.metrics import Row, Unreadable

Numbers = NDArray[np.float64]
MOST_POINTS = 400


class Curve(NamedTuple):
    steps: Numbers
    x: Numbers
    y: Numbers
    rows_a_point: int = 1


def curve_of(member: RunSummary, axis: str, after_step: int = 0) -> Curve | None:
    """None if it has no point to show. A long one is averaged down to `MOST_POINTS`."""
    rows = []
    with suppress(Unreadable, OSError):
        rows = member.logged.rows(member.metric, "tokens", "tokens_per_s")
    rows.sort(key=lambda row: row["step"])
    columns = [_column(rows, "step"), _x(member, rows, axis), _column(rows, member.metric)]
    points = np.array(columns)[:, np.isfinite(columns).all(axis=0)]
    points = points[:, max(0, int((points[0] <= after_step).sum()) - 1) :]
    if not (count := points.shape[1]):
        return None
    size = math.ceil(count / MOST_POINTS)
    starts = np.arange(0, count, size)
    steps, x, y = np.add.reduceat(points, starts, axis=1) / np.diff([*starts, count])
    return Curve(steps, x, y, size)


def mean_of(curves: list[Curve]) -> tuple[Numbers, Numbers, Numbers]:
    """At each step, over the curves that reach it: x, the mean and the standard deviation."""
    steps = np.unique(np.concatenate([curve.steps for curve in curves]))
    x, y = np.ma.masked_invalid(
        [
            [np.interp(steps, each.steps, getattr(each, name), np.nan, np.nan) for each in curves]
            for name in ("x", "y")
        ]
    )
    spread = y.std(axis=0, ddof=1).filled(0) if curves[1:] else np.zeros(len(steps))
    return x.mean(axis=0).filled(), y.mean(axis=0).filled(), spread


def _column(rows: list[Row], name: str) -> Numbers:
    return np.array([row.get(name, math.nan) for row in rows], float)


def _x(member: RunSummary, rows: list[Row], axis: str) -> Numbers:
    steps, tokens = _column(rows, "step"), _column(rows, "tokens")
    if axis == "flops":
        wanted = (member.metric in row and "tokens" in row for row in rows)
        flops = (member.flops_for(n) if w else None for n, w in zip(tokens, wanted, strict=True))
        return np.array([*flops], float)
    if axis != "time":
        return tokens if axis == "tokens" else steps
    # A row's speed covers the steps since the row before, in the attempt whose work was kept.
    speeds = _column(rows, "tokens_per_s")
    if (timed := (speeds > 0) & (tokens > 0)).any():
        seconds = np.cumsum(np.diff(tokens[timed], prepend=0) / speeds[timed])
        return np.array(np.interp(steps, steps[timed], seconds))
    done = sum(attempt.steps_done for attempt in member.history)
    return steps * sum(attempt.seconds_training for attempt in member.history) / (done or math.nan)
