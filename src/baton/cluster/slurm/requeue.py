"""Whether a batch job comes back after an attempt, and the bounds that keep it out of a loop."""

import logging
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from baton.cluster.slurm import bad_nodes
from baton.cluster.slurm import client as slurm
from baton.errors import BatonError, ChainEnded
from baton.runs.attempts import (
    ERROR,
    FAILURES,
    KILLED,
    MAX_TIME,
    OUTAGE,
    TIME_LIMIT,
    Attempt,
    Failure,
    History,
)

log = logging.getLogger(__name__)

TIMEOUTS = ("SIGUSR1", "SIGUSR2", TIME_LIMIT, MAX_TIME, OUTAGE)
# A record is up to 10 s old, so a shorter time with no step says nothing.
_QUIET_SECONDS = 15


@dataclass(frozen=True)
class Limits:
    max_timeouts: int = 1000  # requeues for lack of time
    max_crashes: int = 3  # failures of any kind, since the last checkpoint
    max_stalls: int = 3  # attempts in a row with no new checkpoint
    warning_seconds: float | None = None  # how early the job is warned


def check_budget(history: History, job_id: str, limits: Limits) -> None:
    """Raise if this job has had its share of attempts. Preempted ones cost nothing."""
    attempts = [attempt for attempt in history.read() if attempt.job_id == job_id]
    charged = [attempt for attempt in attempts if not attempt.was_ended_by_slurm]
    progressed = max((a.number for a in attempts if a.saved_step > a.start_step), default=0)
    timeouts = [attempt for attempt in charged if attempt.cause in TIMEOUTS]
    crashes = sum(a.cause in FAILURES and a.number >= progressed for a in charged)
    stalls = sum(attempt.number > progressed for attempt in timeouts)
    if crashes > limits.max_crashes:
        reason = (
            f"it failed {crashes} time(s) since its last checkpoint, and "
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
    raise ChainEnded(f"Job {job_id} gives up: {reason}")


def final_failure(history: History, attempt: Attempt) -> tuple[str, Failure] | None:
    """Why a retry could not cure this attempt's error, and the error. None if it might."""
    if attempt.cause != ERROR:  # a crash says nothing of its cause, so only the budget bounds it
        return None
    attempts, failures = history.read(), history.failures(attempt.number)
    is_new = not any(each.steps_done for each in attempts)
    earlier = {
        _identity(failure, each)
        for each in attempts
        if each.job_id == attempt.job_id and each.number < attempt.number
        for failure in history.failures(each.number)
    }
    for failure in failures:
        if failure.is_bad_input and is_new:
            return "its input is wrong, and the run has not begun.", failure
        if _identity(failure, attempt) in earlier:
            when = "while starting" if failure.step is None else f"at step {failure.step}"
            return f"the same error came twice, {when}.", failure
    return None


def _identity(failure: Failure, attempt: Attempt) -> tuple[int, str]:
    """Without the numbers, such as addresses and free bytes, that differ when an error repeats."""
    step = attempt.start_step if failure.step is None else failure.step
    return step, re.sub(r"0x[0-9a-f]+|\d+", "", failure.message)


def decide(history: History, attempt: Attempt, limits: Limits) -> bool:
    """Requeue the job if this attempt's end calls for it. True if it comes back.

    Rank 0 asks after a stop, and `time_limit` at the last second. `baton retry` asks after every
    end, in case neither could. Asking twice does no harm.
    """
    assert attempt.job_id
    job = slurm.show(attempt.job_id)
    comes_back = _requeue_if_due(history, attempt, job, limits)
    if comes_back:
        # Whoever requeued the job may have been killed before it got here, so every caller does it.
        bad_nodes.update_exclusions(history, job, attempt)
    return comes_back


def _requeue_if_due(history: History, attempt: Attempt, job: slurm.Job, limits: Limits) -> bool:
    # If it is not running, SLURM has decided, and a requeue would undo a `scancel`.
    is_decided = job.was_requeued or not (job.running or job.out_of_time)
    if is_decided and attempt.asked_for_requeue:
        return job.waits
    history.amend(attempt, **_verdict(history, attempt, job, is_decided))
    if is_decided or not (job.preempted or attempt.cause in (*TIMEOUTS, *FAILURES)):
        return job.waits
    try:
        if not job.preempted:
            _check_chain(history, attempt, limits)
        log.info("Requeueing job %s (%s).", job.id, "preempted" if job.preempted else attempt.cause)
        history.amend(attempt, asked_for_requeue=True, gave_up="")
        slurm.requeue(job)
    except BatonError as error:
        history.amend(attempt, gave_up=str(error))
        if isinstance(error, ChainEnded):
            end_chain(history, job.id)
        raise
    return True


def _verdict(
    history: History, attempt: Attempt, job: slurm.Job, is_decided: bool
) -> dict[str, object]:
    """What SLURM's view of the job adds to the attempt's record."""
    verdict: dict[str, object] = {"preempted": True} if job.preempted or is_decided else {}
    if job.out_of_time and attempt.cause in ("SIGTERM", KILLED):  # no warning was answered in time
        verdict |= {"cause": TIME_LIMIT, "message": _at_the_limit(attempt)}
    elif job.running and not job.preempted and attempt.cause in FAILURES:
        verdict["got_sigterm"] = False  # torchrun sends TERM when another rank fails
        verdict |= bad_nodes.diagnose(job, attempt, history.failures(attempt.number))
    return verdict


def _check_chain(history: History, attempt: Attempt, limits: Limits) -> None:
    assert attempt.job_id
    try:
        if final := final_failure(history, attempt):
            raise ChainEnded(f"Job {attempt.job_id} gives up: {final[0]}")
        check_budget(history, attempt.job_id, limits)
    except ChainEnded:
        # The rank may have kept the traceback for `train.log`, or written it to a log of its own.
        for failure in [final[1]] if final else history.failures(attempt.number)[:1]:
            if failure.traceback:
                log.info("%s", failure.traceback.rstrip())
        raise


def end_chain(history: History, job_id: str, was_reopened: bool = False) -> None:
    """From 24.05, SLURM queues a job once more at its exit if it was ever given a GraceTime."""
    was_preempted = any(a.job_id == job_id and a.preempted for a in history.read())
    if (was_reopened or was_preempted) and slurm.can_be_asked():
        with suppress(BatonError):  # at worst the job comes back, and finds nothing to do
            slurm.run("scontrol", "update", f"JobId={job_id}", "Requeue=0")


def reopen_chain(job_id: str) -> bool:
    """Undo `end_chain` for a later run in the same job."""
    # A job that has restarted was requeueable, so it is safe to turn requeueing back on.
    if slurm.restart_count() and slurm.can_be_asked():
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


def record_failed_start(history: History, job_id: str, seconds: float, **outcome: Any) -> Attempt:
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


def record_start_failure(
    history: History, job_id: str, seconds: float, failure: Failure
) -> Attempt:
    """The same for a start that is known to have failed."""
    attempt = record_failed_start(
        history, job_id, seconds, cause=failure.cause, message=failure.message
    )
    history.write_failure(attempt.number, 0, failure)
    return attempt


def _at_the_limit(attempt: Attempt) -> str:
    if not attempt.step_ended:
        return "The job reached its time limit while starting up, before a step had ended."
    if (quiet := time.time() - attempt.step_ended) > _QUIET_SECONDS:
        return f"The job reached its time limit, stuck for {quiet:.0f} s after step {attempt.step}."
    return "The job reached its time limit, and no warning came in time."
