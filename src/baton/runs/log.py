"""Baton's messages and those of the user's code: to stderr, and to a run's `train.log`."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from baton.runs.versions import is_users_file

_baton, _root = logging.getLogger("baton"), logging.getLogger()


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
    """Baton's own messages. A script's logging stays as the script set it up."""
    for logger in (_baton, logging.getLogger("hydra_plugins")):  # a sweeper reports its best there
        logger.handlers = [_Console()]
        logger.propagate = False
        logger.setLevel(logging.INFO if rank == 0 else logging.WARNING)


def all_to_console(rank: int = 0) -> None:
    """Where Baton is the program: the messages of the user's code as well."""
    to_console(rank)
    logging.raiseExceptions = False  # a full disk is reported once, by what fails on it
    handler = _Console()
    handler.addFilter(_is_worth_showing)
    _root.handlers = [*(old for old in _root.handlers if not isinstance(old, _Console)), handler]
    _root.setLevel(_baton.level)


@contextmanager
def to_file(path: Path, rank: int) -> Iterator[None]:
    handler = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
    origin = f"rank {rank} " if rank else ""
    template = f"%(asctime)s {origin}%(levelname)s %(message)s"
    handler.setFormatter(logging.Formatter(template, "%Y-%m-%d %H:%M:%S"))
    handler.addFilter(lambda record: record.name.startswith("baton") or _is_worth_showing(record))
    for logger in (_baton, _root):
        logger.addHandler(handler)
    try:
        yield
    finally:
        for logger in (_baton, _root):
            logger.removeHandler(handler)
        with suppress(OSError):
            handler.close()


def _is_worth_showing(record: logging.LogRecord) -> bool:
    """Of a library, only the warnings that it does not print itself."""
    if record.name == "root" or is_users_file(record.pathname):
        return True
    library = logging.getLogger(record.name.partition(".")[0])
    return record.levelno >= logging.WARNING and not library.handlers
