"""A small program beside a batch job, which requeues the job at its time limit if no rank has.

A rank that hangs, or is still starting, does not answer SLURM's warning, and SLURM would then end
the job for good. The program's arguments are the run's folder and `as_argument(limits)`.
"""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from baton.cluster.slurm import client as slurm
from baton.cluster.slurm import requeue
from baton.engine import signals
from baton.errors import BatonError
from baton.runs import log as run_log
from baton.runs.directory import Run
from baton.runs.status import is_done

COMMAND = [sys.executable, "-P", "-m", __name__]
# This variable says that the job has a watcher already.
WATCHED = "BATON_WATCHES_TIME_LIMIT"
# An administrator can change a running job's limit, so the watcher asks for it again and again.
_ASK_EVERY_SECONDS = 300


def as_argument(limits: requeue.Limits) -> str:
    return json.dumps(asdict(limits))


@contextmanager
def watching(run_dir: Path, limits: requeue.Limits) -> Iterator[None]:
    """Run a watcher during the `with` block, if this is a batch job that has none yet.

    Only rank 0, or the process that starts the ranks, should call this.
    """
    if os.environ.get(WATCHED) or not (slurm.batch_job_id() and slurm.can_be_asked()):
        yield
        return
    command = [*COMMAND, str(run_dir), as_argument(limits)]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with signals.sparing_children():
        watcher = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL)
    os.environ[WATCHED] = "1"
    try:
        yield
    finally:
        del os.environ[WATCHED]
        watcher.kill()
        watcher.wait()


def _watch(run: Run, job_id: str, limits: requeue.Limits) -> None:
    parent = os.getppid()
    job = slurm.show(job_id)
    while job.running and not job.out_of_time:
        ask_at = time.monotonic() + min(job.seconds_left - 1, _ASK_EVERY_SECONDS)
        # A TERM may mean that the limit has come early, so it ends the wait.
        while time.monotonic() < ask_at and not signal.sigtimedwait([signal.SIGTERM], 0.5):
            if os.getppid() != parent:  # the script or the rank has ended
                return
        job = slurm.show(job_id)
    history = run.history
    if job.out_of_time and not is_done(run, history.read()):
        attempt = requeue.record_failed_start(history, job_id, job.seconds_run)
        requeue.decide(history, attempt, limits)


if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_BLOCK, signals.STOP_SIGNALS)
    run_log.to_console()
    _, run_dir, limits = sys.argv
    try:
        _watch(Run(Path(run_dir)), str(slurm.job_id()), requeue.Limits(**json.loads(limits)))
    except BatonError as error:
        sys.exit(f"error: {error}")
