"""Whether a batch job comes back after an attempt, and the bounds that keep it out of a loop."""

import logging
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from baton.errors import BatonError
from baton.resilience import bad_nodes, slurm
from baton.runs.attempts import CRASHES, KILLED, MAX_TIME, OUTAGE, TIME_LIMIT, Attempt, History

log = logging.getLogger(__name__)

TIMEOUTS = ("SIGUSR1", "SIGUSR2", TIME_LIMIT, MAX_TIME, OUTAGE)
# A record is up to 10 s old, so a shorter time with no step says nothing.
_QUIET_SECONDS = 15


@dataclass(frozen=True)
class Limits:
    max_timeouts: int = 1000  # requeues for lack of time
    max_crashes: int = 3  # since the last checkpoint
    max_stalls: int = 3  # attempts in a row with no new checkpoint
    warning_seconds: float | None = None  # how early the job is warned


def check_budget(history: History, job_id: str, limits: Limits) -> None:
    """Raise if this job has had its share of attempts. Preempted ones cost nothing."""
    attempts = [attempt for attempt in history.read() if attempt.job_id == job_id]
    charged = [attempt for attempt in attempts if not attempt.was_ended_by_slurm]
    progressed = max((a.number for a in attempts if a.saved_step > a.start_step), default=0)
    timeouts = [attempt for attempt in charged if attempt.cause in TIMEOUTS]
    crashes = sum(a.cause in CRASHES and a.number >= progressed for a in charged)
    stalls = sum(attempt.number > progressed for attempt in timeouts)
    if crashes > limits.max_crashes:
        reason = (
            f"it crashed {crashes} time(s) since its last checkpoint, and "
            f"requeue.max_crashes={limits.max_crashes}."
        )
    elif len(timeouts) > limits.max_timeouts:
        reason = (
            f"its {limits.max_timeouts} requeue(s) are spent (hydra.launcher.max_num_timeout, or "
            "requeue.max_timeouts). Submit it again to continue."
        )
    elif stalls >= limits.max_stalls:
        reason = f"{stalls} attempt(s) in a row made no new checkpoint (requeue.max_stalls)."
    else:
        return
    raise BatonError(f"Job {job_id} gives up: {reason}")


def decide(history: History, attempt: Attempt, limits: Limits) -> bool:
    """Requeue the job if this attempt's end calls for it. True if it comes back.

    Rank 0 asks after a stop, `baton retry` after a crash, and `time_limit` at the last second.
    """
    assert attempt.job_id
    job = slurm.show(attempt.job_id)
    verdict: dict[str, object] = {}
    if job.out_of_time and attempt.cause in ("SIGTERM", KILLED):  # no warning was answered in time
        verdict = {"cause": TIME_LIMIT, "message": _at_the_limit(attempt)}
    elif job.running and not job.preempted and attempt.cause in CRASHES:
        # torchrun sends TERM when another rank crashes.
        verdict = {"got_sigterm": False, "crashed_on": bad_nodes.culprit(job, attempt)}
    # Otherwise, if it is not running, SLURM has decided, and a requeue would undo a `scancel`.
    decided = not (job.running or job.out_of_time)
    if job.preempted or decided:
        verdict["preempted"] = True
    history.amend(attempt, **verdict)
    if decided or not (job.preempted or attempt.cause in (*TIMEOUTS, *CRASHES)):
        return job.waits
    try:
        if not job.preempted:
            check_budget(history, attempt.job_id, limits)
        left_out = bad_nodes.to_leave_out(history, job)
        reason = "preempted" if job.preempted else attempt.cause
        log.info("Requeueing job %s (%s).", attempt.job_id, reason)
        slurm.requeue(job)
    except BatonError as error:
        history.amend(attempt, gave_up=str(error))
        end_chain(history, attempt.job_id)
        raise
    if left_out:
        bad_nodes.leave_out(left_out, job, history, attempt)
    return True


def end_chain(history: History, job_id: str, was_reopened: bool = False) -> None:
    """From 24.05, SLURM queues a job once more at its exit if it was ever given a GraceTime."""
    if was_reopened or any(a.job_id == job_id and a.preempted for a in history.read()):
        with suppress(BatonError):  # at worst the job comes back, and finds nothing to do
            slurm.run("scontrol", "update", f"JobId={job_id}", "Requeue=0")


def reopen_chain(job_id: str) -> bool:
    """Undo `end_chain` for a later run in the same job. One that came back was allowed to."""
    if slurm.restart_count():
        with suppress(BatonError):
            if slurm.show(job_id, patient=False).fields["Requeue"] == "0":
                slurm.run("scontrol", "update", f"JobId={job_id}", "Requeue=1")
                return True
    return False


def current_attempt(history: History, job_id: str) -> Attempt | None:
    """The last one since this job was last started."""
    return _of_this_start(history.read(), job_id)


def _of_this_start(attempts: list[Attempt], job_id: str) -> Attempt | None:
    start = job_id, slurm.restart_count()
    return next((a for a in attempts[::-1] if (a.job_id, a.restart_count) == start), None)


def record_unborn(history: History, job_id: str, seconds: float, **outcome: Any) -> Attempt:
    """This start's attempt. If it ended after `seconds` with no record yet, it is given one.

    Ranks may fail together. Each goes by a single reading, so it either finds another's record or
    takes the same number, and the start counts once.
    """
    earlier = history.read()
    if recorded := _of_this_start(earlier, job_id):
        return recorded
    number = earlier[-1].number + 1 if earlier else 1
    attempt = Attempt(number, time.time() - seconds, **slurm.whereabouts(job_id), **outcome)
    for last in earlier[-1:]:
        attempt.start_step = attempt.step = attempt.saved_step = last.saved_step
        attempt.max_steps, attempt.val_loss = last.max_steps, last.val_loss
    history.write(attempt)
    return attempt


def _at_the_limit(attempt: Attempt) -> str:
    if not attempt.step_ended:
        return "The job reached its time limit while starting up, before a step had ended."
    if (quiet := time.time() - attempt.step_ended) > _QUIET_SECONDS:
        return f"The job reached its time limit, stuck for {quiet:.0f} s after step {attempt.step}."
    return "The job reached its time limit, and no warning came in time."
