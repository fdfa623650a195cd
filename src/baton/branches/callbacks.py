"""A branch's two callbacks: one checks the replay, and one applies the changed settings."""

import warnings
from itertools import pairwise
from typing import Any

from lightning.pytorch import Callback
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from baton.config.schema import Config
from baton.data.batches import Batch
from baton.errors import BatonError, InputError
from baton.training.module import GPTModule
from baton.training.optim.optimizers import (
    build_optimizer,
    build_scheduler,
    lr_factor,
    with_scaled_rates,
)
from baton.training.startup import Startup


class ReplayCheck(Callback):
    """Compares each replayed step with the batch digest and the loss that the parent logged.

    Another batch is an error. Another loss gets one warning, since other devices round otherwise.
    """

    def __init__(self, logged: dict[int, list[str]]) -> None:
        self._digests = {step: digest for step, (digest, _) in logged.items()}
        self._losses = {step: loss for step, (_, loss) in logged.items()}
        self._has_warned = False

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        step = trainer.progress.step
        expected = self._digests.get(step)
        if expected and isinstance(batch, Batch) and batch.digest != expected:
            raise BatonError(
                f"The replay has left the parent's path: step {step}'s batch has the digest "
                f"{batch.digest}, and the parent's had {expected}. The data is not the same."
            )

    def on_train_batch_end(self, trainer: Any, *args: Any) -> None:
        if self._has_warned or not trainer.is_global_zero:
            return
        step = trainer.progress.step
        expected = self._losses.get(step)
        loss = trainer.progress.pending_metrics.get("train/loss")
        if expected and loss is not None and str(loss) != expected:
            self._has_warned = True
            trainer.attempt.note_change(
                f"The replay is not the parent's bit for bit: step {step} has the loss {loss}, "
                f"and had {expected}. The devices, ranks, code or first weights differ."
            )


class BranchPoint(Callback):
    """Applies a branch's changes to the state that is loaded from its parent's checkpoint.

    The checkpoint on disk stays as it is, because the parent shares its files.
    """

    def __init__(self, startup: Startup) -> None:
        self._startup = startup
        self._configs = [*startup.earlier, startup.config]
        self._changes_loss = self._configs[0].loss != self._configs[-1].loss

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        if self._changes_loss:  # a strict load would fail before the clearer refusal below
            module.strict_loading = False

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        names = [*checkpoint["state_dict"], *module.state_dict()]
        if self._changes_loss and any(name.startswith("own_loss.") for name in names):
            raise InputError("A branch cannot change a loss that has buffers, or change to one.")
        if self._startup.moved_to:
            trainer.datamodule.position = self._startup.moved_to.data.position
        if self._startup.validates_anew:
            trainer.progress.best_val_loss = None
            trainer.progress.best_step = None
        if isinstance(module, GPTModule):
            for old, new in pairwise(self._configs):
                _retune(checkpoint, module, old, new, trainer.progress.step)


def _retune(
    checkpoint: dict[str, Any], module: GPTModule, old: Config, new: Config, step: int
) -> None:
    """Write the new rates and schedule into `checkpoint`, which would bring the old ones back."""
    begins_cooldown = bool(new.branch.cooldown) and new.branch != old.branch
    changes_schedule = old.scheduler != new.scheduler
    old_settings = with_scaled_rates(old)
    new_settings = with_scaled_rates(new)
    if not (begins_cooldown or changes_schedule or old_settings != new_settings):
        return

    # Two fresh optimizers show how the settings of each parameter group change.
    vocab_size = new.model.vocab_size or 0
    old_optimizer = build_optimizer(module.model, old_settings, vocab_size)
    new_optimizer = build_optimizer(module.model, new_settings, vocab_size)
    saved_groups = checkpoint["optimizer_states"][0]["param_groups"]
    for saved, was, now in zip(
        saved_groups, old_optimizer.param_groups, new_optimizer.param_groups, strict=False
    ):
        scale = now["lr"] / was["lr"] if was["lr"] else 1
        peak = saved.get("initial_lr", was["lr"])
        is_configured_peak = peak in (was["lr"], now["lr"])
        if is_configured_peak or (changes_schedule and not begins_cooldown):
            peak = now["lr"]
        else:  # an ancestor's cooldown decays from the rate that it began at
            peak *= scale
        if old.scheduler.node:
            reached = saved["lr"] * scale
        else:
            reached = peak * lr_factor(old.scheduler, step, old.trainer.max_steps)

        changed = {k: value for k, value in now.items() if k != "params" and value != was.get(k)}
        saved.update(changed)
        saved["lr"] = reached
        saved["initial_lr"] = reached if begins_cooldown else peak
        if "momentum_warmup" in changed:  # the new warm-up counts from the run's first step
            saved["steps"] = step

    if new.scheduler.node:
        state = _step_users_scheduler(new_optimizer, new, step, saved_groups)
    else:  # `Schedule` computes the rates anew when it loads a `max_steps` that is not its own
        state = {"last_epoch": step, "max_steps": "changed"}
    checkpoint["lr_schedulers"] = [state]


def _step_users_scheduler(
    optimizer: Optimizer, config: Config, step: int, saved_groups: list[dict[str, Any]]
) -> Any:
    """Return the state that a user's scheduler would have at `step`, and put its rates in place."""
    scheduler = build_scheduler(optimizer, config.scheduler, config.trainer.max_steps)
    if isinstance(scheduler, ReduceLROnPlateau):  # it needs losses, so it keeps the current rate
        return scheduler.state_dict()
    with warnings.catch_warnings(action="ignore"):  # torch warns that the optimizer has not stepped
        for _ in range(step):
            scheduler.step()
    for saved, group in zip(saved_groups, optimizer.param_groups, strict=False):
        saved.update({key: value for key, value in group.items() if key != "params"})
    return scheduler.state_dict()
