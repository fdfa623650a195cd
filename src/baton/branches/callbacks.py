"""A branch's two callbacks: one checks the replay, and one takes up the changed settings."""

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
    """Holds each replayed step against the parent's row of metrics."""

    def __init__(self, logged: dict[int, list[str]]) -> None:
        self._logged, self._has_warned = logged, False

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        digest, _ = self._logged.get(step := trainer.progress.step, ("", ""))
        if digest and isinstance(batch, Batch) and digest != batch.digest:
            raise BatonError(
                f"The replay has left the parent's path: step {step}'s batch has the digest "
                f"{batch.digest}, and the parent's had {digest}. The data is not the same."
            )

    def on_train_batch_end(self, trainer: Any, *args: Any) -> None:
        _, theirs = self._logged.get(step := trainer.progress.step, ("", ""))
        ours = trainer.progress.pending_metrics.get("train/loss")
        if trainer.is_global_zero and theirs and ours is not None and not self._has_warned:
            self._has_warned = str(ours) != theirs
            if self._has_warned:
                trainer.attempt.note_change(
                    f"The replay is not the parent's bit for bit: step {step} has the loss {ours}, "
                    f"and had {theirs}. The devices, ranks, code or first weights differ."
                )


class BranchPoint(Callback):
    """Edits what was loaded from the parent's checkpoint, which itself stays as it is."""

    def __init__(self, startup: Startup) -> None:
        self._startup, self._configs = startup, [*startup.earlier, startup.config]

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        if self._changes_loss:  # so that the refusal below comes first
            module.strict_loading = False

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        startup, progress = self._startup, trainer.progress
        names = [*checkpoint["state_dict"], *module.state_dict()]
        if self._changes_loss and any(name.startswith("own_loss.") for name in names):
            raise InputError("A branch cannot change a loss that has buffers, or change to one.")
        if startup.moved_to:
            trainer.datamodule.position = startup.moved_to.more["position"]
        if startup.validates_anew:
            progress.best_val_loss = progress.best_step = None
        for old, new in pairwise(self._configs) if isinstance(module, GPTModule) else ():
            _retune(checkpoint, module, old, new, progress.step)

    @property
    def _changes_loss(self) -> bool:
        return self._configs[0].loss != self._configs[-1].loss


def _retune(
    checkpoint: dict[str, Any], module: GPTModule, old: Config, new: Config, step: int
) -> None:
    """A loaded optimizer would bring its old rates, and a scheduler its old arguments."""
    cools = bool(new.branch.cooldown) and new.branch != old.branch
    settings = with_scaled_rates(old), with_scaled_rates(new)
    if not cools and (settings[0], old.scheduler) == (settings[1], new.scheduler):
        return
    size, groups = new.model.vocab_size or 0, checkpoint["optimizer_states"][0]["param_groups"]
    before, after = (build_optimizer(module.model, each, size) for each in settings)
    reached = []
    for group, was, now in zip(groups, before.param_groups, after.param_groups, strict=False):
        changed = {k: v for k, v in now.items() if k != "params" and v != was.get(k)}
        scale, peak = now["lr"] / was["lr"] if was["lr"] else 1, group.get("initial_lr", was["lr"])
        # In a cooldown the peak is the rate at which that began. Format 1 gives the new one.
        is_reset = peak in (was["lr"], now["lr"]) or (old.scheduler != new.scheduler and not cools)
        group["initial_lr"] = now["lr"] if is_reset else peak * scale
        if old.scheduler.node:
            reached.append(group["lr"] * scale)
        else:
            reached.append(
                group["initial_lr"] * lr_factor(old.scheduler, step, old.trainer.max_steps)
            )
        group.update(changed | {"lr": reached[-1]})
        if "momentum_warmup" in changed:  # an older checkpoint has not counted its steps
            group["steps"] = step
        if cools:
            group["initial_lr"] = reached[-1]
    state: Any = {"last_epoch": step, "max_steps": "changed"}  # `Schedule` then sets the rates anew
    if new.scheduler.node:
        state = _own_schedule(after, new, step, groups)
    checkpoint["lr_schedulers"] = [state]


def _own_schedule(optimizer: Optimizer, config: Config, step: int, groups: list[Any]) -> Any:
    """The state of a user's scheduler, and its rates in `groups`, had it run from the start."""
    scheduler = build_scheduler(optimizer, config.scheduler, config.trainer.max_steps)
    if not isinstance(scheduler, ReduceLROnPlateau):  # which goes on from the rate as it is
        with warnings.catch_warnings(action="ignore"):  # that the optimizer has not stepped
            for _ in range(step):
                scheduler.step()
        for group, now in zip(groups, optimizer.param_groups, strict=False):
            group.update({name: value for name, value in now.items() if name != "params"})
    return scheduler.state_dict()
