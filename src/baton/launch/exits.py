"""How a command's outcome becomes one message and an exit code, even if it cannot print."""

import atexit
import gc
import io
import logging
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from baton.engine import signals
from baton.errors import BatonError, Reported
from baton.runs.log import all_to_console

log = logging.getLogger(__name__)


class _Output(io.FileIO):
    """A standard stream that drops what it cannot write, as when it is closed or its disk is full.

    If `is_strict`, the first such error is raised, and kept in `failure`.
    """

    is_strict = False
    failure: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if self.is_strict and not self.failure:
                self.failure = error
                raise
            return len(data)


_stdout: _Output | None = None  # set by `run_and_exit`


def exit_code(command: Callable[[], object]) -> int:
    """Run `command`, show its error as one message if it has a known cause, and return a code."""
    all_to_console()
    try:
        code = _outcome(command)
        sys.stdout.flush()
    except OSError as error:
        if not (_stdout and error is _stdout.failure):
            raise
    if not (_stdout and _stdout.failure):
        return code
    if isinstance(_stdout.failure, BrokenPipeError):  # as in `baton status | head`
        return 141
    log.error("Could not write to stdout: %s.", _stdout.failure.strerror)
    return 1


def _outcome(command: Callable[[], object]) -> int:
    try:
        command()
    except Reported as error:
        return error.exit_code
    except BatonError as error:
        log.error("%s", error)
        return error.exit_code
    except SystemExit as error:
        if isinstance(error.code, str):  # a user's `sys.exit("message")`
            raise
        return error.code or 0
    except KeyboardInterrupt:
        return 130
    return 0


def forgive_stdout() -> None:
    """Let the command go on if it cannot print. This suits work whose product is a run."""
    if _stdout:
        _stdout.is_strict = False


def run_and_exit(command: Callable[[], int]) -> NoReturn:
    """Run `command` as this process's main function, and exit with the code that it returns."""
    _guard_streams()
    code: int | None = None

    def skip_teardown() -> None:
        if code is not None:
            _exit_now(code)

    # Exit handlers run in reverse order, so this one runs after all those of the libraries.
    atexit.register(skip_teardown)
    code = command()
    signals.ignore()
    distributed = sys.modules.get("torch.distributed")
    if code and distributed and distributed.is_initialized():
        _exit_now(code)  # this rank failed alone, and an exit handler might wait for its peers
    sys.exit(code)  # submitit does not record a `SystemExit` as the job's final result


def _exit_now(code: int) -> NoReturn:
    """Exit without Python's teardown, during which a thread of gloo or Arrow can abort Python."""
    # The teardown would have flushed the files that a user's code has left open.
    for candidate in gc.get_objects():
        if type(candidate) in (io.TextIOWrapper, io.BufferedWriter):
            with suppress(OSError, ValueError):
                candidate.flush()
    os._exit(code)


def _guard_streams() -> None:
    """Keep a standard stream that is closed, full or ASCII from altering what a run does."""
    global _stdout
    for descriptor, stream in enumerate((sys.stdin, sys.stdout, sys.stderr)):
        if stream is None:
            # The descriptor is closed, so the next file would take it, and get libraries' output.
            placeholder = os.open(os.devnull, os.O_RDONLY)
            if placeholder != descriptor:
                os.dup2(placeholder, descriptor)
                os.close(placeholder)
            os.set_inheritable(descriptor, True)
    if sys.stdin is None:
        sys.stdin = io.StringIO()
    _stdout = _replace_output("stdout", 1)
    _stdout.is_strict = True
    _replace_output("stderr", 2)


def _replace_output(name: str, descriptor: int) -> _Output:
    old = getattr(sys, name)
    raw = _Output(descriptor, "w", closefd=False)
    raw.name = f"<{name}>"
    stream = io.TextIOWrapper(
        io.BufferedWriter(raw),
        encoding=getattr(old, "encoding", None),
        errors="backslashreplace",
        line_buffering=old is None or old.line_buffering or old.write_through,
    )
    setattr(sys, name, stream)
    return raw
