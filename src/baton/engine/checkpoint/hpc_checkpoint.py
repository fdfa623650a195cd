"""The callback that says when a run is saved, and which of its checkpoints stay."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from baton.errors import InputError
from baton.runs import checkpoint_store
from baton.runs.checkpoints import Checkpoint, Progress, saved_steps

log = logging.getLogger(__name__)


class HpcCheckpoint(ModelCheckpoint):
    """Writes `checkpoints/step_<N>` in `default_root_dir`, and links `hpc_ckpt_<epoch>.ckpt` to it.

    A run is saved at these intervals, at a stop and at its end. With a `monitor` it is also saved
    at each new best, which is kept. `describe` may add files to each checkpoint's folder, and
    `sharded` stores the weights so that any number of ranks can each read their own part.
    """

    def __init__(
        self,
        *,
        monitor: str | None = None,
        mode: str = "min",
        every_n_train_steps: int | None = None,
        every_n_epochs: int | None = 1,
        every_n_minutes: float | None = 15.0,
        keep_last: int = 3,
        keep_every_n_steps: int | None = None,
        keep_epochs: bool = False,
        asynchronous: bool = True,
        sharded: bool = False,
        describe: Callable[[Path], None] | None = None,
    ) -> None:
        super().__init__(monitor=monitor, mode=mode)
        if keep_last < 1:
            raise InputError(f"keep_last={keep_last} must be at least 1.")
        self._every_n_train_steps, self._every_n_epochs = (
            every_n_train_steps or 0,
            every_n_epochs or 0,
        )
        self.every_n_minutes, self.asynchronous = every_n_minutes, asynchronous
        self.sharded, self.describe = sharded, describe
        self.keep = checkpoint_store.Keep(keep_last, keep_every_n_steps, keep_epochs, bool(monitor))
        self._has_warned = False

    # Lightning's hooks come inside a step, where a save could not be resumed exactly. The loop
    # asks `is_due` between two steps.
    on_train_batch_end = Callback.on_train_batch_end
    on_train_epoch_end = Callback.on_train_epoch_end
    on_validation_end = Callback.on_validation_end
    on_train_end = Callback.on_train_end
    on_exception = Callback.on_exception
    state_dict = Callback.state_dict  # it is all in `progress.json`
    load_state_dict = Callback.load_state_dict
    state_key = Callback.state_key

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not hasattr(trainer, "hpc_checkpoint"):
            raise InputError("HpcCheckpoint saves only under baton.api.Trainer.")
        self.dirpath = self.folder(trainer)

    @staticmethod
    def folder(trainer: Trainer) -> str:
        return str(Path(trainer.default_root_dir, "checkpoints").absolute())

    def is_due(self, progress: Progress) -> bool:
        steps = self._every_n_train_steps, self.keep.every_n_steps
        epochs = self._every_n_epochs, self.keep.epochs
        return (
            any(n and progress.step % n == 0 for n in steps)
            or any(n and progress.ends_epoch and progress.epochs_done % n == 0 for n in epochs)
            or (self.keep.best and progress.best_step == progress.step)
        )

    def note_score(self, progress: Progress, metrics: dict[str, Any]) -> None:
        """Follow the monitored metric, or else the validation loss, in a step's own metrics."""
        names = [self.monitor] if self.monitor else ["val/loss", "val_loss"]
        for score in [float(metrics[name]) for name in names if name in metrics][:1]:
            sign, best = 1 if self.mode == "min" else -1, progress.best_val_loss
            if abs(score) < torch.inf and (best is None or sign * score < sign * best):
                progress.best_val_loss, progress.best_step = score, progress.step

    def check_monitor(self, progress: Progress) -> None:
        """For when any metric should have been logged."""
        if self.monitor and progress.best_step is None and not self._has_warned:
            self._has_warned = True
            log.warning(
                "No best checkpoint is kept, since no finite value of %s has been logged. "
                "Check the name that you give self.log.",
                self.monitor,
            )

    def publish(self, checkpoint: Checkpoint) -> None:
        """On rank 0, perhaps in the writer's thread: move the links, and prune."""
        checkpoint_store.publish(checkpoint, self.keep)

    def point_at(self, newest: Checkpoint, progress: Progress) -> None:
        """Set the paths that Lightning's users read. The best is the newest, unless it was kept."""
        best = saved_steps(newest.path.parent).get(progress.best_step or -1)
        self.last_model_path = str(newest.entry)
        self.best_model_path = str((best or newest).entry)
        self.best_model_score = torch.tensor(progress.best_val_loss) if best else None

    def _find_last_checkpoints(self, trainer: Trainer) -> set[str]:
        """What `ckpt_path="last"` asks."""
        newest_first = saved_steps(Path(self.folder(trainer))).values()
        return {str(checkpoint.entry) for checkpoint in list(newest_first)[:1]}
