"""What the ways of taking up a loader in mid-epoch have in common."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
import xxhash
from lightning_utilities.core.apply_func import apply_to_collection

Batches = Iterator[tuple[Any, bool]]  # each with whether it ends the epoch
Note = Callable[[str], None]

END = object()
DIFFERS = (
    "The training loader does not give the batches that it gave before the stop, so this run will "
    "not end as an unstopped one would. Check that the script seeds whatever builds the data, and "
    "that a state_dict holds all that decides the next batch."
)


@runtime_checkable
class ResumableStream(Protocol):
    """An endless loader that reads ahead by itself. Its datamodule's state is its place."""

    patience_seconds: float  # a longer wait for a batch counts as a hang

    def wait(self, timeout: float) -> bool:
        """Whether the next batch is ready."""

    def take(self) -> tuple[Any, bool]:
        """The next batch, and whether it ends the epoch."""


class State:
    """The `state_dict` of a loader or a datamodule, which may have none."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner if hasattr(owner, "state_dict") else None

    def get(self) -> dict[str, Any]:
        return {} if self._owner is None else copy.deepcopy(self._owner.state_dict())

    def set(self, state: dict[str, Any]) -> None:
        if state and self._owner is not None:
            self._owner.load_state_dict(copy.deepcopy(state))

    @contextmanager
    def replaying(self, earlier: dict[str, Any]) -> Iterator[None]:
        """Go back while the data is read again. What that does not move then comes back."""
        now = self.get()
        self.set(earlier)
        yield
        replayed = self.get()
        wanted = now | {key: replayed[key] for key in changed_keys(replayed, earlier)}
        if changed_keys(wanted, replayed):
            self.set(wanted)


def changed_keys(state: dict[str, Any], other: dict[str, Any]) -> list[str]:
    return [key for key, value in state.items() if digest(value) != digest(other.get(key))]


def digest(value: Any) -> str:
    """Of the tensors, arrays, numbers and text in `value`, at any depth."""
    found = xxhash.xxh3_64()

    def add(leaf: Any) -> None:
        if isinstance(leaf, torch.Tensor):
            dense = leaf.detach().cpu().to_dense().flatten().contiguous()
            leaf = dense.view(torch.uint8).numpy()
        found.update(leaf.tobytes() if isinstance(leaf, np.ndarray) else repr(leaf).encode())

    kinds = (torch.Tensor, np.ndarray, np.number, str, bytes, int, float)
    apply_to_collection(value, kinds, add, allow_frozen=True)
    return found.hexdigest()
