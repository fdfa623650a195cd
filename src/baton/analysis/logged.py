"""The numbers in a `metrics.csv`, which may be long, still growing, or saved by a spreadsheet."""

import csv
import io
from contextlib import suppress
from pathlib import Path

Row = dict[str, float]
_TAIL_BYTES = 2**13
_SWAP_MARKS = str.maketrans(",.", ".,")


class Unreadable(Exception):
    """The message says what is wrong with the file."""


class Logged:
    """Unlike `MetricsFile`, it never mends what it reads."""

    def __init__(self, path: Path, is_finished: bool) -> None:
        self._path, self._is_finished = path, is_finished
        self._header = ""
        with suppress(OSError), path.open(encoding="utf-8-sig", errors="replace") as file:
            self._header = file.readline()
        self._delimiter = max(",;\t", key=self._header.count)
        self.names = [name.strip() for name in self._cells(self._header)]

    def rows(self, *names: str, tail: int | None = None) -> list[Row]:
        """In the file's order, each with `step` and those of `names` that it has."""
        if not self._header:
            return []
        if "step" not in self.names:
            raise Unreadable("metrics.csv has no `step` column in its first line")
        with self._path.open("rb") as file:
            size = file.seek(0, io.SEEK_END)
            file.seek(max(0, size - (tail or size)))
            text = file.read().decode(errors="replace")
        # The first line is the header, or the end of a row. With no newline, the last may be
        # half-written, though an editor leaves a whole one so too.
        is_whole = self._is_finished or text.endswith(("\n", "\r"))
        table = map(self._cells, text.splitlines()[1 : None if is_whole else -1])
        places = {name: self.names.index(name) for name in ("step", *names) if name in self.names}
        decimal_commas = self._delimiter != "," and "," in text
        rows = (
            {
                name: _number(name, cell, decimal_commas)
                for name, at in places.items()
                if (cell := cells[at].strip())
            }
            for cells in table
            if len(cells) >= len(self.names) and cells[places["step"]].strip()[:1].isdecimal()
        )
        return [*rows]

    def last_rows(self, metric: str, *others: str) -> list[Row]:
        """By step, from far enough back to hold the metric's last value."""
        for tail in (_TAIL_BYTES, 32 * _TAIL_BYTES, None):
            rows = self.rows(metric, *others, tail=tail)
            by_step = sorted(rows, key=lambda row: row["step"])
            has_it = any(metric in row or metric not in self.names for row in rows)
            if has_it and rows == by_step:
                break
        return by_step

    def _cells(self, line: str) -> list[str]:
        """A line at a time, so that one stray quote cannot swallow the rows after it."""
        if "\0" in line:  # a crash lost a part of it
            return []
        if '"' in line:
            with suppress(csv.Error):
                return next(csv.reader([line], delimiter=self._delimiter, skipinitialspace=True))
        return line.split(self._delimiter)


def _number(name: str, cell: str, decimal_commas: bool) -> float:
    try:
        # Beside decimal commas, a point groups thousands or is a slip. Swapping them refuses it.
        return float(cell.translate(_SWAP_MARKS) if decimal_commas else cell)
    except ValueError:
        raise Unreadable(f"metrics.csv has {cell[:20]!r} under {name}, not a number") from None
