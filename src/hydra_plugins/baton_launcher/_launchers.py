"""The stock launchers, made to check every member first and to leave the rest to Baton."""

from collections.abc import Sequence
from typing import Any

from hydra._internal.core_plugins.basic_launcher import BasicLauncher
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn, JobStatus
from hydra_plugins.hydra_submitit_launcher.submitit_launcher import LocalLauncher, SlurmLauncher

from baton.errors import BatonError
from baton.launch import sweep
from baton.launch.resolve import launcher_settings, resolve
from baton.resilience import signals
from baton.runs.status import Summary

Overrides = Sequence[Sequence[str]]


def _members(launcher: Any, job_overrides: Overrides) -> list[sweep.Member]:
    members = []
    for overrides in job_overrides:
        loader = launcher.hydra_context.config_loader
        composed = loader.load_sweep_config(launcher.config, list(overrides))
        HydraConfig.instance().set_config(composed)
        members.append(sweep.Member(resolve(composed), launcher_settings(composed)))
    return members


class Basic(BasicLauncher):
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
    if not launcher.task_function.trains:  # `baton prepare` and `baton plan` never submit
        here = BasicLauncher()
        here.setup(
            hydra_context=launcher.hydra_context,
            task_function=launcher.task_function,
            config=launcher.config,
        )
        return here.launch(job_overrides, initial_job_idx)
    members = _members(launcher, job_overrides)
    signals.release()
    results = sweep.submit(members, launcher._EXECUTOR, launcher.config.hydra.sweep.dir)
    return list(map(_job_return, job_overrides, results))


def _job_return(overrides: Sequence[str], result: Summary | None) -> JobReturn:
    returned = JobReturn(overrides=list(overrides), status=JobStatus.COMPLETED)
    returned.return_value = result and result["val_loss"]
    if result and result["state"] != "finished":
        returned.status = JobStatus.FAILED
        returned.return_value = BatonError(f"{result['run_dir']} did not finish: {result['cause']}")
    return returned


class Slurm(SlurmLauncher):  # type: ignore[misc]
    launch = _submit


class Local(LocalLauncher):  # type: ignore[misc]
    launch = _submit
