"""Questions to SLURM: through its environment variables, and through its commands."""

import itertools
import logging
import math
import os
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from baton.errors import BatonError, InputError
from baton.runs.attempts import Attempt
from baton.runs.directory import Run
from baton.runs.status import Queued, Summary, expected_job, job_of, summarise

log = logging.getLogger(__name__)

T = TypeVar("T")

# Set by the launcher for a job that takes as many nodes as are free.
MIN_NODES = "BATON_MIN_NODES"
# Set for the tasks of a batch script that ends in `baton retry`.
SCRIPT_REQUEUES = "BATON_SCRIPT_REQUEUES"
# A user's or a site's preferences, which would change or filter what the commands print.
_PREFERENCES = re.compile("(SQUEUE|SINFO|SACCT|SCONTROL|SCANCEL)_|SLURM_(TIME_FORMAT|BITSTR_LEN)")
# SLURM numbers its own steps (batch, interactive) from here up.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
_NO_ANSWER = re.compile(
    "unable to contact|timed out|zero bytes|connect|communication|temporarily|standby mode"
    "|authentication error|try again|killed by",
    re.IGNORECASE,
)
# A refusal may also pass, as when the controller is reading its config again.
_REFUSAL_SECONDS = 5
# How long a command that only shows runs waits for the queue.
_GLANCE_SECONDS = 0.6
_JOB_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM)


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
            return job if can_be_asked() and int(show(job).fields["BatchFlag"]) else None
    return None


def restart_count() -> int:
    return int(os.environ.get("SLURM_RESTART_COUNT", 0))


def node_name() -> str:
    return os.environ.get("SLURMD_NODENAME", "")


def can_be_asked() -> bool:
    """Not in a container without scontrol, or without the config that scontrol waits for."""
    config = os.environ.get("SLURM_CONF")
    return bool(shutil.which("scontrol")) and (not config or Path(config).exists())


def whereabouts(job: str | None) -> dict[str, Any]:
    """What an attempt records of its job."""
    nodes = os.environ.get("SLURM_JOB_NODELIST", "") if job else ""
    return {"job_id": job, "restart_count": restart_count(), "nodes": nodes}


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
    env = {name: value for name, value in os.environ.items() if not _PREFERENCES.match(name)}
    # SLURM signals every process of a job: with a warning, and with TERM just after a requeue.
    # The command inherits this mask, so neither can kill it.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _JOB_SIGNALS)
    try:
        done = subprocess.run(
            command, env=env, capture_output=True, errors="replace", timeout=timeout
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BatonError(f"Could not run {command[0]}: {error}") from None
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if done.returncode:
        words = f"killed by signal {-done.returncode}" if done.returncode < 0 else done.stderr
        raise BatonError(f"`{' '.join(command)}` failed: {words.strip()}")
    return done.stdout


def hostnames(nodes: str) -> list[str]:
    """From a list such as `gpu[07-08]`."""
    return run("scontrol", "show", "hostnames", nodes).split() if nodes else []


@dataclass
class Job:
    id: str
    fields: dict[str, str]  # as `scontrol show job` names them

    @property
    def running(self) -> bool:
        """In the start that this process belongs to."""
        alive = ("RUNNING", "SUSPENDED", "STOPPED", "SIGNALING", "RESIZING", "CONFIGURING")
        return self.fields["JobState"] in alive and int(self.fields["Restarts"]) == restart_count()

    @property
    def was_requeued(self) -> bool:
        """Since the start that this process belongs to."""
        return int(self.fields["Restarts"]) > restart_count()

    @property
    def waits(self) -> bool:
        """Whether it is back in the queue, or on its way there."""
        return self.was_requeued and self.fields["EndTime"] == "Unknown"

    @property
    def error_file(self) -> str:
        """From SLURM 25.11, StdErr is blank for a job that has one file for both streams."""
        return self.fields.get("StdErr") or self.fields.get("StdOut", "")

    @property
    def preempted(self) -> bool:
        """Chosen for preemption, though it may run on for its GraceTime."""
        return self.fields.get("PreemptTime", "")[:1].isdecimal()

    @property
    def out_of_time(self) -> bool:
        return self.fields["Reason"] == "TimeLimit" or (self.running and self.seconds_left <= 1)

    @property
    def seconds_run(self) -> float:
        return _seconds(self.fields["RunTime"]) or 0

    @property
    def seconds_left(self) -> float:
        return (_seconds(self.fields["TimeLimit"]) or math.inf) - self.seconds_run


def show(job: str, *, patient: bool = True) -> Job:
    command = "scontrol", "show", "job", job
    shown = _insist(lambda: run(*command)) if patient else run(*command)
    fields: dict[str, str] = {}
    # The job's name, on the first line, and the later comment and command may hold any text.
    for line in shown.splitlines()[1:]:
        whole = re.fullmatch(r"\s*(StdErr|StdOut|Comment|Command|WorkDir|\w+Comment)=(.*)", line)
        for name, value in [whole.groups()] if whole else re.findall(r"(\S+?)=(\S*)", line):
            fields.setdefault(name, "" if value == "(null)" else value)
    return Job(job, fields)


def requeue(job: Job) -> None:
    tries = itertools.count()

    def once() -> None:
        # A request may have arrived though its answer was lost, or another process made one.
        if not next(tries) or (now := show(job.id, patient=False)).running or now.out_of_time:
            run("scontrol", "requeue", job.id)

    _insist(once)


def _insist(request: Callable[[], T]) -> T:
    """Outlast a controller that is down, for as long as the job lives: giving up would end it."""
    if os.environ.get(SCRIPT_REQUEUES):
        # A task in a container may never reach it. The script can, and is the one to wait.
        return request()
    answered, warned = time.monotonic(), False
    while True:
        try:
            return request()
        except BatonError as error:
            if _NO_ANSWER.search(str(error)):
                if not warned:
                    log.warning("SLURM does not answer. Waiting for it. %s", error)
                answered, warned = time.monotonic(), True
            elif time.monotonic() > answered + _REFUSAL_SECONDS:
                raise
        time.sleep(2)


def _seconds(duration: str) -> int | None:
    """From `[DAYS-]HH:MM:SS`."""
    if not re.fullmatch(r"[\d:-]+", duration):
        return None
    parts = reversed(re.split("[-:]", duration))
    return sum(int(part) * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=False))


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


def summaries(histories: dict[Run, list[Attempt]]) -> list[Summary]:
    """Where each run stands, from one brief question to SLURM, if that is here."""
    jobs = filter(None, map(job_of, histories, histories.values()))
    states = queue(jobs, timeout=_GLANCE_SECONDS) if shutil.which("squeue") else {}
    return [summarise(each, states, history) for each, history in histories.items()]


def is_under_way(job: str) -> bool:
    """A job that is COMPLETING may be about to end, or about to be requeued."""
    for _ in range(120):
        if (states := queue([job])) is None:
            raise BatonError(f"SLURM does not say whether job {job} is still under way. Try again.")
        if job not in states or states[job].state != "COMPLETING":
            break
        time.sleep(0.5)
    return job in (states or {})


def refuse_if_taken(run: Run) -> None:
    job = expected_job(run)
    if not job or job == job_id() or not can_be_asked():
        return
    try:
        is_taken = is_under_way(job)
    except BatonError:  # a controller that is down must not keep every run from starting
        log.warning("SLURM does not say whether job %s still waits for this run.", job)
        return
    if is_taken:
        raise InputError(
            f"{run} is already under way, as SLURM job {job}. To run it here instead, "
            f"`scancel {job}` first."
        )
