"""A comparison as a figure: each group's mean curve, in a band of one standard deviation."""

import logging
import textwrap
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from baton.analysis.curves import Curve, Numbers, curve_of, mean_of
from baton.analysis.groups import SeedGroup, changed_keys
from baton.analysis.labels import assignments, plain, short_names
from baton.analysis.run_summary import RunSummary
from baton.errors import InputError

log = logging.getLogger(__name__)

# Okabe and Ito's colours, less the yellow. The markers tell the lines apart in grey as well.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS = "osD^vPX"
_LEFT_OUT: dict[str, Any] = {"linestyle": (0, (3, 2)), "linewidth": 0.8}
_OTHERS: dict[str, Any] = {"color": "0.78", "linewidth": 0.6, "zorder": 0.9}
_STYLE: Any = {
    "font.size": 9,
    "legend.fontsize": 8,
    "pdf.fonttype": 42,  # publishers refuse Type 3
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.use_mathtext": True,
    "grid.color": "0.92",
    "text.usetex": False,
}
_X_LABELS = {"steps": "Steps", "tokens": "Tokens", "flops": "Training FLOPs"}
_Y_LABELS = {"val/loss": "Validation loss", "train/loss": "Training loss"}
_STEEP_SHARE = 0.2


def save_plot(path: Path, groups: list[SeedGroup], metric: str, axis: str, zoom: bool) -> None:
    with matplotlib.rc_context(_STYLE):
        figure = draw(groups, metric, axis, zoom)
        try:
            figure.savefig(path, dpi=300, bbox_inches="tight")
        except OSError as error:
            raise InputError(f"Cannot write --plot {path}: {error.strerror}.") from None


def draw(groups: list[SeedGroup], metric: str, axis: str, zoom: bool) -> Figure:
    curves = _curves(groups, metric, axis)
    x_label = _X_LABELS.get(axis) or _rescale_time(curves)
    figure = Figure(figsize=(6.2, 3.8))  # no pyplot, so no display
    axes = figure.subplots()
    names = short_names(changed_keys(groups))
    drawn = [group for group in groups if any(member in curves for member in group.members)]
    has_texts = len({letter for group in drawn for letter in group.validations}) > 1
    means, left_out, counts = [], [], list[int]()
    for group, colour, marker in zip(drawn, COLOURS, _MARKERS, strict=False):
        seeds = [curves[member] for member in group.averaged if member in curves]
        x, y, spread = mean_of(seeds) if seeds else np.empty((3, 0))
        label = ", ".join(assignments(group.changes, names)) or (
            "baseline" if names else plain(metric)
        )
        label += f" [text {','.join(group.validations)}]" * (has_texts and bool(group.validations))
        marks = np.unique(np.linspace(len(x) - 1, 0, min(len(x), 8)).round().astype(int)).tolist()
        style = {"marker": marker, "markersize": 3.2, "markevery": marks, "linewidth": 1.3}
        axes.plot(x, y, color=colour, label=label, zorder=3 - len(counts) / 10, **style)
        axes.fill_between(x, y - spread, y + spread, color=colour, alpha=0.2, linewidth=0)
        means += [(x, y - spread), (x, y + spread)] * bool(seeds)
        counts.append(len(seeds))
        for curve in (curves[m] for m in group.members if m.left_out and m in curves):
            dot = "." if len(curve.x) == 1 else ""
            axes.plot(curve.x, curve.y, color=colour, marker=dot, **_LEFT_OUT)
            left_out.append((curve.x, curve.y))
    for group in drawn[len(COLOURS) :]:
        if seeds := [curves[member] for member in group.averaged if member in curves]:
            axes.plot(*mean_of(seeds)[:2], **_OTHERS)
    if more := len(drawn[len(COLOURS) :]):
        axes.plot([], [], label=f"{more} more", **_OTHERS)
    if left_out:
        axes.plot([], [], color="0.3", label="a run that is not averaged", **_LEFT_OUT)
    smoothed = max(curve.rows_a_point for curve in curves.values())
    y_label = _Y_LABELS.get(metric, plain(metric)) + f" (means of {smoothed} rows)" * (smoothed > 1)
    axes.set_ylabel(y_label, parse_math=False)
    axes.set_xlabel(x_label)
    _frame(axes, means or left_out, axis, zoom)
    _legend(axes, counts)
    return figure


def _curves(groups: list[SeedGroup], metric: str, axis: str) -> dict[RunSummary, Curve]:
    members = [member for group in groups for member in group.members if member.value is not None]
    shown = {str(member.run.path) for member in members}

    def shared_steps(member: RunSummary) -> int:
        """A branch would hide its parent's line."""
        origin = member.run.origin()
        return origin["step"] if origin and origin["parent"] in shown else 0

    curves = {m: curve for m in members if (curve := curve_of(m, axis, shared_steps(m)))}
    if not curves:
        raise InputError(f"There is nothing to plot: no run has {metric} with its {axis}.")
    if lost := [plain(str(member.run)) for member in members if member not in curves]:
        log.warning("Not plotted, for lack of %s against %s: %s", metric, axis, " ".join(lost))
    return curves


def _rescale_time(curves: dict[RunSummary, Curve]) -> str:
    longest = max(curve.x[-1] for curve in curves.values())
    unit, seconds = ("h", 3600) if longest > 7200 else ("min", 60) if longest > 300 else ("s", 1)
    curves |= {member: curve._replace(x=curve.x / seconds) for member, curve in curves.items()}
    return f"Training time ({unit})"


def _frame(axes: Axes, lines: list[tuple[Numbers, Numbers]], axis: str, zoom: bool) -> None:
    ends = [x[-1] for x, _ in lines]
    if max(ends) > 10 * min(ends) > 0:  # runs of very different sizes
        axes.set_xscale("log")
    else:
        axes.set_xlim(left=0)
        if axis in ("steps", "tokens"):
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
            axes.locator_params(axis="x", integer=True)
    # The first steps' fall would squeeze the differences between the ends into a few pixels.
    late = np.concatenate([y[x >= _STEEP_SHARE * x[-1]] for x, y in lines])
    if zoom and (margin := 0.05 * np.ptp(late)) and min(len(x) for x, _ in lines) > 1:
        axes.set_ylim(late.min() - margin, late.max() + margin)


def _legend(axes: Axes, counts: list[int]) -> None:
    """Inside if it is small, and otherwise below. `counts` are each coloured group's seeds."""
    lines = [line for line in axes.lines if not str(line.get_label()).startswith("_child")]
    labels = [str(line.get_label()) for line in lines]
    title = f"Mean ± s.d. of {counts[0]} seeds" if counts[0] > 1 else None
    if len(set(counts)) > 1:
        labels[: len(counts)] = [f"{a} (n={n})" for a, n in zip(labels, counts, strict=False)]
        title = "Mean ± s.d. of n seeds"
    place: dict[str, Any] = {"loc": "best", "edgecolor": "none", "framealpha": 0.9}
    if len(labels) > 5 or max(map(len, labels)) > 40:
        place = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.16), "frameon": False}
        place["ncols"] = 2 if max(map(len, labels)) <= 36 else 1
    labels = [textwrap.fill(label, 90) for label in labels]
    legend = axes.legend(lines, labels, title=title, title_fontsize=8, alignment="left", **place)
    for text in legend.get_texts():
        text.set_parse_math(False)
