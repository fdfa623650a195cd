"""Where a run stands, from its attempts, its lock and SLURM's queue."""

from typing import Any, NamedTuple

from baton.runs import attempts, lock
from baton.runs.checkpoints import saved_steps
from baton.runs.directory import Run

Summary = dict[str, Any]


class Queued(NamedTuple):
    state: str
    reason: str  # why it waits


def job_of(run: Run, history: list[attempts.Attempt] | None = None) -> str | None:
    """The SLURM job that last took up the run, or was last asked to."""
    last = (run.history.read() if history is None else history)[-1:]
    if _awaits_its_job(run, last):
        return run.submitted_job()
    return last[0].job_id if last else None


def expected_job(run: Run) -> str | None:
    """The job that has work to do in this very folder, unless it has ended."""
    history = run.history.read()
    return None if is_done(run, history) or run.is_a_copy() else job_of(run, history)


def is_done(run: Run, history: list[attempts.Attempt]) -> bool:
    """Finished, and not submitted since."""
    is_finished = bool(history) and history[-1].cause == attempts.FINISHED
    return is_finished and not _awaits_its_job(run, history)


def _awaits_its_job(run: Run, history: list[attempts.Attempt]) -> bool:
    """Whether no attempt has followed the last submission."""
    if (job := run.submitted_job()) is None:
        return False
    submitted = run.submitted_at()
    return not any(attempt.job_id == job or attempt.started > submitted for attempt in history)


def _may_come_back(last: attempts.Attempt) -> bool:
    return last.cause != attempts.FINISHED and not last.gave_up


def summarise(
    run: Run, queue: dict[str, Queued] | None, history: list[attempts.Attempt] | None = None
) -> Summary:
    """`queue` is None if SLURM did not answer. `history` is the run's, if it is at hand."""
    history = run.history.read() if history is None else history
    job_id = job_of(run, history)
    last = history[-1] if history else attempts.Attempt(0, 0)
    job = queue[job_id] if queue and job_id in queue and not run.is_a_copy() else None
    running = lock.is_held(run.path) or (job is not None and job.state == "RUNNING")
    cause = ""
    awaited = _awaits_its_job(run, history)
    if running and (awaited or last.cause != attempts.FINISHED):
        state = "running"
    elif job and not running and (awaited or last.cause != attempts.FINISHED):
        state, cause = "queued", "" if job.reason == "None" else job.reason
    elif queue is None and job_id and (awaited or _may_come_back(last)) and not run.is_a_copy():
        state, cause = "unknown", "SLURM did not say in time whether its job is still under way"
    elif awaited or not history:
        state, cause = "stopped", "its job ended before the run began"
    elif last.cause == attempts.FINISHED:
        state = "finished"
    else:
        failed = last.cause in attempts.FAILURES and not last.was_ended_by_slurm
        state, cause = "failed" if failed or last.gave_up else "stopped", last.message or last.cause
    step = last.step if state == "running" else last.saved_step
    if last.cause == attempts.UNKNOWN:
        step = max(saved_steps(run.checkpoints), default=0)
    timed = [attempt for attempt in history if attempt.steps_done > 0][-1:]
    seconds_left = None
    if timed and last.max_steps and state != "finished":
        seconds = timed[0].seconds_training + timed[0].seconds_validating
        seconds_left = round((last.max_steps - step) * seconds / timed[0].steps_done)
    return {
        "run_dir": str(run.path),
        "state": state,
        "cause": cause or None,
        "gave_up": last.gave_up if state == "failed" and last.gave_up else None,
        "job_id": job_id,
        "branch": run.origin(),
        "left_out": attempts.nodes_left_out([a for a in history if a.job_id == job_id]),
        "step": step,
        "max_steps": last.max_steps,
        "train_loss": timed[0].train_loss if timed else None,
        "val_loss": last.val_loss,
        "seconds_left": seconds_left,
        "attempts": len(history),
        "steps_redone": sum(attempt.steps_redone for attempt in history),
        "goodput": attempts.goodput(history, running),
        "disk_bytes": run.disk_bytes(),
        "history": [
            vars(attempt)
            | {"steps_done": attempt.steps_done, "steps_redone": attempt.steps_redone}
            | ({"cause": "running"} if attempt is last and state == "running" else {})
            for attempt in history
        ],
    }
