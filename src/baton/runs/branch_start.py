"""Giving a new branch all that it needs of its parent, which is only read."""

import json
import logging
import os
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from baton.config import identity
from baton.config.schema import BranchConfig, Config
from baton.errors import InputError
from baton.runs import attempts, checkpoint_store, lineage, metrics
from baton.runs.atomic import point_link, write_text
from baton.runs.checkers import Checkers
from baton.runs.checkpoints import Checkpoint, saved_steps
from baton.runs.directory import Run
from baton.runs.lineage import Lineage, Stage
from baton.runs.stored_config import config_of_run, store_config

log = logging.getLogger(__name__)

# For each step that is to be replayed, the digest and the loss that the parent logged.
_TO_REPLAY = "replay.json"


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


def start_branch(config: Config, checkers: Checkers) -> None:
    """Fill the branch's folder, unless that is done. The caller holds its lock."""
    run, step = Run.of(config), config.branch.step
    if not step or max(saved_steps(run.checkpoints), default=0) > step:
        return
    if (begun := lineage.read(run)) and begun.stages[-1].last_step == step:
        return
    parent = Parent.of(Run(Path(str(config.branch.parent))))
    record = Lineage(
        parent.stages_until(step),
        parent.config,
        parent.config_after(step),
        parent.run.last_hardware(),
    )
    store_config(config)
    _take_over(parent.run, run, step, checkers)
    run.record_origin(str(parent.run.path), step)
    _settle_if_finished(run, config)
    lineage.write(run, record)  # last, so that an interrupted start is done again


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


def logged_by_parent(run: Run) -> dict[int, list[str]]:
    try:
        return {int(k): v for k, v in json.loads((run.path / _TO_REPLAY).read_bytes()).items()}
    except (OSError, ValueError, AttributeError):
        log.warning("%s/%s is missing or damaged, so the replay is not checked.", run, _TO_REPLAY)
        return {}


def _take_over(parent: Run, run: Run, step: int, checkers: Checkers) -> None:
    earlier_try = [each.path for each in saved_steps(run.checkpoints).values()]
    for folder in (*earlier_try, *run.checkpoints.glob(".step_*.tmp"), run.events):
        shutil.rmtree(folder, ignore_errors=True)
    for file in (run.metrics, run.checkpoints / "latest"):
        file.unlink(missing_ok=True)
    checkpoint = _share_checkpoint(parent, run, step, checkers)
    rows = [row for row in metrics.read_rows(parent.metrics) if int(row["step"]) <= step]
    done = checkpoint.progress().logged_step if checkpoint else 0
    later = (row for row in rows if int(row["step"]) > done)
    expected = {row["step"]: [row.get("batch_digest"), row.get("train/loss")] for row in later}
    write_text(run.path / _TO_REPLAY, json.dumps(expected))
    if checkpoint:
        metrics.write_rows(run.metrics, [row for row in rows if int(row["step"]) <= done])
        sizes = checkpoint.progress().event_sizes
        sizes = metrics.event_sizes_at(parent.events, done) if sizes is None else sizes
        metrics.copy_curves(parent.events, run.events, sizes)
    with suppress(FileNotFoundError):  # so that a change to the user's code since then is noticed
        shutil.copyfile(parent.path / "versions.json", run.path / "versions.json")


def _share_checkpoint(parent: Run, run: Run, step: int, checkers: Checkers) -> Checkpoint | None:
    """The nearest whole one. The copy is checked, since a live parent may prune its own."""
    for saved, theirs in saved_steps(parent.checkpoints).items():
        if saved > step:
            continue
        ours = Checkpoint(run.checkpoints / theirs.path.name)
        staged = Checkpoint(checkpoint_store.staging_path(ours.path))
        try:
            shutil.copytree(theirs.path, staged.path, copy_function=_link_or_copy)
        except OSError as error:
            shutil.rmtree(staged.path, ignore_errors=True)
            if theirs.path.exists():
                raise InputError(f"Could not copy {theirs.path} to {run}: {error}") from None
            continue
        if not staged.verify(checkers):
            checkpoint_store.commit(ours.path)
            point_link(run.checkpoints / "latest", ours.path)
            return ours
        shutil.rmtree(staged.path)
    return None


def _link_or_copy(source: str, target: str) -> None:
    """A checkpoint's files are never written again, so two runs can share them."""
    try:
        os.link(source, target)
    except OSError:  # another filesystem, or another user's file
        shutil.copyfile(source, target)


def _settle_if_finished(run: Run, config: Config) -> None:
    """A branch that only keeps a saved step never trains, and has to be listed all the same."""
    limits = config.trainer.max_steps, config.trainer.max_epochs
    for step, checkpoint in saved_steps(run.checkpoints).items():
        if (progress := checkpoint.progress()).finished(*limits):
            record = attempts.Attempt(1, time.time(), cause=attempts.FINISHED, max_steps=limits[0])
            record.start_step = record.step = record.saved_step = step
            record.val_loss = progress.val_loss
            run.history.write(record)
