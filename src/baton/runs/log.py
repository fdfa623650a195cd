"""Baton's messages: to stderr, and during a run to its `train.log` as well."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_baton = logging.getLogger("baton")


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "file_only", False):
            return
        label = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        try:
            # Looked up each time, because a progress bar swaps it to print above itself.
            print(label + self.format(record), file=sys.stderr, flush=True)
        except OSError:
            self.handleError(record)  # a closed terminal must not cost the emergency checkpoint


def to_console(rank: int = 0) -> None:
    logging.raiseExceptions = False  # a full disk is reported once, by what fails on it
    for logger in (_baton, logging.getLogger("hydra_plugins")):  # a sweeper reports its best there
        logger.handlers = [_Console()]
        logger.propagate = False
        logger.setLevel(logging.INFO if rank == 0 else logging.WARNING)


@contextmanager
def to_file(path: Path, rank: int) -> Iterator[None]:
    handler = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
    origin = f"rank {rank} " if rank else ""
    template = f"%(asctime)s {origin}%(levelname)s %(message)s"
    handler.setFormatter(logging.Formatter(template, "%Y-%m-%d %H:%M:%S"))
    _baton.addHandler(handler)
    try:
        yield
    finally:
        _baton.removeHandler(handler)
        with suppress(OSError):
            handler.close()
