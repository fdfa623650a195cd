"""Finding state that a user's objects keep in plain attributes, where no checkpoint holds it."""

import inspect
import logging
import random
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from itertools import chain, islice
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
# These parts of a checkpoint are full of counters and tensors that no user's hook has put there.
_STOCK_KEYS = (
    *("epoch", "global_step", "loops", "state_dict", "optimizer_states", "lr_schedulers"),
    *("hyper_parameters", "datamodule_hyper_parameters", "baton", "baton_progress"),
)
_MAX_ITEMS = 16  # of a list, a dict or an array
_MAX_KEYS = 256  # of a saved dict
_MAX_DEPTH = 5

Names = tuple[str, ...]
Saved = list[dict[str, Any]]


class _Attribute(NamedTuple):
    name: str  # such as `MyCallback.count`
    value: Any
    owner: Any
    # The names that lead here from an object with a saving hook of its own, if there is one.
    path_from_hook: Names


class UnsavedAttributes:
    """Watches the attributes of a user's objects, and warns of those that training changes.

    What a saving hook may have saved is judged only beside a checkpoint that was dumped anyway.
    The hooks are never called from here, since they may run collectives or write files.
    `roots` returns the objects from which to search, such as modules, loaders and callbacks.
    """

    def __init__(self, roots: Callable[[], list[Any]]) -> None:
        self._roots = roots
        self._reported: set[str] = set()
        self._known_owners: set[int] = set()
        self._initial: dict[tuple[str, int], Any] = {}
        self._fingerprints()

    def generator_caveats(self, loaders: list[Any], saved: Saved | None) -> Iterator[str]:
        """Yield a sentence for each random generator that a resume would not bring back."""
        # Baton reseeds or replays the global generators, and those of the training loaders.
        handled: list[Any] = [torch.default_generator, np.random.mtrand._rand]
        for loader in loaders:
            handled.append(getattr(loader, "generator", None))
            handled.append(getattr(getattr(loader, "sampler", None), "generator", None))
        for name, value, *_ in _unsaved(self._attributes(), saved):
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

    def report(self, saved: Saved | None = None) -> None:
        """Warn of each attribute that training has changed, once."""
        fingerprints = self._fingerprints()
        changed = set()
        for name, _, owner, _ in _unsaved(self._attributes(), saved):
            fingerprint = fingerprints.get((name, id(owner)))
            if fingerprint is not None and fingerprint != self._initial.get((name, id(owner))):
                changed.add(name)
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
            for name, value, owner, _ in self._attributes()
        }
        # An object that is met for the first time, such as the validation set, has not changed yet.
        for (name, owner_id), fingerprint in fingerprints.items():
            if owner_id not in self._known_owners:
                self._initial[name, owner_id] = fingerprint
        self._known_owners.update(owner_id for _, owner_id in fingerprints)
        return fingerprints

    def _attributes(self) -> list[_Attribute]:
        seen: set[int] = set()
        return [found for root in self._roots() for found in _walk(root, seen, _MAX_DEPTH, ())]


def saved_by_hooks(checkpoint: dict[str, Any], module: nn.Module) -> Saved:
    """Return the parts of a dumped checkpoint that a user's hooks may have filled."""
    weights = chain(
        module.named_parameters(remove_duplicate=False),
        module.named_buffers(remove_duplicate=False),
    )
    return [
        _without(checkpoint, _STOCK_KEYS),
        _without(checkpoint["state_dict"], dict(weights)),
        *(_without(each, ("state", "param_groups")) for each in checkpoint["optimizer_states"]),
    ]


def _without(values: dict[str, Any], keys: Container[str]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in keys}


def _unsaved(attributes: list[_Attribute], saved: Saved | None) -> Iterator[_Attribute]:
    """Leave out what a hook has saved under the attribute's name, or with its first number."""
    hooked_names = {name for each in attributes for name in each.path_from_hook}
    if saved is None or not hooked_names:
        yield from (each for each in attributes if not each.path_from_hook)
        return
    saved_names: set[str] = set()
    other_numbers = set()
    for keys, number in _first_numbers(saved):
        saved_names.update(keys)
        # A number under one attribute's name says nothing of another that happens to equal it.
        if number is not None and hooked_names.isdisjoint(keys):
            other_numbers.add(number)
    for attribute in attributes:
        if not attribute.path_from_hook:
            yield attribute
        elif saved_names.isdisjoint(attribute.path_from_hook):
            numbers = (n for _, n in _first_numbers(attribute.value) if n is not None)
            if next(numbers, None) not in other_numbers:
                yield attribute


def _first_numbers(value: Any, keys: Names = (), depth: int = 8) -> Iterator[tuple[Names, Any]]:
    """Yield the keys that lead to each leaf of `value`, and the leaf's first number or None."""
    if isinstance(value, torch.Generator | np.random.RandomState):
        value = value.get_state()
    elif isinstance(value, np.random.Generator):
        value = value.bit_generator.state
    elif type(value) is random.Random:
        value = value.getstate()
    elif isinstance(value, nn.Module):
        value = list(value.parameters())
    if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_meta:
        value = local(value).flatten()[:1].tolist()
    elif isinstance(value, np.ndarray | np.number):
        value = value.flat[:1].tolist()
    yield keys, value if type(value) in (int, float) else None
    if depth == 0:  # a container may hold itself
        return
    if isinstance(value, dict):
        for key, item in islice(value.items(), _MAX_KEYS):
            yield from _first_numbers(item, (*keys, str(key).strip("_")), depth - 1)
    elif isinstance(value, list | tuple | deque):
        for item in _first_items(value):
            yield from _first_numbers(item, keys, depth - 1)


def _walk(owner: Any, seen: set[int], depth: int, path: Names) -> Iterator[_Attribute]:
    if id(owner) in seen or depth == 0:
        return
    if isinstance(owner, type | Trainer) or inspect.ismodule(owner):
        return
    seen.add(id(owner))
    children: list[Any] = []
    if isinstance(owner, list | tuple | dict):
        children = _first_items(owner)
    elif _is_users(type(owner)) and not hasattr(owner, "metric_state"):  # torchmetrics are saved
        has_hook = _has_saving_hook(owner)
        if has_hook and isinstance(owner, Iterable) and not isinstance(owner, nn.Module):
            return  # a loader's state is saved from a batch earlier, and each resume checks it
        for name, value in _own_attributes(owner).items():
            longer_path = (*path, name.strip("_")) if path or has_hook else ()
            yield _Attribute(f"{type(owner).__name__}.{name}", value, owner, longer_path)
            yield from _walk(value, seen, depth - 1, longer_path)
    elif isinstance(owner, DataLoader):
        children = [owner.dataset, owner.collate_fn]
    elif isinstance(owner, Dataset) or hasattr(owner, "transforms"):  # such as Subset and Compose
        children = list(vars(owner).values())
    for child in children:
        yield from _walk(child, seen, depth - 1, path)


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


def _has_saving_hook(owner: Any) -> bool:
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
