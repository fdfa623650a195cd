"""Finding the node on which an attempt failed, and keeping the job off it for a while."""

import logging
import os
import re
from collections import Counter
from pathlib import Path

from baton.cluster.slurm import client as slurm
from baton.errors import BatonError
from baton.runs.attempts import NO_MEETING, WATCHDOG, Attempt, Failure, History, nodes_left_out

log = logging.getLogger(__name__)

# After its first fault, a node sits out one attempt that makes progress. Each further fault
# multiplies the wait by this factor, so a broken node costs a long run only a few restarts.
_BACKOFF = 4
_OUTPUT_TAIL_BYTES = 2**20
# With --kill-on-bad-exit, srun names the first task that fails, and then ends the others.
_FIRST_TO_FAIL = re.compile(
    rb"srun: error: ([\w.-]+): tasks? .*\n(?:(?!srun: ).*\n)*srun: .*Terminating Step"
)
_OUT_OF_MEMORY = re.compile(rb"srun: error: \S+: tasks? \S+: Out Of Memory")
# Every start of a job appends to one output file. Baton or SLURM ends a start with such a line.
_END_OF_A_START = re.compile(rb"Requeueing job |\*\*\* JOB ")
# sinfo's states for a node that takes no jobs: down, drained, failing, invalid or not responding.
_UNAVAILABLE = re.compile(r"down|dr|fail|inval|.*\*")


def diagnose(job: slurm.Job, attempt: Attempt, failures: list[Failure]) -> dict[str, str]:
    """Return the fields to add to the record of an attempt that has just failed."""
    output = _output_of_this_start(job)
    if _OUT_OF_MEMORY.search(output):  # the job's request is at fault, and no node is
        advice = "Ask for more, as with hydra.launcher.mem_gb."
        return {"message": f"SLURM killed a task for passing the job's host memory. {advice}"}
    return {"crashed_on": _node_to_blame(attempt, failures, output)}


def _node_to_blame(attempt: Attempt, failures: list[Failure], output: bytes) -> str:
    """Return the node on which the failure began, or "" if that is not known."""
    if re.fullmatch(r"[\w.-]+", attempt.nodes):  # the job had only one node
        return attempt.nodes
    if attempt.cause in (WATCHDOG, NO_MEETING):
        # The ranks that report these are the healthy ones, which waited for the bad one.
        return ""
    failed_nodes = {failure.node for failure in failures}
    if len(failed_nodes) == 1:
        return failed_nodes.pop()
    named_by_srun = _FIRST_TO_FAIL.findall(output)
    if named_by_srun and not failed_nodes:
        return str(named_by_srun[-1].decode())
    return ""


def _output_of_this_start(job: slurm.Job) -> bytes:
    try:
        with Path(job.error_file).open("rb") as output:
            size = output.seek(0, os.SEEK_END)
            output.seek(max(0, size - _OUTPUT_TAIL_BYTES))
            return _END_OF_A_START.split(output.read())[-1]
    except OSError:
        return b""


def suspects(attempts: list[Attempt]) -> list[str]:
    """Return the nodes that a job with these attempts should stay off, latest fault first."""
    faults = [attempt for attempt in attempts if attempt.crashed_on]
    fault_counts = Counter(attempt.crashed_on for attempt in faults)
    last_fault = {attempt.crashed_on: attempt.number for attempt in faults}
    progressed = [each.number for each in attempts if each.saved_step > each.start_step]
    nodes = []
    for node in sorted(last_fault, key=lambda node: last_fault[node], reverse=True):
        sat_out = sum(number > last_fault[node] for number in progressed)
        if sat_out < _BACKOFF ** (fault_counts[node] - 1):
            nodes.append(node)
    return nodes


def update_exclusions(history: History, job: slurm.Job, attempt: Attempt) -> None:
    """Bring the job's `ExcNodeList` up to date with `attempt`, which has just ended.

    SLURM changes the list only for a job that waits, so this follows the requeue, when the caller
    may be killed at any moment. A second call finishes what the first one left undone.
    """
    attempts = [each for each in history.read() if each.job_id == job.id]
    before = nodes_left_out([each for each in attempts if each.number < attempt.number])
    added_by_baton = {*before, *attempt.left_out}
    wanted = suspects(attempts)
    if not (added_by_baton or wanted):
        return
    try:
        listed = slurm.hostnames(job.fields["ExcNodeList"])
        from_user = [node for node in listed if node not in added_by_baton]
        kept_off: list[str] = []
        for node in wanted:
            if _can_do_without(node, job, from_user + kept_off):
                kept_off.append(node)
            elif node == attempt.crashed_on:
                log.warning("The attempt failed on %s, but the job needs that node.", node)
        # A listed node with no record would pass for the user's, and never return. So a node is
        # recorded before it joins the list, and its return only after it has left the list.
        left_out = [node for node in kept_off if node not in before]
        history.amend(attempt, left_out=sorted({*attempt.left_out, *left_out}))
        is_changed = {*from_user, *kept_off} != set(listed)
        if is_changed:
            nodes = ",".join(from_user + kept_off)
            slurm.run("scontrol", "update", f"JobId={job.id}", f"ExcNodeList={nodes}")
    except BatonError as error:
        log.warning("The job's list of excluded nodes stays as it is: %s", error)
        return
    let_back = [node for node in before if node not in kept_off]
    history.amend(attempt, left_out=left_out, let_back=let_back)
    if is_changed and left_out:
        log.warning("The job is kept off %s for now.", ", ".join(left_out))
    if is_changed and let_back:
        log.info("The job may use %s again.", ", ".join(let_back))


def _can_do_without(node: str, job: slurm.Job, excluded: list[str]) -> bool:
    """Tell whether enough nodes like `node` are up. Otherwise the job would wait for ever."""
    if node in slurm.hostnames(job.fields["ReqNodeList"]):
        return False
    # Two nodes are alike if they have the same GPUs and, if the job asks for any, features.
    columns = "%N %t %G %f" if job.fields["Features"] else "%N %t %G"
    listing = slurm.run("sinfo", "-hN", "-p", job.fields["Partition"], f"-o{columns}")
    rows = [line.split(maxsplit=2) for line in listing.splitlines()]
    kinds = {kind for name, _, kind in rows if name == node}
    alike = {name for name, state, kind in rows if kind in kinds and not _UNAVAILABLE.match(state)}
    needed = os.environ.get(slurm.MIN_NODES) or os.environ["SLURM_JOB_NUM_NODES"]
    return len(alike - {node, *excluded}) >= int(needed)
