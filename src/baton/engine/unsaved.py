"""Finding state that a user's objects keep in plain attributes, where no checkpoint holds it."""

import inspect
import logging
import random
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from baton.engine.loaders.common import digest
from baton.runs.tensors import local

log = logging.getLogger(__name__)

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_SAVING_HOOKS = ("state_dict", "on_save_checkpoint", "get_extra_state")
# Classes from these modules are not the user's, so their attributes are not examined.
_LIBRARIES = (
    *("baton.", "torch", "lightning", "transformers.", "datasets.", "tokenizers", "omegaconf"),
    *("numpy", "pandas", "builtins", "abc", "typing", "pathlib", "logging", "random"),
)
_MAX_ITEMS = 16  # of a list, a dict or an array
_MAX_DEPTH = 5


class _Attribute(NamedTuple):
    name: str  # such as `MyCallback.count`
    value: Any
    owner: Any


class UnsavedAttributes:
    """Watches the attributes of a user's objects, and warns of those that training changes.

    An object with a saving hook of its own is trusted to save all that it needs.

    Args:
        roots: Returns the objects from which to search, such as modules, loaders and callbacks.
    """

    def __init__(self, roots: Callable[[], list[Any]]) -> None:
        self._roots = roots
        self._reported: set[str] = set()
        self._known_owners: set[int] = set()
        self._initial: dict[tuple[str, int], Any] = {}
        self._fingerprints()

    def generator_caveats(self, loaders: list[Any]) -> Iterator[str]:
        """Yield a sentence for each random generator that a resume would not bring back."""
        # Baton reseeds or replays the global generators, and those of the training loaders.
        handled: list[Any] = [torch.default_generator, np.random.mtrand._rand]
        for loader in loaders:
            handled.append(getattr(loader, "generator", None))
            handled.append(getattr(getattr(loader, "sampler", None), "generator", None))
        for name, value, _ in self._attributes():
            if isinstance(value, _GENERATORS) and not any(value is each for each in handled):
                yield (
                    f"{name} is a random generator that no checkpoint holds. Save its state, or "
                    "draw from the global generators."
                )

    def accept_numbers(self) -> None:
        """Take the numbers that the start hooks have set as initial: a resume sets them again."""
        for key, fingerprint in self._fingerprints().items():
            if type(fingerprint) in (int, float):
                self._initial[key] = fingerprint

    def report(self) -> None:
        """Warn of each attribute that training has changed, once."""
        changed = set()
        for key, fingerprint in self._fingerprints().items():
            if fingerprint is not None and fingerprint != self._initial.get(key):
                changed.add(key[0])
        new = sorted(changed - self._reported)
        self._reported.update(new)
        if new:
            log.warning(
                "No checkpoint holds %s, which training changes. If later steps depend on it, a "
                "resumed run will differ: make it a buffer, or return it from state_dict.",
                ", ".join(new),
            )

    def _fingerprints(self) -> dict[tuple[str, int], Any]:
        """Return a fingerprint of each attribute, by its name and its owner's id."""
        fingerprints = {
            (name, id(owner)): _fingerprint(value, owner)
            for name, value, owner in self._attributes()
        }
        # An object that is met for the first time, such as the validation set, has not changed yet.
        for (name, owner_id), fingerprint in fingerprints.items():
            if owner_id not in self._known_owners:
                self._initial[name, owner_id] = fingerprint
        self._known_owners.update(owner_id for _, owner_id in fingerprints)
        return fingerprints

    def _attributes(self) -> Iterator[_Attribute]:
        seen: set[int] = set()
        for root in self._roots():
            yield from _walk(root, seen, _MAX_DEPTH)


def _walk(owner: Any, seen: set[int], depth: int) -> Iterator[_Attribute]:
    if id(owner) in seen or depth == 0:
        return
    if isinstance(owner, type | Trainer) or inspect.ismodule(owner):
        return
    seen.add(id(owner))
    children: list[Any] = []
    if isinstance(owner, list | tuple | dict):
        children = _first_items(owner)
    elif _is_users(type(owner)) and not hasattr(owner, "metric_state"):  # torchmetrics are saved
        attributes = _own_attributes(owner)
        if _saves_itself(owner):
            seen.update(id(value) for value in attributes.values())
            return
        for name, value in attributes.items():
            yield _Attribute(f"{type(owner).__name__}.{name}", value, owner)
            children.append(value)
    elif isinstance(owner, DataLoader):
        children = [owner.dataset, owner.collate_fn]
    elif isinstance(owner, Dataset) or hasattr(owner, "transforms"):  # such as Subset and Compose
        children = list(vars(owner).values())
    for child in children:
        yield from _walk(child, seen, depth - 1)


def _fingerprint(value: Any, owner: Any) -> Any:
    """Return something small that changes when `value` does, or None if it is of no interest."""
    if type(value) in (int, float):
        return value if value == value else "nan"
    if isinstance(value, Tensor):
        if value.is_inference():  # which has no version counter
            return id(value), 0
        return id(value), value._version
    if isinstance(value, nn.Module) and isinstance(owner, Callback):
        return [digest(local(weight)) for weight in islice(value.parameters(), 1)] or None
    if isinstance(value, np.ndarray):
        return value.flat[:_MAX_ITEMS].tobytes()
    if isinstance(value, list | deque | dict) and value:
        items = _first_items(value)
        is_list_of_examples = isinstance(owner, Dataset) and type(value) is list
        if isinstance(items[0], Tensor) or is_list_of_examples:
            return len(value), [id(item) for item in items]
    return None


def _first_items(container: Any) -> list[Any]:
    if isinstance(container, dict):
        container = container.values()
    return list(islice(container, _MAX_ITEMS))


def _saves_itself(owner: Any) -> bool:
    hooks = (getattr(type(owner), name, None) for name in _SAVING_HOOKS)
    return any(inspect.isfunction(hook) and _is_users(hook) for hook in hooks)


def _own_attributes(owner: Any) -> dict[str, Any]:
    """Return an object's attributes, without those of its base class in torch or Lightning."""
    inherited: set[str] = set()
    if isinstance(owner, torch.optim.Optimizer):
        inherited = {"state", "param_groups", "defaults"}
    for base in (LightningModule, LightningDataModule, nn.Module):
        if isinstance(owner, base):
            inherited = {*vars(base()), "trainer"}
            break
    attributes = getattr(owner, "__dict__", {})
    return {name: value for name, value in attributes.items() if name not in inherited}


def _is_users(definition: Any) -> bool:
    # FSDP gives a module a class of its own, with the original class as a base.
    candidates = (definition, *getattr(definition, "__bases__", ()))
    return any(not (each.__module__ or "").startswith(_LIBRARIES) for each in candidates)
