"""`metrics.csv` and TensorBoard's event files: one unbroken series over all attempts."""

import csv
import io
import logging
import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from baton.storage.atomic import keep_damaged, write_text

log = logging.getLogger(__name__)


class MetricsFile:
    """A row a step. It gains a column whenever a new name is logged."""

    def __init__(self, path: Path, first_columns: Iterable[str] = ()) -> None:
        self.path = path
        self._header_copy = path.with_name(f".{path.name}.header")
        self._columns = dict.fromkeys(["step", "epoch", *first_columns])

    def append(self, row: dict[str, Any]) -> None:
        if row.keys() - self._columns.keys() or not self.path.exists():
            rows = self._read()
            self._columns |= dict.fromkeys(row)
            self._write(rows)
        with self.path.open("a", newline="", encoding="utf-8") as stream:
            csv.DictWriter(stream, [*self._columns], lineterminator="\n").writerow(row)

    def rewind(self, step: int) -> int:
        """Drop the rows after `step`, and any cut short. Returns the last step there was."""
        if rows := self._read():
            self._write(row for row in rows if int(row["step"]) <= step)
        elif self.path.exists():
            self._write([])
        return max((int(row["step"]) for row in rows), default=0)

    def _read(self, keeps_damaged: bool = True) -> list[dict[str, str]]:
        if not self.path.exists():
            return []
        text = self.path.read_text(encoding="utf-8-sig", errors="replace")
        lines = text[: text.rfind("\n") + 1].splitlines()
        # A spreadsheet may have saved the file with its own delimiter.
        delimiter = ";" if ";" in text[:7] else ","
        table = [_cells(line.rpartition("\0")[2], delimiter) for line in lines]
        has_header = bool(table) and "step" in table[0] and "\0" not in lines[0]
        names = table[0] if has_header else self._lost_header(max(map(len, table), default=0))
        self._columns = dict.fromkeys(filter(None, names)) | self._columns
        if keeps_damaged and text and not (has_header and "\0" not in text):
            copy = keep_damaged(self.path)
            log.warning("%s is damaged. Its whole rows stay; the old file is %s.", self.path, copy)
        rows = [dict(zip(names, cells, strict=False)) for cells in table]
        steps = [int(row["step"]) if row.get("step", "").isdecimal() else None for row in rows]
        for index in (index for index, line in enumerate(lines) if "\0" in line):
            if len(table[index]) != len(names) or _has_lost_digits(steps, index):
                steps[index] = None
        return [row for row, step in zip(rows, steps, strict=True) if step is not None]

    def _lost_header(self, width: int) -> list[str]:
        """With no copy, as in a run of release 1, only the first columns' names are known."""
        names = [*self._columns]
        with suppress(OSError, ValueError):
            if "step" in (copied := _cells(self._header_copy.read_text(encoding="utf-8"), ",")):
                names = copied
        return names + [f"column_{index + 1}" for index in range(len(names), width)]

    def _write(self, rows: Iterable[dict[str, str]]) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, [*self._columns], extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        header = text.getvalue()
        writer.writerows(rows)
        write_text(self.path, text.getvalue())
        write_text(self._header_copy, header)


def read_rows(path: Path) -> list[dict[str, str]]:
    """The whole rows of a `metrics.csv`. Nothing is written, so the run may be another's."""
    return MetricsFile(path)._read(keeps_damaged=False)


def write_rows(path: Path, rows: list[dict[str, str]]) -> None:
    MetricsFile(path, filter(None, rows[0] if rows else ()))._write(rows)


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter))
    except csv.Error:
        return []


def _has_lost_digits(steps: list[int | None], index: int) -> bool:
    """Whether the zeros before a row may have ended inside its step's number."""
    step, known = steps[index] or 0, [each for each in steps[index + 1 :] if each is not None]
    if known:
        return bool(known[0] > 10 ** len(str(step)))
    return step <= max(filter(None, steps[:index]), default=step)


def event_sizes(folder: Path) -> dict[str, int]:
    files = folder.rglob("events.out.tfevents.*")
    return {file.relative_to(folder).as_posix(): file.stat().st_size for file in files}


def rewind_events(folder: Path, sizes: dict[str, int]) -> None:
    """Make the event files as they were at a checkpoint, whatever steps their writers gave."""
    for name, size in event_sizes(folder).items():
        if not sizes.get(name):
            (folder / name).unlink()
        elif sizes[name] < size:
            os.truncate(folder / name, sizes[name])


def event_sizes_at(folder: Path, step: int) -> dict[str, int]:
    """For format 1, which kept no sizes: up to the first record after `step` or incomplete."""
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
    from tensorboard.compat.proto.event_pb2 import Event

    sizes = event_sizes(folder)
    for name in sizes:
        sizes[name] = 0
        with suppress(DecodeError):
            for record in _records((folder / name).read_bytes() if step else b""):
                if Event.FromString(record[12:-4]).step > step:
                    break
                sizes[name] += len(record)
    return sizes


def copy_curves(source: Path, target: Path, sizes: dict[str, int]) -> None:
    """The event files as they were, less the table of settings: TensorBoard keeps a run's first."""
    for name in sizes.keys() & event_sizes(source).keys():
        records = _records((source / name).read_bytes()[: sizes[name]])
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (target / name).write_bytes(b"".join(r for r in records if b"_hparams_/" not in r[:64]))


def _records(data: bytes) -> Iterator[bytes]:
    """The whole ones. Each has 8 bytes of length, a checksum of 4, the event, and another 4."""
    start = 0
    while start + 12 <= len(data):
        (length,) = struct.unpack_from("<Q", data, start)
        if not length or start + 16 + length > len(data):
            return
        yield data[start : (start := start + 16 + length)]
