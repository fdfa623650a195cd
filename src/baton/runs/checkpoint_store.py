"""A run's checkpoints as a set: which one to resume, which to keep, and the links to them.

Only the process that holds the run's lock changes anything. Each survives a kill at any line.
"""

import logging
import shutil
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from baton.runs.checkers import ALONE, Checkers
from baton.runs.checkpoints import Checkpoint, newest_whole, saved_steps
from baton.storage.atomic import point_link, sync

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Keep:
    """Which checkpoints outlive a newer one."""

    last: int
    every_n_steps: int | None
    epochs: bool
    best: bool


def staging_path(target: Path) -> Path:
    """Beside the target, so that the rename never crosses filesystems."""
    return target.with_name(f".{target.name}.tmp")


def commit(target: Path) -> None:
    """Rename the staged folder into place."""
    # A folder cannot be renamed over another. `recover` undoes a kill between the two renames.
    replaced = target.with_name(f".{target.name}.old")
    if target.exists():
        target.rename(replaced)
    staging_path(target).rename(target)
    sync(target.parent)
    if replaced.exists():
        _delete(replaced)


def publish(checkpoint: Checkpoint, keep: Keep) -> None:
    """Point the links at a checkpoint that was just committed, then prune the older ones."""
    folder = checkpoint.path.parent
    point_link(folder / "latest", checkpoint.path)
    sync(folder)
    best_step = checkpoint.progress().best_step
    saved = saved_steps(folder)
    doomed = [
        old
        for step, old in list(saved.items())[keep.last :]
        if not (keep.every_n_steps and step % keep.every_n_steps == 0)
        and not (keep.best and step == best_step)
        and not (keep.epochs and _epoch_of(old)[1])
    ]
    _relink(folder, [kept for kept in saved.values() if kept not in doomed])
    for old in doomed:
        _delete(old.path)


def recover(folder: Path, checkers: Checkers = ALONE) -> Checkpoint | None:
    """Clear up after the last attempt, and return the checkpoint to resume from."""
    checkers.on_rank_zero(lambda: _clear_up(folder))
    checkpoint, passed_over = newest_whole(folder, checkers)
    checkers.on_rank_zero(lambda: _go_back_to(folder, checkpoint, passed_over))
    return checkpoint


def _clear_up(folder: Path) -> None:
    for replaced in folder.glob(".step_*.old"):
        target = folder / replaced.name[1:].removesuffix(".old")
        if target.exists():
            _delete(replaced)
        else:
            replaced.rename(target)
    for leftover in folder.glob(".*.tmp"):
        if leftover.is_symlink():
            leftover.unlink()
        else:
            shutil.rmtree(leftover, ignore_errors=True)


def _go_back_to(folder: Path, checkpoint: Checkpoint | None, passed_over: list[str]) -> None:
    for problem in passed_over:
        log.warning("Passed over %s.", problem)
    if checkpoint:
        # Later steps will be done again. Until then they must not count as the newest.
        for step, later in saved_steps(folder).items():
            if step > checkpoint.progress().step:
                aside = folder / f"unused_{step}_{uuid.uuid4().hex[:6]}"
                later.path.rename(aside)
                log.warning("Moved %s to %s, which you may delete.", later.path.name, aside)
        point_link(folder / "latest", checkpoint.path)
    _relink(folder, list(saved_steps(folder).values()))


def _relink(folder: Path, newest_first: list[Checkpoint]) -> None:
    """Keep one `hpc_ckpt_<epoch>.ckpt` for each epoch that still has a checkpoint."""
    links: dict[Path, Path] = {}
    for checkpoint in newest_first:
        if (epoch := _epoch_of(checkpoint)[0]) is not None:
            links.setdefault(folder.parent / f"hpc_ckpt_{epoch}.ckpt", checkpoint.entry)
    for link, target in links.items():
        point_link(link, target)
    for link in folder.parent.glob("hpc_ckpt_*.ckpt"):
        if link not in links and link.is_symlink():
            link.unlink()


def _epoch_of(checkpoint: Checkpoint) -> tuple[int | None, bool]:
    """Its epoch, and whether it ends it. An old checkpoint's damage must not stop the run."""
    with suppress(OSError, ValueError, TypeError):
        progress = checkpoint.progress()
        return progress.epoch, progress.ends_epoch
    return None, False


def _delete(path: Path) -> None:
    """Renamed first, so that a half-deleted folder never looks like a checkpoint."""
    shutil.rmtree(path.rename(path.with_name(f".{uuid.uuid4().hex}.tmp")), ignore_errors=True)
