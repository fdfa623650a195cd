"""A small program beside a batch job, which requeues it at its time limit if no rank has.

A rank that hangs, or is still starting, answers no warning. SLURM would end the job for good.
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

COMMAND = [sys.executable, "-P", "-m", __name__]  # takes the run's folder, and its limits
# Set where the program is running already.
WATCHED = "BATON_WATCHES_TIME_LIMIT"
# A limit can be changed while the job runs.
_ASK_EVERY_SECONDS = 300


def as_argument(limits: requeue.Limits) -> str:
    return json.dumps(asdict(limits))


@contextmanager
def watching(run_dir: Path, limits: requeue.Limits) -> Iterator[None]:
    """On rank 0, or in the process that starts the ranks."""
    if os.environ.get(WATCHED) or not (slurm.batch_job_id() and slurm.can_be_asked()):
        yield
        return
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with signals.sparing_children():
        command = [*COMMAND, str(run_dir), as_argument(limits)]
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
    while (job := slurm.show(job_id)).running and not job.out_of_time:
        ask_at = time.monotonic() + min(job.seconds_left - 1, _ASK_EVERY_SECONDS)
        while time.monotonic() < ask_at and not signal.sigtimedwait([signal.SIGTERM], 0.5):
            if os.getppid() != parent:
                return
    history = run.history
    if job.out_of_time and not is_done(run, history.read()):
        requeue.decide(
            history, requeue.record_failed_start(history, job_id, job.seconds_run), limits
        )


if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_BLOCK, signals.STOP_SIGNALS)
    run_log.to_console()
    try:
        limits = requeue.Limits(**json.loads(sys.argv[2]))
        _watch(Run(Path(sys.argv[1])), str(slurm.job_id()), limits)
    except BatonError as error:
        sys.exit(f"error: {error}")
