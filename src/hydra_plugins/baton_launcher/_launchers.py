"""The stock launchers, made to check every member first and to leave the rest to Baton."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra._internal.core_plugins.basic_launcher import BasicLauncher
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn, JobStatus
from hydra_plugins.hydra_submitit_launcher.submitit_launcher import LocalLauncher, SlurmLauncher
from omegaconf import read_write

from baton.cluster.submit import sweep
from baton.config.hydra.composition import as_written
from baton.config.hydra.members import compose_members
from baton.config.schema import Config
from baton.engine import signals
from baton.errors import BatonError, InputError
from baton.launch import streams
from baton.launch.resolve import launcher_settings, resolve
from baton.runs.status import Summary

log = logging.getLogger(__name__)

Overrides = Sequence[Sequence[str]]


class _ChecksFolders:
    """Says so where Hydra's keys for a sweep's folders do not place the runs."""

    def setup(self, *, config: Any, **more: Any) -> None:
        super().setup(config=config, **more)  # type: ignore[misc]
        self.checks_members = more["task_function"].trains
        keys, advice = config.hydra.sweep, "log_dir= moves the runs, and run_dir= names each."
        if config.hydra.job.chdir and isinstance(self, BasicLauncher):
            log.warning("With hydra.job.chdir, the same command will not resume. %s", advice)
        elif not as_written(config, "run_dir"):
            if as_written(keys, "subdir") != ".":
                log.warning("hydra.sweep.subdir does not name Baton's runs. %s", advice)
            elif "${baton.log_dir:" not in as_written(keys, "dir"):
                log.info("hydra.sweep.dir holds the jobs' logs and code, and no runs. %s", advice)
        try:
            Path(keys.dir).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            problem = f"Cannot write to {error.filename}: {error.strerror}."
            raise InputError(f"{problem} Choose another log_dir= or hydra.sweep.dir=.") from None


def _members(launcher: Any, job_overrides: Overrides) -> list[sweep.SweepMember]:
    members = _compose(launcher, job_overrides)
    if not _share_a_run(members):
        return members
    # If `hydra.run.dir` is the cause, it was meant for single runs, as it is under plain Hydra.
    with read_write(launcher.config.hydra):
        launcher.config.hydra.overrides.hydra.append("hydra.run.dir=.")
    if _share_a_run(apart := _compose(launcher, job_overrides)):
        return members
    log.warning("hydra.run.dir is ignored, since the members of a sweep cannot share it.")
    return apart


def _share_a_run(members: list[sweep.SweepMember]) -> bool:
    return len({member.run for member in members}) < len(members)


def _compose(launcher: Any, job_overrides: Overrides) -> list[sweep.SweepMember]:
    members, loader = [], launcher.hydra_context.config_loader
    experiments: dict[str, Config] = {}
    for composed in compose_members(loader, launcher.config, job_overrides):
        # `set_config` would make a copy, which is slow.
        HydraConfig.instance().cfg = composed  # type: ignore[assignment]
        members.append(
            sweep.SweepMember(resolve(composed, experiments), launcher_settings(composed))
        )
    return members


class Basic(_ChecksFolders, BasicLauncher):
    """One member after another, in this process."""

    def launch(self, job_overrides: Overrides, initial_job_idx: int) -> Sequence[JobReturn]:
        if not self.task_function.trains:  # type: ignore[union-attr]
            return super().launch(job_overrides, initial_job_idx)
        members = _members(self, job_overrides)
        sweep.check_local(members)
        returns = super().launch(job_overrides, initial_job_idx)
        sweep.show_results(members)
        return returns


def _submit(launcher: Any, job_overrides: Overrides, initial_job_idx: int) -> Sequence[JobReturn]:
    if launcher.task_function.prepares and launcher._EXECUTOR == "slurm":
        from baton.cluster.submit import prepare_jobs

        members = _compose(launcher, job_overrides)
        prepare_jobs.submit([member.config for member in members], members[0].settings)
        return [_job_return(overrides, None) for overrides in job_overrides]
    if not launcher.task_function.trains:  # such as `baton plan`
        here = BasicLauncher()
        here.setup(
            hydra_context=launcher.hydra_context,
            task_function=launcher.task_function,
            config=launcher.config,
        )
        return here.launch(job_overrides, initial_job_idx)
    members = _members(launcher, job_overrides)
    signals.release()
    streams.forgive_stdout()
    results = sweep.submit(members, launcher._EXECUTOR, launcher.config.hydra.sweep.dir)
    return list(map(_job_return, job_overrides, results))


def _job_return(overrides: Sequence[str], result: Summary | None) -> JobReturn:
    returned = JobReturn(overrides=list(overrides), status=JobStatus.COMPLETED)
    returned.return_value = result and result["val_loss"]
    if result and result["state"] != "finished":
        returned.status = JobStatus.FAILED
        returned.return_value = BatonError(f"{result['run_dir']} did not finish: {result['cause']}")
    return returned


class Slurm(_ChecksFolders, SlurmLauncher):  # type: ignore[misc]
    launch = _submit


class Local(_ChecksFolders, LocalLauncher):  # type: ignore[misc]
    launch = _submit
