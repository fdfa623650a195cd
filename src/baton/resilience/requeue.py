"""Whether a batch job comes back after an attempt, and the bounds that keep it out of a loop."""

import logging
from dataclasses import dataclass

from baton.errors import BatonError
from baton.resilience import slurm
from baton.runs.attempts import CRASHES, MAX_TIME, OUTAGE, Attempt, History

log = logging.getLogger(__name__)

TIME_LIMIT = "time limit"
TIMEOUTS = ("SIGUSR1", "SIGUSR2", TIME_LIMIT, MAX_TIME, OUTAGE)


@dataclass(frozen=True)
class Limits:
    max_timeouts: int = 1000  # requeues for lack of time
    max_crashes: int = 3
    max_stalls: int = 3  # attempts in a row with no new checkpoint
    warning_seconds: float | None = None  # how early the job is warned


def check_budget(history: History, job_id: str, limits: Limits) -> None:
    """Raise if this job has had its share of attempts. Preempted ones cost nothing."""
    attempts = [attempt for attempt in history.read() if attempt.job_id == job_id]
    # One that was killed after a TERM was being preempted, and had no time to record that.
    charged = [
        attempt
        for attempt in attempts
        if attempt.cause in (*TIMEOUTS, *CRASHES) and not (attempt.preempted or attempt.got_sigterm)
    ]
    timeouts = [attempt for attempt in charged if attempt.cause in TIMEOUTS]
    crashes = len(charged) - len(timeouts)
    progressed = max((a.number for a in attempts if a.saved_step > a.start_step), default=0)
    stalls = sum(attempt.number > progressed for attempt in timeouts)
    if crashes > limits.max_crashes:
        reason = f"it crashed {crashes} time(s), and requeue.max_crashes={limits.max_crashes}"
    elif len(timeouts) > limits.max_timeouts:
        reason = (
            f"its {limits.max_timeouts} requeue(s) are spent "
            "(hydra.launcher.max_num_timeout, or requeue.max_timeouts)"
        )
    elif stalls >= limits.max_stalls:
        reason = f"{stalls} attempt(s) in a row ended before a step was done (requeue.max_stalls)"
    else:
        return
    raise BatonError(f"Job {job_id} gives up: {reason}. Submit it again to continue.")


def decide(history: History, attempt: Attempt, limits: Limits) -> None:
    """Requeue the job if this attempt, whose saving is over, calls for it."""
    assert attempt.job_id
    job = slurm.show(attempt.job_id)
    if job.out_of_time:  # the warning came too late
        attempt.cause = TIME_LIMIT
    # Otherwise, if it is not running, SLURM has decided, and a requeue would undo a `scancel`.
    decided = not (job.running or job.out_of_time)
    attempt.preempted = job.preempted or decided
    attempt.got_sigterm &= attempt.preempted  # torchrun sends TERM when another rank crashes
    history.write(attempt)
    if decided or not (job.preempted or attempt.cause in (*TIMEOUTS, *CRASHES)):
        return
    if not job.preempted:
        check_budget(history, attempt.job_id, limits)
    reason = "preempted" if job.preempted else attempt.cause
    log.info("Requeueing job %s (%s).", attempt.job_id, reason)
    slurm.requeue(attempt.job_id)
