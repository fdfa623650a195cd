"""In an sbatch script: requeue the job if its run crashed and has retries left.

A rank that was killed cannot requeue itself, so the script does it:

    srun baton experiment=hf_wikitext || baton retry $?
"""

import time
from dataclasses import asdict, dataclass
from typing import Annotated

from typer import Argument

from baton.errors import InputError, Reported
from baton.resilience import requeue, slurm
from baton.runs import places
from baton.runs.attempts import CRASHES, Attempt, History
from baton.runs.directory import Run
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
    for candidate in places.runs_in(args.dir):
        last = candidate.history.read()[-1:]
        if job_id in (candidate.submitted_job(), *(attempt.job_id for attempt in last)):
            _retry(candidate, job_id, args.status)
    raise Reported(args.status)


def _retry(run: Run, job_id: str, status: int) -> None:
    history, restarts = run.history, slurm.restart_count()
    own = [a for a in history.read() if (a.job_id, a.restart_count) == (job_id, restarts)]
    if not own and status != InputError.exit_code:  # it died before it could begin a record
        unborn = Attempt(history.next_number(), time.time(), job_id=job_id, restart_count=restarts)
        for last in history.read()[-1:]:
            unborn.start_step = unborn.step = unborn.saved_step = last.saved_step
        own = [unborn]
    if own and (own[-1].cause in CRASHES or _failed_of_a_signal(history, own[-1])):
        stored, recorded = stored_config(run), [a.limits for a in history.read() if a.limits]
        limits = asdict(stored.requeue) if stored else recorded[-1] if recorded else {}
        requeue.decide(history, own[-1], requeue.Limits(**limits))


def _failed_of_a_signal(history: History, attempt: Attempt) -> bool:
    return attempt.cause.startswith("SIG") and history.has_failure(attempt.number)
