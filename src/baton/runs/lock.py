"""One live process group holds a run at a time. The kernel frees a dead holder's lock."""

import fcntl
import logging
import os
import socket
import time
from pathlib import Path
from typing import TextIO

from baton.errors import InputError

log = logging.getLogger(__name__)

# `is_held` takes the lock for an instant, and a killed process takes a moment to go.
_PATIENCE_SECONDS = 1.0


def acquire(run_dir: Path) -> TextIO:
    """Lock the run until the returned file is closed."""
    file = (run_dir / ".lock").open("a+")
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        except BlockingIOError:
            if time.monotonic() > deadline:
                file.close()
                raise InputError(in_use(run_dir)) from None
            time.sleep(0.05)
        except OSError as error:
            log.warning(
                "This filesystem has no locks (%s), so nothing stops a second launch from "
                "writing to %s. Start only one at a time.",
                error.strerror,
                run_dir,
            )
            break
    file.truncate(0)
    job = os.environ.get("SLURM_JOB_ID")
    file.write(f"process {os.getpid()} on {socket.gethostname()}")
    file.write(f" (SLURM job {job})" if job else "")
    file.flush()
    return file


def is_held(run_dir: Path) -> bool:
    try:
        with (run_dir / ".lock").open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def in_use(run_dir: Path) -> str:
    holder = (run_dir / ".lock").read_text() or "another process"
    return f"{run_dir} is in use by {holder}. Stop that one first, or give another run_dir=."
