"""Questions to SLURM: through its environment variables, and through its commands."""

import os
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from baton.errors import BatonError, InputError
from baton.runs.status import Queued

# SLURM numbers its own steps (batch, interactive) from here up.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


def job_id() -> str | None:
    """An array task is `<array>_<task>`, since the last task's plain id names the whole array."""
    env = os.environ
    if "SLURM_ARRAY_TASK_ID" in env:
        return f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    return env.get("SLURM_JOB_ID")


def batch_job_id() -> str | None:
    """This job's id if it came from `sbatch`. No other kind can be requeued."""
    job = job_id()
    if os.environ.get("ENVIRONMENT") == "BATCH":
        return job
    # Under --export=NONE, srun keeps that variable from its tasks.
    if job and in_step() and not os.environ.get("SLURM_EXPORT_ENV", "ALL").startswith("ALL"):
        with suppress(BatonError):
            return job if shutil.which("scontrol") and show(job).is_batch else None
    return None


def restart_count() -> int:
    return int(os.environ.get("SLURM_RESTART_COUNT", 0))


def in_step() -> bool:
    """Whether `srun` started this as a task. A shell from `salloc` or `srun --pty` is not one."""
    step = int(os.environ.get("SLURM_STEP_ID", -1))
    return 0 <= step < _FIRST_SPECIAL_STEP and "SLURM_PTY_PORT" not in os.environ


def forget_enclosing_job() -> None:
    """A job submitted from inside another would inherit its task counts and memory."""
    if "SLURM_JOB_ID" in os.environ:
        for name in [name for name in os.environ if name.startswith("SLURM_")]:
            if not name.startswith("SLURM_CONF"):
                del os.environ[name]


def require() -> None:
    if not shutil.which("sbatch"):
        raise InputError(
            "hydra/launcher=submitit_slurm needs sbatch, which is not on this machine's PATH. "
            "Submit from a login node, or use hydra/launcher=submitit_local."
        )


def run(*command: str, timeout: float = 60) -> str:
    # A warning reaches every process of a job, and would kill the command. It inherits this mask.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGUSR1, signal.SIGUSR2))
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=timeout)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BatonError(f"Could not run {command[0]}: {error}") from None
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if done.returncode:
        raise BatonError(f"`{' '.join(command)}` failed: {done.stderr.strip()}")
    return done.stdout


@dataclass
class Job:
    running: bool
    preempted: bool  # chosen for preemption, though it may run on for its GraceTime
    out_of_time: bool
    is_batch: bool


def show(job: str) -> Job:
    shown = _insist("scontrol", "show", "job", job)

    def says(pattern: str) -> bool:
        """At the start of a line, where the job's name and comment cannot be."""
        return re.search(rf"^\s*{pattern}", shown, re.MULTILINE) is not None

    return Job(
        running=says("JobState=RUNNING"),
        preempted=says(r"(PreemptEligibleTime=\S+ )?PreemptTime=\d"),
        out_of_time=says(r"JobState=\S+ Reason=TimeLimit"),
        is_batch=says(r"Requeue=.* BatchFlag=[1-9]"),
    )


def requeue(job: str) -> None:
    _insist("scontrol", "requeue", job)


def _insist(*command: str) -> str:
    """A busy controller drops a request now and then, and one lost answer would end the run."""
    from tenacity import Retrying, stop_after_delay, wait_exponential

    return Retrying(stop=stop_after_delay(15), wait=wait_exponential(), reraise=True)(run, *command)


def queue(jobs: Iterable[str], timeout: float = 60) -> dict[str, Queued] | None:
    """Those of the jobs that have not ended, or None if SLURM does not answer."""
    if not (wanted := set(jobs)):
        return {}
    listed = ",".join({job.split("_")[0] for job in wanted})
    try:
        rows = run("squeue", "--noheader", "--array", "-o%i %T %r", "-j", listed, timeout=timeout)
    except BatonError as error:
        return {} if "Invalid job id" in str(error) else None
    cells = (row.split(maxsplit=2) for row in rows.splitlines())
    return {job: Queued(state, reason) for job, state, reason in cells if job in wanted}


def is_under_way(job: str) -> bool:
    """A job that is COMPLETING may be about to end, or about to be requeued."""
    for _ in range(120):
        if (states := queue([job])) is None:
            raise BatonError(f"SLURM does not say whether job {job} is still under way. Try again.")
        if job not in states or states[job].state != "COMPLETING":
            break
        time.sleep(0.5)
    return job in (states or {})
