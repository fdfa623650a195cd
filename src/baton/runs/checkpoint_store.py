"""A run's checkpoints as a set: which one to resume, which to keep, and the links to them.

Only the process that holds the run's lock may call these functions. A kill at any line of them
leaves a folder that `recover` can put right.
"""

import logging
import shutil
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from baton.runs.checkpoints import Checkpoint, Progress, newest_whole, on_rank_zero, saved_steps
from baton.storage.atomic import point_link, sync

if TYPE_CHECKING:
    from baton.engine.ranks import Ranks

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Keep:
    """Which checkpoints outlive a newer one."""

    last: int
    every_n_steps: int | None
    epochs: bool
    best: bool


def staging_path(target: Path) -> Path:
    """Return where to write `target` first: beside it, so that no rename crosses filesystems."""
    return target.with_name(f".{target.name}.tmp")


def commit(target: Path) -> None:
    """Rename the folder at `staging_path(target)` into place."""
    # A folder cannot be renamed over another. `recover` undoes a kill between the two renames.
    replaced = target.with_name(f".{target.name}.old")
    if target.exists():
        target.rename(replaced)
    staging_path(target).rename(target)
    sync(target.parent)
    if replaced.exists():
        _delete(replaced)


def publish(checkpoint: Checkpoint, keep: Keep) -> None:
    """Point the links at a checkpoint that was just committed, and then prune the older ones."""
    folder = checkpoint.path.parent
    point_link(folder / "latest", checkpoint.path)
    sync(folder)
    best_step = checkpoint.progress().best_step
    saved = saved_steps(folder)
    pruned = [
        older
        for step, older in list(saved.items())[keep.last :]
        if not _is_kept(older, step, keep, best_step)
    ]
    _link_epochs(folder, [each for each in saved.values() if each not in pruned])
    for older in pruned:
        _delete(older.path)


def _is_kept(checkpoint: Checkpoint, step: int, keep: Keep, best_step: int | None) -> bool:
    if keep.every_n_steps and step % keep.every_n_steps == 0:
        return True
    if keep.best and step == best_step:
        return True
    if keep.epochs:
        progress = _progress_if_readable(checkpoint)
        return progress is not None and progress.ends_epoch
    return False


def recover(folder: Path, ranks: "Ranks | None" = None) -> Checkpoint | None:
    """Clear up after the last attempt, and return the checkpoint to resume from."""
    on_rank_zero(ranks, lambda: _clear_up(folder))
    checkpoint, passed_over = newest_whole(folder, ranks=ranks)
    on_rank_zero(ranks, lambda: _go_back_to(folder, checkpoint, passed_over))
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
        # The later steps will be trained again. Until then their folders must not count as newest.
        for step, later in saved_steps(folder).items():
            if step > checkpoint.progress().step:
                aside = folder / f"unused_{step}_{uuid.uuid4().hex[:6]}"
                later.path.rename(aside)
                log.warning("Moved %s to %s, which you may delete.", later.path.name, aside)
        point_link(folder / "latest", checkpoint.path)
    _link_epochs(folder, list(saved_steps(folder).values()))


def _link_epochs(folder: Path, newest_first: list[Checkpoint]) -> None:
    """Keep one `hpc_ckpt_<epoch>.ckpt` link for each epoch that still has a checkpoint."""
    links: dict[Path, Path] = {}
    for checkpoint in newest_first:
        progress = _progress_if_readable(checkpoint)
        if progress:
            links.setdefault(folder.parent / f"hpc_ckpt_{progress.epoch}.ckpt", checkpoint.entry)
    for link, target in links.items():
        point_link(link, target)
    for link in folder.parent.glob("hpc_ckpt_*.ckpt"):
        if link not in links and link.is_symlink():
            link.unlink()


def _progress_if_readable(checkpoint: Checkpoint) -> Progress | None:
    """Damage to an old checkpoint must not stop the run."""
    with suppress(OSError, ValueError, TypeError):
        return checkpoint.progress()
    return None


def _delete(path: Path) -> None:
    """The folder is renamed first, so that a half-deleted one never looks like a checkpoint."""
    hidden = path.rename(path.with_name(f".{uuid.uuid4().hex}.tmp"))
    shutil.rmtree(hidden, ignore_errors=True)
