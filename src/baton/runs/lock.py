"""One live process group holds a run at a time. The kernel frees a dead holder's lock."""

import fcntl
import logging
import os
import re
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from baton.errors import InputError
from baton.runs import attempts

log = logging.getLogger(__name__)

# `is_held` takes the lock for an instant, and a killed process takes a moment to go.
_PATIENCE_SECONDS = 1.0


@contextmanager
def acquire(run_dir: Path) -> Iterator[None]:
    """Hold the run. A forked child, which may outlive this process, does not share the hold."""
    path = run_dir / ".lock"
    if is_held(run_dir) and _is_from_an_earlier_start(path.read_text()) and _is_silent(run_dir):
        # NFSv3 keeps the lock of a node that crashed. A new file has no such lock.
        log.info("Taking over %s from this job's earlier attempt, whose lock remains.", run_dir)
        path.unlink()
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
        file.write(_holder())
        file.flush()
        yield


def _holder() -> str:
    process = f"process {os.getpid()} on {socket.gethostname()}"
    job, restarts = os.environ.get("SLURM_JOB_ID"), os.environ.get("SLURM_RESTART_COUNT")
    restart = f", restart {restarts}" if restarts else ""
    return f"{process} (SLURM job {job}{restart})" if job else process


def _is_from_an_earlier_start(holder: str) -> bool:
    """Whether it names this very job, before its latest requeue."""
    named = re.search(r"\(SLURM job (\d+)(?:, restart (\d+))?\)", holder)
    if not named or named[1] != os.environ.get("SLURM_JOB_ID"):
        return False
    return int(named[2] or 0) < int(os.environ.get("SLURM_RESTART_COUNT", 0))


def _is_silent(run_dir: Path) -> bool:
    """SLURM also requeues the job of a node that it cannot reach, whose ranks may still write."""
    history = attempts.History(run_dir)
    before = [attempt.ended for attempt in history.read()]
    time.sleep(1.5 * attempts.HEARTBEAT_SECONDS)
    return before == [attempt.ended for attempt in history.read()]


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
    return (
        f"{run_dir} is in use by {holder}. Stop that one first, or give another run_dir=. If its "
        f"machine has crashed, the filesystem has kept its lock: delete {run_dir / '.lock'}."
    )
