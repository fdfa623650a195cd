"""One live process group holds a run at a time. The kernel frees a dead holder's lock."""

import fcntl
import logging
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from baton.errors import InputError

log = logging.getLogger(__name__)

# `is_held` takes the lock for an instant, and a killed process takes a moment to go.
_PATIENCE_SECONDS = 1.0


@contextmanager
def acquire(run_dir: Path) -> Iterator[None]:
    """Hold the run. A forked child, which may outlive this process, does not share the hold."""
    path, job = run_dir / ".lock", os.environ.get("SLURM_JOB_ID")
    holder = f"process {os.getpid()} on {socket.gethostname()}"
    # Opened first, so that a folder which cannot be written is not taken for one without locks.
    with path.open("a") as file, ExitStack() as held:
        try:
            # A soft lock would outlive a holder that was killed on another node.
            held.enter_context(FileLock(path, _PATIENCE_SECONDS, fallback_to_soft=False))
        except Timeout:
            raise InputError(in_use(run_dir)) from None
        except PermissionError:  # filelock distrusts another user's file in a sticky folder
            raise
        except OSError as error:
            log.warning(
                "This filesystem has no locks (%s), so nothing stops a second launch from "
                "writing to %s. Start only one at a time.",
                error.strerror,
                run_dir,
            )
        file.truncate(0)
        file.write(f"{holder} (SLURM job {job})" if job else holder)
        file.flush()
        yield


def is_held(run_dir: Path) -> bool:
    # Not a FileLock: that needs write access, and two that ask at once would see each other.
    try:
        with (run_dir / ".lock").open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def in_use(run_dir: Path) -> str:
    holder = (run_dir / ".lock").read_text() or "another process"
    return f"{run_dir} is in use by {holder}. Stop that one first, or give another run_dir=."
