"""In an sbatch script: requeue the job if its run should go on, and no task has done so.

A task cannot if it failed or was killed, or if its container cannot reach SLURM:

    trap : TERM
    srun baton experiment=hf_wikitext || baton retry $?
"""

import os
from dataclasses import asdict, dataclass
from typing import Annotated

from typer import Argument

from baton.cluster.slurm import client as slurm
from baton.cluster.slurm import requeue
from baton.engine import signals
from baton.errors import InputError, Reported
from baton.runs import log_dirs
from baton.runs.attempts import ERROR, Attempt, Failure, History
from baton.runs.directory import Run
from baton.runs.status import expected_job, is_done, job_of
from baton.runs.stored_config import stored_config


@dataclass
class Flags:
    status: Annotated[int, Argument(metavar="STATUS", help="srun's exit code, which is passed on")]
    dir: Annotated[
        str | None, Argument(metavar="DIR", help="where the run is, if not in a log_dir")
    ] = None


def run(args: Flags) -> None:
    job_id = slurm.batch_job_id()
    if not job_id:
        raise InputError("`baton retry` belongs in an sbatch script, after srun.")
    signals.ignore()  # a requeue sends TERM, and after it a bad node may have to be excluded
    os.environ.pop(slurm.SCRIPT_REQUEUES, None)  # this is the script, so it waits for SLURM
    for each in log_dirs.runs_in(args.dir):
        if args.status == 0:
            if job_of(each) == job_id and is_done(each, each.history.read()):
                requeue.end_chain(each.history, job_id)
        elif expected_job(each) == job_id:
            attempt = _ended_attempt(each.history, job_id, args.status)
            if attempt:
                requeue.decide(each.history, attempt, _limits(each))
    raise Reported(args.status)


def _ended_attempt(history: History, job_id: str, status: int) -> Attempt | None:
    """Return the attempt that srun ran. If it failed before it wrote a record, write one."""
    attempt = requeue.current_attempt(history, job_id)
    if attempt:
        return attempt
    job = slurm.show(job_id)
    if not (job.running or job.out_of_time):
        return None  # the job was cancelled or preempted before it began, which is no failure
    if status != InputError.exit_code:
        return requeue.record_failed_start(history, job_id, job.seconds_run)
    message = f"The job's command was refused: see {job.error_file or 'its log'}"
    failure = Failure(ERROR, message, is_bad_input=True)
    return requeue.record_start_failure(history, job_id, job.seconds_run, failure)


def _limits(run: Run) -> requeue.Limits:
    config = stored_config(run)
    if config:
        return requeue.Limits(**asdict(config.requeue))
    # The run of a user's own script has no config, but its attempts record their limits.
    for attempt in reversed(run.history.read()):
        if attempt.limits:
            return requeue.Limits(**attempt.limits)
    return requeue.Limits()
