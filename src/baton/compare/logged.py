"""The numbers in a `metrics.csv`, which may be long, still growing, or saved by a spreadsheet."""

import csv
import io
from contextlib import suppress
from pathlib import Path

Row = dict[str, float]
_TAIL_BYTES = 2**13


class Unreadable(Exception):
    """The message says what is wrong with the file."""


class Logged:
    """Unlike `MetricsFile`, it never mends what it reads."""

    def __init__(self, path: Path, is_finished: bool) -> None:
        self._path, self._is_finished = path, is_finished
        header = b""
        with suppress(OSError), path.open("rb") as file:
            header = file.readline()
        text, self._start = header.decode("utf-8-sig", "replace"), len(header)
        self._delimiter = max(",;\t", key=text.count)
        self.names = [name.strip() for row in self._cells(text)[:1] for name in row]

    def rows(self, *names: str, tail: int | None = None) -> list[Row]:
        """In the file's order, each with `step` and those of `names` that it has."""
        if not self._start:
            return []
        if "step" not in self.names:
            raise Unreadable("metrics.csv has no `step` column in its first line")
        with self._path.open("rb") as file:
            size = file.seek(0, io.SEEK_END)
            if file.seek(max(self._start, size - (tail or size))) > self._start:
                file.readline()
            text = file.read().decode(errors="replace")
        table = self._cells(text)
        # With no newline a row may be half-written, though an editor leaves a whole one so too.
        is_open = table and not text.endswith("\n")
        if is_open and not (self._is_finished and len(table[-1]) == len(self.names)):
            table.pop()
        places = {name: self.names.index(name) for name in ("step", *names) if name in self.names}
        rows = (
            {name: self._number(name, cells[at]) for name, at in places.items() if cells[at]}
            for cells in table
            if len(cells) >= len(self.names) and cells[places["step"]].strip().isdecimal()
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

    def _cells(self, text: str) -> list[list[str]]:
        # A line at a time, so that one stray quote cannot swallow the rows after it.
        lines = (line for line in text.splitlines() if "\0" not in line)
        try:
            return [
                next(csv.reader([line], delimiter=self._delimiter))
                if '"' in line
                else line.split(self._delimiter)
                for line in lines
            ]
        except csv.Error:
            return []

    def _number(self, name: str, cell: str) -> float:
        try:
            return float(cell if self._delimiter == "," else cell.replace(",", "."))
        except ValueError:
            raise Unreadable(f"metrics.csv has {cell[:20]!r} under {name}, not a number") from None
