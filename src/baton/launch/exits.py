"""How a command's outcome becomes one message and an exit code."""

import atexit
import gc
import io
import logging
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from baton.engine import signals
from baton.errors import BatonError, Reported
from baton.launch import streams
from baton.runs.log import all_to_console

log = logging.getLogger(__name__)


def exit_code(command: Callable[[], object]) -> int:
    all_to_console()
    try:
        code = _outcome(command)
        sys.stdout.flush()
    except OSError as error:
        if error is not streams.stdout_failure():
            raise
    if not (failure := streams.stdout_failure()):
        return code
    if isinstance(failure, BrokenPipeError):  # such as `baton status | head`
        return 141
    log.error("Could not write to stdout: %s.", failure.strerror)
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
        if isinstance(error.code, str):
            raise
        return error.code or 0
    except KeyboardInterrupt:
        return 130
    return 0


def run_and_exit(command: Callable[[], int]) -> NoReturn:
    """Exit through `SystemExit`, which submitit does not record as the job's result."""
    streams.guard()
    codes: list[int] = []
    # Registered before the libraries' handlers, so that it runs after them all.
    atexit.register(lambda: codes and _exit_now(codes[0]))
    codes.append(code := command())
    signals.ignore()
    distributed = sys.modules.get("torch.distributed")
    if code and distributed and distributed.is_initialized():
        _exit_now(code)  # this rank failed alone, and a handler might wait for its peers
    sys.exit(code)


def _exit_now(code: int) -> NoReturn:
    """Skip Python's teardown: a thread of gloo or Arrow that wakes during it aborts the process."""
    files = [o for o in gc.get_objects() if type(o) in (io.TextIOWrapper, io.BufferedWriter)]
    for file in files:  # a user's callback may have left one open
        with suppress(OSError, ValueError):
            file.flush()
    os._exit(code)
