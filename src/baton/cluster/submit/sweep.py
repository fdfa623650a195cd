"""`-m`: check and prepare every member, submit those with work to do, and follow them."""

import functools
import io
import itertools
import logging
import os
import shutil
import socket
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from baton.branches import lineage
from baton.branches.start import start_branch
from baton.cluster.slurm import client as slurm
from baton.cluster.slurm import ports
from baton.cluster.submit import batch_script, elastic, jobs, resources, snapshot
from baton.config.checks import check_batch
from baton.config.parse import to_yaml
from baton.config.schema import Config
from baton.config.targets import missing_modules
from baton.engine.layout import RankLayout
from baton.errors import InputError
from baton.launch.preflight import check_classes, for_estimates
from baton.launch.rank import run_local_task, run_rank
from baton.launch.tasks import check_tasks
from baton.models import cost
from baton.parallel.devices import launched_layout, requested_layout
from baton.runs import lock, log_dirs
from baton.runs.checkers import BY_MANIFEST
from baton.runs.checkpoints import newest_whole
from baton.runs.directory import Run, as_typed
from baton.runs.status import Summary, expected_job, job_of, summarise
from baton.runs.status_table import show_runs
from baton.runs.stored_config import check_run, store_config, store_launcher
from baton.training import messages
from baton.training.startup import with_likely_vocabulary

log = logging.getLogger(__name__)

# SLURM is asked ever less often, until the questions are this many seconds apart.
_LONGEST_PAUSE = 30


@dataclass
class SweepMember:
    config: Config
    settings: resources.Settings  # `hydra.launcher`
    reserved_port: socket.socket | None = None  # where its ranks meet, under `submitit_local`

    @property
    def run(self) -> Run:
        return Run.of(self.config)

    @property
    def layout(self) -> RankLayout:
        return resources.job_layout(self.config.trainer, self.settings)

    @property
    def estimated(self) -> Config:
        """With the sizes that `baton plan` works from."""
        estimate = with_likely_vocabulary if missing_modules(self.config) else for_estimates
        return estimate(self.config)

    def host_memory(self) -> int:
        """A rank's, on the fewest nodes that it may get."""
        layout = elastic.smallest_layout(self.config, self.settings)
        shards = self.config.trainer.shards(layout.world_size, layout.devices)
        return sum(cost.host_memory(self.estimated, shards, layout.world_size).values())


def check_local(members: Sequence[SweepMember]) -> None:
    _check_runs(members)
    for config in (member.config for member in members):
        layout = launched_layout(config.trainer) or requested_layout(config.trainer)
        check_batch(config, layout.world_size)
        check_classes(config)
    check_tasks(member.config for member in members)


def show_results(members: Sequence[SweepMember]) -> None:
    show_runs([summarise(member.run, {}) for member in members])


def submit(members: Sequence[SweepMember], cluster: str, folder: str) -> Sequence[Summary | None]:
    """`cluster` is "slurm" or "local". Returns each member's result, if it is awaited."""
    _check_runs(members)
    for member in members:
        check_batch(member.config, member.layout.world_size)
        elastic.smallest_layout(member.config, member.settings)
        # The job's set-up lines may make other modules available.
        if not (member.settings.get("setup") and missing_modules(member.config)):
            check_classes(member.config)
        member.config.requeue.warning_seconds = jobs.warning_seconds(member.settings)
    if cluster == "slurm":
        slurm.require()
        for member in (member for member in members if member.settings["min_nodes"]):
            elastic.check_fit(member.estimated, member.settings)
    arrays = defaultdict(list)  # members that ask for the same resources share an array
    under_way = _jobs_under_way(members)
    with _starting_branches(members):
        needy = [member for member in members if _needs_a_job(member, under_way.get(member.run))]
        check_tasks(member.config for member in needy if not member.settings["prepare"])
        _prepare([member for member in needy if member.settings["prepare"]])
    for member in needy:
        request = member.settings, member.layout, member.config.trainer.accelerator
        arrays[repr(request)].append(member)
    code = _code_folder(Path(folder).absolute())
    if arrays and not code.exists():  # a sweeper's later batches keep the first one's code
        replayed = (lineage.read(member.run) for member in members)
        earlier = [stage.config for record in replayed if record for stage in record.stages]
        snapshot.freeze(code, [*(member.config for member in members), *earlier])
    started = [job for array in arrays.values() for job in _submit_array(array, cluster, code)]
    if not members[0].settings["wait"]:
        return [None] * len(members)
    try:
        return _follow([member.run for member in members], started if cluster == "local" else [])
    except KeyboardInterrupt:
        if cluster == "slurm":
            log.info("\nThe jobs go on. `baton status` shows them, and scancel stops them.")
        raise


def _check_runs(members: Sequence[SweepMember]) -> None:
    run, count = Counter(member.run for member in members).most_common(1)[0]
    if count > 1:
        raise InputError(
            f"{count} members of this sweep would share {run}. Sweep over keys that change "
            "the result, and leave run_dir unset or make it depend on them."
        )
    for member in members:
        check_run(member.config)


@contextmanager
def _starting_branches(members: Sequence[SweepMember]) -> Iterator[None]:
    """Now, since their parents may be pruned or deleted while they are queued."""
    branches = [m for m in members if m.config.branch.step and not lock.is_held(m.run.path)]
    new = [member.run for member in branches if not member.run.path.exists()]
    try:
        for member in branches:
            with member.run.claimed():
                start_branch(member.config, BY_MANIFEST)
        yield
    except InputError:
        for run in new:
            run.discard_if_unused(has_inherited=True)
        raise


@functools.cache
def _code_folder(folder: Path) -> Path:
    """A fixed `hydra.sweep.dir` may hold an earlier submission's code, and its jobs need that."""
    names = itertools.chain(["code"], (f"code_{number}" for number in itertools.count(2)))
    return next(folder / name for name in names if not (folder / name).exists())


def _jobs_under_way(members: Sequence[SweepMember]) -> dict[Run, str]:
    """One question to SLURM serves them all, unless a job is just ending."""
    known = {member.run: job for member in members if (job := expected_job(member.run))}
    queue = slurm.queue(known.values()) if shutil.which("squeue") else {}

    def is_under_way(job: str) -> bool:
        if queue is None or (job in queue and queue[job].state == "COMPLETING"):
            return slurm.is_under_way(job)
        return job in queue

    return {run: job for run, job in known.items() if is_under_way(job)}


def _needs_a_job(member: SweepMember, job: str | None) -> bool:
    """Whether it is neither finished nor under way."""
    config, run = member.config, member.run
    if job or lock.is_held(run.path):
        as_job = f", as job {job}. To change its resources, scancel it first" if job else ""
        log.info("%s is already under way%s.", run, as_job)
        return False
    checkpoint, limits = newest_whole(run.checkpoints, BY_MANIFEST)[0], config.trainer
    if checkpoint and checkpoint.progress().finished(limits.max_steps, limits.max_epochs):
        log.info("Run %s is already finished, at step %d.", run, checkpoint.progress().step)
        messages.mention_new_inputs(config, checkpoint)
        return False
    return True


def _prepare(members: Sequence[SweepMember]) -> None:
    if members:
        from baton.launch.prepare import prepare

        limit = int(members[0].settings["max_download_gb"] * 1e9)
        with redirect_stdout(sys.stderr):
            prepare(*(member.config for member in members), max_download_bytes=limit)


def _submit_array(members: Sequence[SweepMember], cluster: str, code: Path) -> list[Any]:
    import submitit

    settings, trainer = members[0].settings, members[0].config.trainer
    folder = settings["submitit_folder"]
    python = batch_script.task_python(settings)
    executor = submitit.AutoExecutor(folder, cluster=cluster, slurm_python=python)
    if cluster == "slurm":
        for member in members:
            member.config.requeue.max_timeouts = settings["max_num_timeout"]
        added = resources.complete(trainer, settings, max(map(SweepMember.host_memory, members)))
        parameters = jobs.slurm_parameters(members[0].config, settings, added)
        setup = batch_script.before_srun([member.config for member in members], settings, code)
        parameters.update(slurm_setup=setup, slurm_teardown=batch_script.AFTER_SRUN)
        slurm.forget_enclosing_job()
    else:
        parameters = jobs.local_parameters(trainer, settings)
        os.environ.update(PYTHONPATH=snapshot.search_path(code), PYTHONSAFEPATH="1")
    executor.update_parameters(**parameters)
    configs = [to_yaml(member.config) for member in members]
    try:
        if cluster == "slurm":
            with redirect_stderr(io.StringIO()):  # submitit prints a refusal, and raises it too
                submitted = executor.map_array(run_rank, configs)
        else:
            numbers = []
            for member in members:
                member.reserved_port = ports.reserve()
                numbers.append(member.reserved_port.getsockname()[1])
            submitted = executor.map_array(run_local_task, configs, numbers)
    except submitit.core.utils.FailedJobError as error:
        raise jobs.refusal(str(error).strip(), settings) from None
    for member, job, text in zip(members, submitted, configs, strict=True):
        log_dirs.remember(member.config.log_dir)
        if cluster == "slurm":
            member.run.record_submission(job.job_id)
            store_launcher(member.run, member.settings)
            if not member.run.has_work():  # for `baton resume`, if the job never begins
                store_config(member.config, text)
        print(f"Submitted job {job.job_id}: {member.run}", flush=True)
    whose = "Its log" if len(submitted) == 1 else f"Each has a log like job {submitted[0].job_id}'s"
    log.info("%s: %s", whose, as_typed(submitted[0].paths.stdout))
    return list(submitted)


def _follow(runs: Sequence[Run], local_jobs: Sequence[Any]) -> list[Summary]:
    """Report each change of state until no job is left, then show the results."""
    reported: dict[Run, str] = {}
    pause = 0.5
    while True:
        alive = any(job.state == "RUNNING" for job in local_jobs)
        queue = slurm.queue(filter(None, map(job_of, runs)))  # None: SLURM did not answer
        results = [summarise(run, queue or {}) for run in runs]
        if queue == {} and not alive and not any(lock.is_held(run.path) for run in runs):
            show_runs(results)
            return results
        for run, result in zip(runs, results, strict=True):
            news = result["state"] + (f" ({result['cause']})" if result["cause"] else "")
            if result["state"] in ("queued", "running") and reported.get(run) != news:
                log.info("%s is %s, at step %d.", run, news, result["step"])
                reported[run] = news
        time.sleep(pause)
        pause = min(_LONGEST_PAUSE, pause * 1.03)
