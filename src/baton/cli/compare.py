"""Rank a sweep: a row for each group of runs that differ only in their seed, best first.

    baton compare logs/quickstart
    baton compare logs/quickstart --plot loss.pdf --x tokens
    baton compare logs/a logs/b/*lr* --metric tasks/hellaswag/acc_norm --csv

A row has the mean and the sample standard deviation of its finished runs' last values.
Other runs are listed under it, and not averaged. With no DIR it looks where `baton status` does.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from baton.analysis import table
from baton.analysis.groups import higher_is_better, ranked, require_logged
from baton.analysis.run_summary import DEFAULT_METRIC, read_members
from baton.analysis.validation import label_validations
from baton.errors import InputError
from baton.runs import log_dirs
from baton.runs.directory import Run, as_typed

_DIRS = Argument(
    metavar="DIR", help="runs, or folders of runs", default_factory=list, show_default=False
)


@dataclass
class Flags:
    dirs: Annotated[list[str], _DIRS]
    metric: Annotated[str, Option(metavar="NAME", help="a column of metrics.csv")] = DEFAULT_METRIC
    best: Annotated[Literal["auto", "min", "max"], Option(help="auto goes by the name")] = "auto"
    json: Annotated[bool, Option("--json", help="print a JSON list")] = False
    csv: Annotated[bool, Option("--csv", help="print CSV")] = False
    plot: Annotated[str | None, Option(metavar="FILE", help="draw to a .png or .pdf")] = None
    x: Annotated[
        Literal["steps", "tokens", "flops", "time"],
        Option(help="the plot's horizontal axis", case_sensitive=False),
    ] = "steps"
    no_zoom: Annotated[bool, Option("--no_zoom", help="plot the steep start as well")] = False


def run(args: Flags) -> None:
    if args.json and args.csv:
        raise InputError("Give --json or --csv, not both.")
    picture = None if args.plot is None else _picture(args.plot)
    members = read_members(_runs(args.dirs), args.metric)
    require_logged(members, args.metric)
    highest_first = higher_is_better(args.metric) if args.best == "auto" else args.best == "max"
    groups = ranked(members, highest_first)
    label_validations([member for group in groups for member in group.members], args.metric)
    if picture:
        from baton.analysis.plot import save_plot

        save_plot(picture, groups, args.metric, args.x, zoom=not args.no_zoom)
    if args.json or args.csv:
        (table.show_json if args.json else table.show_csv)(groups, args.metric)
    else:
        table.show_table(groups, args.metric, highest_first)


def _picture(name: str) -> Path:
    path = Path(name).expanduser()
    if path.suffix.lower() not in (".png", ".pdf"):
        raise InputError(f"--plot {name} must end in .png or .pdf.")
    if not path.parent.is_dir():
        raise InputError(f"--plot {name}: there is no folder {path.parent}.")
    return path


def _runs(dirs: list[str]) -> list[Run]:
    """Each once, by whatever paths it is reached. Files that a glob takes in are passed over."""
    folders: list[str | None] = [name.removeprefix("log_dir=") for name in dirs] or [None]
    for folder in filter(None, folders):
        if not log_dirs.log_dir(folder).exists():
            raise InputError(f"{folder} is not a directory.")
    runs: dict[Path, Run] = {}
    for found in (found for folder in folders for found in log_dirs.runs_in(folder)):
        runs.setdefault(found.path.resolve(), found)
    if not runs:
        roots = (as_typed(log_dirs.log_dir(folder)) for folder in folders)
        raise InputError(f"No runs under {', '.join(roots)}.")
    return [*runs.values()]
