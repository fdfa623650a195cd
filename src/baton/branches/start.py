"""Giving a new branch all that it needs of its parent, which is only read."""

import json
import logging
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from baton.branches import lineage
from baton.branches.lineage import Lineage
from baton.branches.parent import Parent
from baton.config.schema import Config
from baton.errors import InputError
from baton.runs import attempts, checkpoint_store, metrics
from baton.runs.checkers import Checkers
from baton.runs.checkpoints import Checkpoint, saved_steps
from baton.runs.directory import Run
from baton.runs.migrations import release_1
from baton.runs.stored_config import store_config
from baton.storage.atomic import point_link, write_text

log = logging.getLogger(__name__)

# For each step that is to be replayed, the digest and the loss that the parent logged.
_TO_REPLAY = "replay.json"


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
        sizes = release_1.event_sizes(parent.events, checkpoint.progress())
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
