"""Keeping a job off a node on which its attempts keep crashing."""

import logging
import os
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path

from baton.errors import BatonError
from baton.resilience import slurm
from baton.runs.attempts import CRASHES, NO_MEETING, WATCHDOG, Attempt, History

log = logging.getLogger(__name__)

_CRASHES_OF_A_BAD_NODE = 2
_OUTPUT_TAIL_BYTES = 2**20
# With --kill-on-bad-exit, srun names the first task that fails, and then ends the others.
_FIRST_TO_FAIL = re.compile(
    rb"srun: error: ([\w.-]+): tasks? .*\n(?:(?!srun: ).*\n)*srun: .*Terminating Step"
)
# The output is appended to. One of these, Baton's or SLURM's, follows each earlier attempt's crash.
_REQUEUE = re.compile(rb"Requeueing job |\*\*\* JOB ")


def culprit(job: slurm.Job, attempt: Attempt) -> str:
    """The node on which the attempt that has just crashed began to, if that can be told."""
    if attempt.cause not in (WATCHDOG, NO_MEETING):  # which end those that wait for the bad one
        with suppress(OSError, IndexError), Path(job.fields.get("StdErr", "")).open("rb") as output:
            output.seek(max(0, output.seek(0, os.SEEK_END) - _OUTPUT_TAIL_BYTES))
            return str(_FIRST_TO_FAIL.findall(_REQUEUE.split(output.read())[-1])[-1].decode())
    return ""


def to_leave_out(history: History, job: slurm.Job) -> list[str]:
    """The bad nodes that the job may still get, as far as it can do without them."""
    blamed = Counter(
        attempt.crashed_on or attempt.nodes
        for attempt in history.read()
        if attempt.job_id == job.id and attempt.cause in CRASHES and not attempt.was_ended_by_slurm
    )
    often = (name for name, crashes in blamed.most_common() if crashes >= _CRASHES_OF_A_BAD_NODE)
    chosen: list[str] = []
    for node in (name for name in often if re.fullmatch(r"[\w.-]+", name)):  # not a list of nodes
        with suppress(BatonError):
            excluded = slurm.hostnames(job.fields["ExcNodeList"]) + chosen
            if node in excluded:
                continue
            if _can_do_without(node, job, excluded):
                chosen.append(node)
            else:
                log.warning("Attempts keep crashing on %s, but the job needs that node.", node)
    return chosen


def leave_out(nodes: list[str], job: slurm.Job, history: History, attempt: Attempt) -> None:
    """Just after a requeue, since SLURM changes this only for a job that waits."""
    listed = ",".join(filter(None, [job.fields["ExcNodeList"], *nodes]))
    try:
        slurm.run("scontrol", "update", f"JobId={job.id}", f"ExcNodeList={listed}")
    except BatonError as error:
        log.warning("Attempts keep crashing on %s, but %s", ", ".join(nodes), error)
        return
    history.amend(attempt, left_out=nodes)
    log.warning("Attempts keep crashing on %s: the job is kept off it.", ", ".join(nodes))


def _can_do_without(node: str, job: slurm.Job, excluded: list[str]) -> bool:
    """Whether enough nodes like it are up. Otherwise the job would wait for ever."""
    if node in slurm.hostnames(job.fields["ReqNodeList"]):
        return False
    kind = "%G %f" if job.fields["Features"] else "%G"
    listing = slurm.run("sinfo", "-hN", "-p", job.fields["Partition"], f"-o%N %t {kind}")
    rows = [line.split(maxsplit=2) for line in listing.splitlines()]
    kinds = {kind for name, _, kind in rows if name == node}
    others = {
        name
        for name, state, kind in rows
        if kind in kinds and not re.match(r"down|dr|fail|inval|.*\*", state)
    }
    needed = os.environ.get(slurm.MIN_NODES) or os.environ["SLURM_JOB_NUM_NODES"]
    return len(others - {node, *excluded}) >= int(needed)
