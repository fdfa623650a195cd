"""What SLURM says about jobs, through its environment variables and through its commands."""

import logging
import math
import os
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from baton.errors import BatonError, InputError
from baton.runs.attempts import Attempt
from baton.runs.directory import Run
from baton.runs.status import Queued, Summary, expected_job, job_of, summarise

log = logging.getLogger(__name__)

T = TypeVar("T")

# The launcher sets this variable for a job that takes as many nodes as are free.
MIN_NODES = "BATON_MIN_NODES"
# This variable tells a task that its batch script ends in `baton retry`.
SCRIPT_REQUEUES = "BATON_SCRIPT_REQUEUES"

# Variables with which a user or a site changes or filters what SLURM's commands print.
_PREFERENCES = re.compile("(SQUEUE|SINFO|SACCT|SCONTROL|SCANCEL)_|SLURM_(TIME_FORMAT|BITSTR_LEN)")
# SLURM numbers its own steps (batch, interactive) from here up.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
_JOB_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM)
_LIVE_STATES = ("RUNNING", "SUSPENDED", "STOPPED", "SIGNALING", "RESIZING", "CONFIGURING")
# A field of `scontrol show job` that takes a whole line, and may hold spaces and `=`.
_FREE_TEXT_FIELD = re.compile(r"\s*(StdErr|StdOut|Comment|Command|WorkDir|\w+Comment)=(.*)")
# Errors that mean the controller was not reached. Any other error is its refusal.
_NO_ANSWER = re.compile(
    "unable to contact|timed out|zero bytes|connect|communication|temporarily|standby mode"
    "|authentication error|try again|killed by",
    re.IGNORECASE,
)
# A refusal is retried for this long, since a controller refuses while it rereads its config.
_REFUSAL_SECONDS = 5
# How long `baton status` and `baton compare` wait for the queue.
_STATUS_SECONDS = 0.6


def job_id() -> str | None:
    """Return the id of the job that this process belongs to, if any."""
    if "SLURM_ARRAY_TASK_ID" in os.environ:
        # The plain id of an array's last task would name the whole array.
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def batch_job_id() -> str | None:
    """Return this job's id if it came from `sbatch`. No other kind of job can be requeued."""
    job = job_id()
    if os.environ.get("ENVIRONMENT") == "BATCH":
        return job
    # Under --export=NONE, srun hides ENVIRONMENT from its tasks, so only SLURM can tell.
    exports_all = os.environ.get("SLURM_EXPORT_ENV", "ALL").startswith("ALL")
    if not job or exports_all or not in_step() or not can_be_asked():
        return None
    try:
        is_batch = int(show(job).fields["BatchFlag"])
    except BatonError:
        return None
    return job if is_batch else None


def restart_count() -> int:
    return int(os.environ.get("SLURM_RESTART_COUNT", 0))


def node_name() -> str:
    return os.environ.get("SLURMD_NODENAME", "")


def in_step() -> bool:
    """Tell whether `srun` started this process as a task. An interactive shell is no task."""
    step = int(os.environ.get("SLURM_STEP_ID", -1))
    return 0 <= step < _FIRST_SPECIAL_STEP and "SLURM_PTY_PORT" not in os.environ


def whereabouts(job: str | None) -> dict[str, Any]:
    """Return the fields of an `Attempt` that describe its job."""
    nodes = os.environ.get("SLURM_JOB_NODELIST", "") if job else ""
    return {"job_id": job, "restart_count": restart_count(), "nodes": nodes}


def forget_enclosing_job() -> None:
    """Unset this job's variables, or a job submitted from here would inherit its sizes."""
    if "SLURM_JOB_ID" not in os.environ:
        return
    for name in list(os.environ):
        if name.startswith("SLURM_") and not name.startswith("SLURM_CONF"):
            del os.environ[name]


def can_be_asked() -> bool:
    """Tell whether scontrol can work here. A container may lack it, or lack its config."""
    config = os.environ.get("SLURM_CONF")
    if config and not Path(config).exists():  # scontrol would wait for the file to appear
        return False
    return shutil.which("scontrol") is not None


def require_sbatch() -> None:
    if not shutil.which("sbatch"):
        raise InputError(
            "hydra/launcher=submitit_slurm needs sbatch, which is not on this machine's PATH. "
            "Submit from a login node, or use hydra/launcher=submitit_local."
        )


def run(*command: str, timeout: float = 60) -> str:
    """Run one of SLURM's commands and return its output. Any failure raises `BatonError`."""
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
    if done.returncode < 0:
        raise BatonError(f"`{' '.join(command)}` failed: killed by signal {-done.returncode}")
    if done.returncode > 0:
        raise BatonError(f"`{' '.join(command)}` failed: {done.stderr.strip()}")
    return done.stdout


def hostnames(nodes: str) -> list[str]:
    """Expand a node list such as `gpu[07-08]`."""
    return run("scontrol", "show", "hostnames", nodes).split() if nodes else []


@dataclass
class Job:
    """SLURM's view of a job at one moment. A "start" is one run of its script, between requeues."""

    id: str
    fields: dict[str, str]  # as `scontrol show job` names them

    @property
    def running(self) -> bool:
        """Whether the start that this process belongs to is still running."""
        is_same_start = int(self.fields["Restarts"]) == restart_count()
        return is_same_start and self.fields["JobState"] in _LIVE_STATES

    @property
    def was_requeued(self) -> bool:
        """Whether the job has been requeued since the start that this process belongs to."""
        return int(self.fields["Restarts"]) > restart_count()

    @property
    def waits(self) -> bool:
        """Whether the job is back in the queue, or on its way there."""
        return self.was_requeued and self.fields["EndTime"] == "Unknown"

    @property
    def error_file(self) -> str:
        # From SLURM 25.11, StdErr is blank for a job that has one file for both streams.
        return self.fields.get("StdErr") or self.fields.get("StdOut", "")

    @property
    def preempted(self) -> bool:
        """Whether the job was chosen for preemption. It may still run on for its GraceTime."""
        return self.fields.get("PreemptTime", "")[:1].isdecimal()

    @property
    def out_of_time(self) -> bool:
        return self.fields["Reason"] == "TimeLimit" or (self.running and self.seconds_left <= 1)

    @property
    def seconds_run(self) -> float:
        return _parse_duration(self.fields["RunTime"]) or 0

    @property
    def seconds_left(self) -> float:
        return (_parse_duration(self.fields["TimeLimit"]) or math.inf) - self.seconds_run


def show(job: str, *, patient: bool = True) -> Job:
    """Ask the controller about a job. If `patient`, wait for a controller that is down."""
    ask = partial(run, "scontrol", "show", "job", job)
    shown = _until_answered(ask) if patient else ask()
    fields: dict[str, str] = {}
    for line in shown.splitlines()[1:]:  # the first line has the job's name, which may be any text
        free_text = _FREE_TEXT_FIELD.fullmatch(line)
        pairs = [free_text.groups()] if free_text else re.findall(r"(\S+?)=(\S*)", line)
        for name, value in pairs:
            fields.setdefault(name, "" if value == "(null)" else value)
    return Job(job, fields)


def requeue(job: Job) -> None:
    """Put a running job back in the queue, exactly once, however often the request is retried."""
    was_sent = False

    def send() -> None:
        nonlocal was_sent
        if was_sent:
            # The earlier request may have arrived although its answer was lost.
            current = show(job.id, patient=False)
            if not (current.running or current.out_of_time):
                return
        was_sent = True
        run("scontrol", "requeue", job.id)

    _until_answered(send)


def _until_answered(request: Callable[[], T]) -> T:
    """Repeat a request for as long as the controller is down, since giving up would end the job."""
    if os.environ.get(SCRIPT_REQUEUES):
        # A task in a container may never reach the controller, so the script does the waiting.
        return request()
    give_up_at = time.monotonic() + _REFUSAL_SECONDS
    has_warned = False
    while True:
        try:
            return request()
        except BatonError as error:
            if _NO_ANSWER.search(str(error)):
                if not has_warned:
                    log.warning("SLURM does not answer. Waiting for it. %s", error)
                    has_warned = True
                give_up_at = time.monotonic() + _REFUSAL_SECONDS
            elif time.monotonic() > give_up_at:
                raise
        time.sleep(2)


def _parse_duration(duration: str) -> int | None:
    """Convert `[DAYS-]HH:MM:SS` to seconds. A word such as UNLIMITED gives None."""
    if not re.fullmatch(r"[\d:-]+", duration):
        return None
    parts = reversed(re.split("[-:]", duration))
    return sum(int(part) * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=False))


def queue(jobs: Iterable[str], timeout: float = 60) -> dict[str, Queued] | None:
    """Return the state of each of `jobs` that has not ended, or None if SLURM does not answer."""
    wanted = set(jobs)
    if not wanted:
        return {}
    arrays = ",".join({job.split("_")[0] for job in wanted})
    try:
        rows = run("squeue", "--noheader", "--array", "-o%i %T %r", "-j", arrays, timeout=timeout)
    except BatonError as error:
        # An id is invalid if its job ended so long ago that SLURM has forgotten it.
        return {} if "Invalid job id" in str(error) else None
    cells = (row.split(maxsplit=2) for row in rows.splitlines())
    return {job: Queued(state, reason) for job, state, reason in cells if job in wanted}


def polling_pauses() -> Iterator[float]:
    """Yield the seconds to sleep between two looks at the queue. They grow, to spare SLURM."""
    pause = 0.5
    while True:
        yield pause
        pause = min(30, pause * 1.03)


def summaries(histories: dict[Run, list[Attempt]]) -> list[Summary]:
    """Summarise where each run stands. One brief question to SLURM serves them all."""
    states: dict[str, Queued] | None = {}
    if shutil.which("squeue"):
        jobs = [job_of(each, history) for each, history in histories.items()]
        states = queue(filter(None, jobs), timeout=_STATUS_SECONDS)
    return [summarise(each, states, history) for each, history in histories.items()]


def is_under_way(job: str) -> bool:
    """Tell whether a job is running or queued."""
    # A job that is COMPLETING may be about to end or to be requeued, so wait up to a minute to see.
    for _ in range(120):
        states = queue([job])
        if states is None:
            raise BatonError(f"SLURM does not say whether job {job} is still under way. Try again.")
        if job not in states:
            return False
        if states[job].state != "COMPLETING":
            break
        time.sleep(0.5)
    return True


def refuse_if_taken(run: Run) -> None:
    """Refuse a run that belongs to another job. A job that waits in the queue holds no lock."""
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
