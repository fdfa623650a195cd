"""A command's progress: a bar on a terminal, and otherwise a plain line now and then."""

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich import progress as bars
from rich.console import Console

_SECONDS_BETWEEN_LINES = 10


@contextmanager
def progress(what: str, total: float, unit: str) -> Iterator[Callable[[float], None]]:
    """Yields a function to call with each amount that is done. `total` may be infinite."""
    console = Console(stderr=True)
    count = bars.TextColumn(f"{{task.completed:,.0f}} {unit}")
    columns = what, bars.BarColumn(), count, bars.TimeElapsedColumn(), bars.TimeRemainingColumn()
    bar = bars.Progress(*columns, console=console, transient=True)
    task = bar.add_task(what, total=total if math.isfinite(total) else None)
    last_line = time.monotonic()

    def advance(amount: float) -> None:
        nonlocal last_line
        bar.advance(task, amount)
        if not console.is_terminal and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            whole = f" of {total:,.0f}" if math.isfinite(total) else ""
            print(f"{what}: {bar.tasks[0].completed:,.0f}{whole} {unit}", file=sys.stderr)

    with bar if console.is_terminal else nullcontext():
        yield advance
