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
from baton.runs.attempts import ERROR, Failure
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
    if not (job_id := slurm.batch_job_id()):
        raise InputError("`baton retry` belongs in an sbatch script, after srun.")
    signals.ignore()  # the requeue itself sends TERM, and a node may yet have to be left out
    os.environ.pop(slurm.SCRIPT_REQUEUES, None)  # this is the script, which must wait for SLURM
    for candidate in log_dirs.runs_in(args.dir):
        if args.status == 0:
            if job_of(candidate) == job_id and is_done(candidate, candidate.history.read()):
                requeue.end_chain(candidate.history, job_id)
        elif expected_job(candidate) == job_id:
            _retry(candidate, job_id, args.status)
    raise Reported(args.status)


def _retry(run: Run, job_id: str, status: int) -> None:
    history = run.history
    attempt = requeue.current_attempt(history, job_id)
    if not attempt and _could_have_begun(job := slurm.show(job_id)):
        if status == InputError.exit_code:
            refused = f"The job's command was refused: see {job.error_file or 'its log'}"
            failure = Failure(ERROR, refused, is_bad_input=True)
            attempt = requeue.record_start_failure(history, job_id, job.seconds_run, failure)
        else:
            attempt = requeue.record_failed_start(history, job_id, job.seconds_run)
    if attempt:
        stored, recorded = stored_config(run), [a.limits for a in history.read() if a.limits]
        limits = asdict(stored.requeue) if stored else recorded[-1] if recorded else {}
        requeue.decide(history, attempt, requeue.Limits(**limits))


def _could_have_begun(job: slurm.Job) -> bool:
    """Not if it was cancelled or preempted first, which is no crash."""
    return job.running or job.out_of_time
