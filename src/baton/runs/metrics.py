"""`metrics.csv` and TensorBoard's event files: one unbroken series over all attempts."""

import csv
import io
import os
import struct
from pathlib import Path
from typing import Any

from baton.runs.atomic import write_text

COLUMNS = (
    "step",
    "epoch",
    "tokens",
    "train/loss",
    "val/loss",
    "val/perplexity",
    "lr",
    "grad_norm",
    "skipped",
    "tokens_per_s",
    "mfu",
    "memory_gb",
    "batch_digest",
)


def append_row(path: Path, row: dict[str, Any]) -> None:
    with path.open("a", newline="", encoding="utf-8") as stream:
        writer = csv.DictWriter(stream, COLUMNS, lineterminator="\n")
        if stream.tell() == 0:
            writer.writeheader()
        writer.writerow(row)


def rewind_csv(path: Path, step: int) -> int:
    """Drop the rows after `step`, and any cut short by a kill. Returns the last step there was."""
    if not path.exists():
        return 0
    text = path.read_text(encoding="utf-8-sig", errors="replace").replace("\0", "")
    lines = text[: text.rfind("\n") + 1].splitlines()
    # A spreadsheet may have saved the file with its own delimiter.
    reader = csv.DictReader(lines, delimiter=";" if lines and ";" in lines[0] else ",")
    rows = [row for row in reader if (row.get("step") or "").isdecimal()]
    kept = io.StringIO()
    writer = csv.DictWriter(kept, COLUMNS, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    writer.writerows(row for row in rows if int(row["step"]) <= step)
    write_text(path, kept.getvalue())
    return max((int(row["step"]) for row in rows), default=0)


def rewind_events(folder: Path, step: int) -> None:
    """Cut each event file at its first record that is after `step` or incomplete."""
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
    from tensorboard.compat.proto.event_pb2 import Event

    for path in folder.glob("events.out.tfevents.*"):
        data, end = path.read_bytes(), 0
        # A record: 8 bytes of length, a 4-byte checksum, the event, a 4-byte checksum.
        while end + 12 <= len(data):
            (length,) = struct.unpack_from("<Q", data, end)
            try:
                event = Event.FromString(data[end + 12 : end + 12 + length])
            except DecodeError:
                break
            if not length or end + 16 + length > len(data) or event.step > step:
                break
            end += 16 + length
        if step == 0:
            path.unlink()  # its settings, logged at step 0, are about to be logged again
        elif end < len(data):
            os.truncate(path, end)
