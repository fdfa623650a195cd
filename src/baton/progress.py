"""A command's progress: a bar on a terminal, and otherwise a plain line now and then."""

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console

_SECONDS_BETWEEN_LINES = 10


@contextmanager
def progress(what: str, total: float, unit: str) -> Iterator[Callable[[float], None]]:
    """Show progress on stderr, and yield a function to call with each amount that is done.

    `total` may be infinite.
    """
    console = Console(stderr=True)
    if not console.is_terminal:
        yield _line_printer(what, total, unit)
        return
    count = bars.TextColumn(f"{{task.completed:,.0f}} {unit}")
    columns = what, bars.BarColumn(), count, bars.TimeElapsedColumn(), bars.TimeRemainingColumn()
    with bars.Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task(what, total=total if math.isfinite(total) else None)
        yield lambda amount: bar.advance(task, amount)


def _line_printer(what: str, total: float, unit: str) -> Callable[[float], None]:
    if math.isfinite(total):
        unit = f"of {total:,.0f} {unit}"
    done = 0.0
    printed_at = time.monotonic()

    def advance(amount: float) -> None:
        nonlocal done, printed_at
        done += amount
        if time.monotonic() - printed_at > _SECONDS_BETWEEN_LINES:
            printed_at = time.monotonic()
            print(f"{what}: {done:,.0f} {unit}", file=sys.stderr)

    return advance
