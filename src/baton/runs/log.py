"""Baton's messages and those of the user's code: to stderr, and to a run's `train.log`.

A record that is logged with `extra={"file_only": True}` stays off the console.
"""

import copy
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from baton.redaction import redact
from baton.runs.code.files import is_users_file

_baton = logging.getLogger("baton")
_root = logging.getLogger()

# What a terminal would obey, or what would reorder a line, apart from tabs and newlines.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Return `text` on one line, with any character that a terminal would obey escaped."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


class _AsText(logging.Formatter):
    """Escapes control characters, which a message may have from a file's name or content.

    `indent` goes before each line but the first, so that none of those can pass for a record.
    """

    def __init__(self, template: str = "%(message)s", indent: str = "") -> None:
        super().__init__(template, "%Y-%m-%d %H:%M:%S")
        self._indent = indent

    def format(self, record: logging.LogRecord) -> str:
        record = copy.copy(record)  # other handlers get the same record
        if isinstance(record.args, tuple):
            record.args = tuple(_on_one_line_if_a_path(argument) for argument in record.args)
        text = _CONTROL.sub(lambda match: printable(match[0]), redact(super().format(record)))
        return text.replace("\n", f"\n{self._indent}")


def _on_one_line_if_a_path(argument: object) -> object:
    is_named_file = isinstance(argument, str) and "\n" in argument and os.path.lexists(argument)
    if is_named_file or isinstance(argument, Path):
        return printable(str(argument))
    return argument


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "file_only", False):
            return
        # A user's own messages are shown as they are, since they may be coloured on purpose.
        message = _AsText().format(record) if _is_batons(record) else redact(self.format(record))
        if record.levelno >= logging.WARNING:
            message = f"{record.levelname.lower()}: {message}"
        try:
            # `sys.stderr` is looked up each time, since a progress bar swaps it while it is shown.
            print(message, file=sys.stderr, flush=True)
        except OSError:
            self.handleError(record)  # a closed terminal must not cost the emergency checkpoint


def to_console(rank: int = 0) -> None:
    """Show Baton's own messages, and leave a script's logging as the script set it up.

    Ranks other than 0 show only warnings and errors.
    """
    # A Hydra sweeper reports its best result under `hydra_plugins`.
    for logger in (_baton, logging.getLogger("hydra_plugins")):
        logger.handlers = [_Console()]
        logger.propagate = False
        logger.setLevel(logging.INFO if rank == 0 else logging.WARNING)


def all_to_console(rank: int = 0) -> None:
    """Show the messages of the user's code as well. Use this where Baton is the program."""
    to_console(rank)
    logging.raiseExceptions = False  # a full disk is reported once, by the write that fails on it
    handler = _Console()
    handler.addFilter(_is_worth_showing)
    others = [each for each in _root.handlers if not isinstance(each, _Console)]
    _root.handlers = [*others, handler]
    _root.setLevel(_baton.level)


@contextmanager
def to_file(path: Path, rank: int) -> Iterator[None]:
    """Also append the messages to `path`, with the time and the rank."""
    handler = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
    origin = f"rank {rank} " if rank else ""
    template = f"%(asctime)s {origin}%(levelname)s %(message)s"
    handler.setFormatter(_AsText(template, indent="  "))
    handler.addFilter(lambda record: _is_batons(record) or _is_worth_showing(record))
    for logger in (_baton, _root):
        logger.addHandler(handler)
    try:
        yield
    finally:
        for logger in (_baton, _root):
            logger.removeHandler(handler)
        with suppress(OSError):
            handler.close()


def _is_batons(record: logging.LogRecord) -> bool:
    return record.name.partition(".")[0] == "baton"


def _is_worth_showing(record: logging.LogRecord) -> bool:
    """Pass all of the user's messages, and the warnings that a library does not print itself."""
    if record.name == "root" or is_users_file(record.pathname):
        return True
    library = logging.getLogger(record.name.partition(".")[0])
    return record.levelno >= logging.WARNING and not library.handlers
