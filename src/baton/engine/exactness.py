"""What a run holds that a resume could not bring back, found before it matters."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import Callback
from lightning.pytorch import callbacks as stock
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader

from baton.engine.loaders.iterated import Combined, Iterated
from baton.engine.unsaved import UnsavedAttributes
from baton.errors import InputError

if TYPE_CHECKING:
    from baton.engine.trainer import Trainer


_TUNES = "it runs the loop itself, and rewinds it. Tune first, with Lightning's Trainer"
REFUSED_CALLBACKS: dict[type[Callback], str] = {
    stock.BatchSizeFinder: _TUNES,
    stock.LearningRateFinder: _TUNES,
    stock.ModelPruning: "it renames the weights in mid-run, so a resume could not load them",
    stock.SpikeDetection: "its own load_state_dict fails in Lightning 2.6, so no run could resume",
    stock.StochasticWeightAveraging: "it swaps the scheduler and adds an epoch in mid-run, which "
    "a resume would not repeat. Use WeightAveraging",
}
_VALIDATION_HOOKS = ("start", "epoch_start", "batch_start", "batch_end")
_ONLY_WATCH = (stock.ProgressBar, stock.Timer, stock.ModelCheckpoint, stock.LearningRateMonitor)


def refuse_callbacks(callbacks: list[Any]) -> None:
    """`callbacks` may be classes or instances."""
    for kind in (each if isinstance(each, type) else type(each) for each in callbacks):
        for refused, reason in REFUSED_CALLBACKS.items():
            if issubclass(kind, refused):
                raise InputError(f"{kind.__name__} is refused, because {reason}.")


def start_may_reset_state(trainer: "Trainer") -> bool:
    """Whether a hook may have changed what was restored, or DDP, which copies rank 0's."""
    hooks = ("on_fit_start", "on_train_start", "on_train_epoch_start")
    return isinstance(trainer.strategy, DDPStrategy) or any(
        _overrides(owner, hooks) for owner in _owners_of_hooks(trainer)
    )


def validation_can_restart(trainer: "Trainer") -> bool:
    """Whether a validation that is cut short leaves no trace, such as weights swapped out."""
    hooks = tuple(f"on_validation_{name}" for name in _VALIDATION_HOOKS)
    is_declared = getattr(trainer.lightning_module, "validation_can_restart", False)
    return is_declared and not any(_overrides(it, hooks) for it in _owners_of_hooks(trainer))


def caveats(trainer: "Trainer") -> Iterator[str]:
    """A sentence for each thing that may make a resumed run differ."""
    yield from _loader_caveats(trainer)
    for name in UnsavedAttributes(trainer).generators():
        yield (
            f"{name} is a random generator that no checkpoint holds. Save its state, or draw from "
            "the global generators."
        )
    if any(timer.time_remaining() for timer in _of_kind(trainer, stock.Timer)):
        yield "max_time and Timer end the run by the clock, and so at another step each time."
    if trainer._val_check_time_interval is not None:  # type: ignore[attr-defined]
        yield "val_check_interval goes by the clock, so validation comes at other steps each time."
    if trainer.reload_dataloaders_every_n_epochs > 1:  # type: ignore[attr-defined]
        yield "A resume reloads the loaders, whatever reload_dataloaders_every_n_epochs says."
    is_settled = trainer.allows_varying_kernels or torch.are_deterministic_algorithms_enabled()
    if trainer.strategy.root_device.type == "cuda" and not is_settled:
        yield "Some GPU kernels add in a varying order. Trainer(deterministic=True) bans them."


def _loader_caveats(trainer: "Trainer") -> Iterator[str]:
    feed = trainer.fit_loop.feed
    if not isinstance(feed.reader, Iterated):
        return
    members = feed.combined_loader.flattened
    workers = [each for each in members if isinstance(each, DataLoader) and each.num_workers]
    datamodule = trainer.datamodule  # type: ignore[attr-defined]
    if hasattr(feed.loader, "state_dict"):
        if workers:
            yield "The loader's state_dict may lack its workers' random state, as torchdata's does."
        if trainer.limit_train_batches != 1.0:
            yield "limit_train_batches leaves the loader's state in mid-epoch at an epoch's end."
        return
    if isinstance(feed.loader, Combined) or workers or not (datamodule and datamodule.state_dict()):
        yield (
            "The training loader is not one map-style DataLoader, and has no state_dict. A resume "
            "reads its epoch again up to the stop, which is exact only if an epoch's batches "
            "follow from the global random generators alone."
        )
    if any(loader.persistent_workers for loader in workers):
        yield "Such a loader's persistent workers keep their random state from epoch to epoch."


def _owners_of_hooks(trainer: "Trainer") -> list[Any]:
    watching = _of_kind(trainer, _ONLY_WATCH)
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    return [trainer.lightning_module, *(each for each in callbacks if each not in watching)]


def _of_kind(trainer: "Trainer", kind: Any) -> list[Any]:
    return [each for each in trainer.callbacks if isinstance(each, kind)]  # type: ignore[attr-defined]


def _overrides(owner: Any, hooks: tuple[str, ...]) -> bool:
    """Whether any of the hooks is neither a base class's empty one nor Baton's own."""
    homes = (getattr(getattr(owner, hook, None), "__module__", "torch.") for hook in hooks)
    bases = ("baton.", "torch.", "lightning.pytorch.core.", "lightning.pytorch.callbacks.callback")
    return any(not (home or "").startswith(bases) for home in homes)
