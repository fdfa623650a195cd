"""Where a run stands, from its attempts, its lock and SLURM's queue."""

from dataclasses import asdict
from typing import Any, NamedTuple

from baton.runs import attempts, lock
from baton.runs.directory import Run

Summary = dict[str, Any]


class Queued(NamedTuple):
    state: str
    reason: str  # why it waits


def job_of(run: Run) -> str | None:
    """The SLURM job that last took up the run, or was last asked to."""
    last = run.history.read()[-1:]
    if _awaits_its_job(run, last):
        return run.submitted_job()
    return last[0].job_id if last else None


def _awaits_its_job(run: Run, history: list[attempts.Attempt]) -> bool:
    """Whether no attempt has followed the last submission."""
    job = run.submitted_job()
    return job is not None and not any(
        attempt.job_id == job or attempt.started > run.submitted_at() for attempt in history
    )


def summarise(run: Run, queue: dict[str, Queued]) -> Summary:
    history, job_id = run.history.read(), job_of(run)
    last = history[-1] if history else attempts.Attempt(0, 0)
    job = queue.get(job_id or "")
    running = lock.is_held(run.path) or (job is not None and job.state == "RUNNING")
    cause = ""
    awaited = _awaits_its_job(run, history)
    if running and (awaited or last.cause != attempts.FINISHED):
        state = "running"
    elif job and not running and (awaited or last.cause != attempts.FINISHED):
        state, cause = "queued", "" if job.reason == "None" else job.reason
    elif awaited or not history:
        state, cause = "stopped", "its job ended before the run began"
    elif last.cause == attempts.FINISHED:
        state = "finished"
    else:
        failed = last.cause in (attempts.ERROR, *attempts.CRASHES) and not last.was_ended_by_slurm
        state, cause = "failed" if failed or last.gave_up else "stopped", last.message or last.cause
    step = last.step if state == "running" else last.saved_step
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
        "left_out": [node for a in history if a.job_id == job_id for node in a.left_out],
        "step": step,
        "max_steps": last.max_steps,
        "train_loss": timed[0].train_loss if timed else None,
        "val_loss": last.val_loss,
        "seconds_left": seconds_left,
        "attempts": len(history),
        "steps_redone": sum(attempt.steps_redone for attempt in history),
        "goodput": attempts.goodput(history, running),
        "history": [
            asdict(attempt)
            | {"steps_done": attempt.steps_done, "steps_redone": attempt.steps_redone}
            | ({"cause": "running"} if attempt is last and state == "running" else {})
            for attempt in history
        ],
    }
