"""A run as the parent of a branch, and the steps at which it can be left."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from baton.branches import lineage
from baton.branches.lineage import Stage
from baton.config import identity
from baton.config.schema import BranchConfig, Config
from baton.errors import InputError
from baton.runs import metrics
from baton.runs.checkpoints import saved_steps
from baton.runs.directory import Run
from baton.runs.stored_config import config_of_run


@dataclass(frozen=True)
class Parent:
    run: Run
    config: Config
    stages: list[Stage]

    @classmethod
    def of(cls, run: Run) -> "Parent":
        config = config_of_run(run)
        if not config.datamodule.node:
            config.datamodule.order = config.datamodule.order or 1  # release 1 stored none
        return cls(run, config, lineage.stages_of(run, config))

    def config_after(self, step: int) -> Config:
        """That of its next step. A later extension counts too, if it left the rates alone."""
        later = [stage.config for stage in self.stages if stage.reaches(step + 1)]
        config, schedule = later[0], later[0].scheduler
        if schedule.node or schedule.name == "constant":
            return [each for each in later if each.branch == config.branch][-1]
        return config

    def stages_until(self, step: int) -> list[Stage]:
        """With the one that begins after that step, if it is a branch: that may skip batches."""
        stages: list[Stage] = []
        for stage in self.stages:
            is_over = stages and stages[-1].last_step == step
            if is_over and stage.config.branch == stages[-1].config.branch:
                continue  # an extension
            if is_over and stage.config.branch.step != step:
                break
            stages.append(replace(stage, last_step=min(step, stage.last_step or step)))
        return stages


def refuse_a_checkpoint(run: Run) -> None:
    """For the commands that take a run's directory."""
    path = run.path.resolve() if run.path.name.startswith(("hpc_ckpt_", "latest")) else run.path
    if path.parent.name == "checkpoints" and not run.has_work():
        whole, step = Run(path.parents[1]), path.name.removeprefix("step_")
        raise InputError(
            f"{run} is a checkpoint. Give its run's directory, {whole}.\n"
            f"  To go on from that step in a new run: baton branch {whole} branch.step={step}"
        )


def check_step(parent: Parent, config: Config) -> None:
    step, limits = config.branch.step or 0, config.trainer
    if step > (furthest := lineage.furthest_step(parent.run)):
        raise InputError(f"branch.step={step}, but {parent.run} has made only {furthest} steps.")
    if limits.max_steps and limits.max_steps < step:
        raise InputError(f"trainer.max_steps={limits.max_steps} comes before branch.step={step}.")
    rows = [row for row in metrics.read_rows(parent.run.metrics) if int(row["step"]) <= step]
    if rows and limits.max_epochs and limits.max_epochs <= int(rows[-1]["epoch"]):
        raise InputError(f"trainer.max_epochs={limits.max_epochs} ends before branch.step={step}.")
    if min(saved_steps(parent.run.checkpoints), default=step + 1) > step:
        require_first_weights(parent.stages[0])
    ends, is_early = step == limits.max_steps, False
    with suppress(OSError, ValueError, KeyError):
        progress = saved_steps(parent.run.checkpoints)[step].progress()
        ends, is_early = (
            progress.at_end(limits.max_steps, limits.max_epochs),
            progress.stopped_early,
        )
    base = replace(parent.config_after(step), branch=BranchConfig(step=step))
    if ends and (is_early or identity.changes(base, config).keys() - {*identity.LENGTH_KEYS}):
        remedy = "Add branch.cooldown=0.2, or a larger trainer.max_steps or trainer.max_epochs."
        raise InputError(
            f"The branch would end at step {step}, with no step of its own. "
            + ("A callback stopped the run there: take an earlier step." if is_early else remedy)
        )


def require_first_weights(stage: Stage) -> None:
    """For a replay from the start."""
    path = Path(stage.first_weights or stage.config.init_from or "")
    if path.is_absolute() and not path.exists():
        raise InputError(
            f"With no checkpoint to start from, the replay needs the weights that the run began "
            f"with, and {path} is gone. Branch at or after a step that the run has saved."
        )
