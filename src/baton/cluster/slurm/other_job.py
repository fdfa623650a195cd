"""A run whose job waits in the queue holds no lock, and yet is taken."""

import logging

from baton.cluster.slurm import client as slurm
from baton.errors import BatonError, InputError
from baton.runs.directory import Run
from baton.runs.status import expected_job

log = logging.getLogger(__name__)


def refuse_if_taken(run: Run) -> None:
    job = expected_job(run)
    if not job or job == slurm.job_id() or not slurm.can_be_asked():
        return
    try:
        is_taken = slurm.is_under_way(job)
    except BatonError:  # a controller that is down must not keep every run from starting
        log.warning("SLURM does not say whether job %s still waits for this run.", job)
        return
    if is_taken:
        raise InputError(
            f"{run} is already under way, as SLURM job {job}. To run it here instead, "
            f"`scancel {job}` first."
        )
