"""State that a user's objects keep in plain attributes, where no checkpoint finds it."""

import inspect
import logging
import random
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from baton.engine.loaders.common import digest
from baton.runs.tensors import local

if TYPE_CHECKING:
    from baton.engine.trainer import Trainer

log = logging.getLogger(__name__)

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_SAVING_HOOKS = ("state_dict", "on_save_checkpoint", "get_extra_state")
_LIBRARIES = (
    *("baton.", "torch", "lightning", "transformers.", "datasets.", "tokenizers", "omegaconf"),
    *("numpy", "pandas", "builtins", "abc", "typing", "pathlib", "logging", "random"),
)
_ITEMS = 16  # that are looked at in a list or a dict
_DEPTH = 5

Attribute = tuple[str, Any, Any]  # its name, its value and its owner


class UnsavedAttributes:
    def __init__(self, trainer: "Trainer") -> None:
        self._trainer, self._said = trainer, set[str]()
        self._before: dict[tuple[str, int], Any] = {}
        self._known_owners = set[int]()
        self._marks()

    def generators(self) -> list[str]:
        """But for those of the samplers, which are reseeded or replayed."""
        loaders = self._trainer.fit_loop.feed.combined_loader.flattened
        handled = [getattr(loader, "generator", None) for loader in loaders]
        handled += [getattr(getattr(it, "sampler", None), "generator", None) for it in loaders]
        handled += [torch.default_generator, np.random.mtrand._rand]
        return [
            name
            for name, value, _ in self._attributes()
            if isinstance(value, _GENERATORS) and not any(value is each for each in handled)
        ]

    def forgive_numbers(self) -> None:
        """Those that the start hooks have set, they will set again."""
        numbers = {k: mark for k, mark in self._marks().items() if type(mark) in (int, float)}
        self._before |= numbers

    def report(self) -> None:
        """Name, once each, those that training has changed."""
        now = self._marks()
        changed = {key[0] for key, mark in now.items() if mark != self._before.get(key)}
        if new := sorted(changed - self._said):
            self._said.update(new)
            log.warning(
                "No checkpoint holds %s, which training changes. If later steps depend on it, a "
                "resumed run will differ: make it a buffer, or return it from state_dict.",
                ", ".join(new),
            )

    def _marks(self) -> dict[tuple[str, int], Any]:
        marks = {
            (name, id(owner)): _mark(value, owner) for name, value, owner in self._attributes()
        }
        # An object met for the first time, such as the validation data, has not changed yet.
        self._before |= {k: mark for k, mark in marks.items() if k[1] not in self._known_owners}
        self._known_owners |= {owner for _, owner in marks}
        return {key: mark for key, mark in marks.items() if mark is not None}

    def _attributes(self) -> Iterator[Attribute]:
        trainer: Any = self._trainer
        loops = trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop
        combined = [loop._combined_loader for loop in loops if loop._combined_loader is not None]
        loaders = [loader for each in combined for loader in each.flattened]
        if trainer.reload_dataloaders_every_n_epochs:  # they hold nothing over
            loaders = []
        roots = [trainer.datamodule, *loaders, *trainer.callbacks, *trainer.optimizers]
        seen = {id(trainer)}
        for root in (*trainer.lightning_module.modules(), *roots):
            yield from _walk(root, seen, _DEPTH)


def _walk(owner: Any, seen: set[int], depth: int) -> Iterator[Attribute]:
    if id(owner) in seen or not depth or isinstance(owner, type) or inspect.ismodule(owner):
        return
    seen.add(id(owner))
    children: list[Any] = []
    if isinstance(owner, list | tuple | dict):
        children = [*islice(owner.values() if isinstance(owner, dict) else owner, _ITEMS)]
    elif _is_users(type(owner)) and not hasattr(owner, "metric_state"):
        saved, stock = _names_in_saving_hooks(owner), _stock_names(owner)
        for name, value in getattr(owner, "__dict__", {}).items():
            if name in saved or {"__dict__", "vars"} & saved:
                seen.add(id(value))
            elif name not in stock:
                yield f"{type(owner).__name__}.{name}", value, owner
                children.append(value)
    elif isinstance(owner, DataLoader):
        children = [owner.dataset, owner.collate_fn]
    elif isinstance(owner, Dataset) or hasattr(owner, "transforms"):  # such as Subset and Compose
        children = [*vars(owner).values()]
    for child in children:
        yield from _walk(child, seen, depth - 1)


def _mark(value: Any, owner: Any) -> Any:
    """Something small that changes when `value` does, or None if it is of no interest."""
    if type(value) in (int, float):
        return value if value == value else "nan"
    if isinstance(value, Tensor):
        return id(value), 0 if value.is_inference() else value._version
    if isinstance(value, nn.Module) and isinstance(owner, Callback):
        return [digest(local(weight)) for weight in islice(value.parameters(), 1)] or None
    if isinstance(value, np.ndarray):
        return value.flat[:_ITEMS].tobytes()
    if isinstance(value, list | deque | dict) and value:
        items = [*islice(value.values() if isinstance(value, dict) else value, _ITEMS)]
        if isinstance(items[0], Tensor) or (isinstance(owner, Dataset) and type(value) is list):
            return len(value), [*map(id, items)]
    return None


def _names_in_saving_hooks(owner: Any) -> set[str]:
    hooks = (getattr(type(owner), name, None) for name in _SAVING_HOOKS)
    own = [hook for hook in hooks if inspect.isfunction(hook) and _is_users(hook)]
    return {name for hook in own for name in inspect.unwrap(hook).__code__.co_names}


def _stock_names(owner: Any) -> set[str]:
    for kind in (LightningModule, LightningDataModule, nn.Module):
        if isinstance(owner, kind):
            return {*vars(kind()), "trainer"}
    return (
        {"state", "param_groups", "defaults"} if isinstance(owner, torch.optim.Optimizer) else set()
    )


def _is_users(defined: Any) -> bool:
    # FSDP gives a module a class of its own, with the original as a base.
    candidates = (defined, *getattr(defined, "__bases__", ()))
    return any(not (each.__module__ or "").startswith(_LIBRARIES) for each in candidates)
