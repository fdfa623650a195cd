"""Three ways to take up an epoch in its middle: by index, by the loader's state, or by replay."""

import copy
from collections.abc import Callable, Iterable, Iterator
from itertools import count
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
import xxhash
from lightning.fabric.utilities.data import _set_sampler_epoch, sized_len
from lightning_utilities.core.apply_func import apply_to_collection
from torch.utils.data import DataLoader, IterableDataset

from baton.seeds import derive_seed, reseed

Batches = Iterator[tuple[Any, bool]]  # each with whether it ends the epoch
Note = Callable[[str], None]

_END = object()
_DIFFERS = (
    "The training loader does not give the batches that it gave before the stop, so this run will "
    "not end as an unstopped one would. Check that the script seeds whatever builds the data, and "
    "that a state_dict holds all that decides the next batch."
)


@runtime_checkable
class Stream(Protocol):
    """An endless loader that reads ahead by itself. Its datamodule's state is its place."""

    patience_seconds: float  # a longer wait for a batch counts as a hang

    def wait(self, timeout: float) -> bool:
        """Whether the next batch is ready."""

    def take(self) -> tuple[Any, bool]:
        """The next batch, and whether it ends the epoch."""


def can_skip_by_index(loader: Any) -> bool:
    return (
        type(loader).__iter__ is DataLoader.__iter__
        and not isinstance(loader.dataset, IterableDataset)
        and not hasattr(loader, "state_dict")
        and sized_len(loader) is not None
    )


class Indexed:
    """A map-style DataLoader. Each batch has a seed of its own, whichever worker makes it."""

    def __init__(self, loader: DataLoader[Any], seed: int, rank: int, note: Note) -> None:
        self._original, self._seed, self._rank, self._note = loader, seed, rank, note
        self._sampler = loader._index_sampler
        self._tickets = _Tickets()
        self._last: tuple[int, int, Any] | None = None  # the epoch, number and indices of a batch
        self._saved: tuple[int, int, str] | None = None  # the same, with the indices' digest
        self._drawn: dict[int, Any] = {}
        self._loader = copy.copy(loader)
        role = "sampler" if loader.batch_sampler is None else "batch_sampler"
        changes = {role: self._tickets, "dataset": _Seeded(loader.dataset), "in_order": True}
        vars(self._loader).update(changes, generator=None, _iterator=None)

    def epoch(self, epoch: int, taken: int, limit: float) -> Batches:
        self._tickets.draw = lambda: self._draw(epoch, taken, limit)
        for number, batch in enumerate(self._loader, taken):
            self._last = epoch, number, self._drawn.pop(number)
            yield batch, number + 1 >= limit

    def state_dict(self, datamodule_state: Any) -> tuple[dict[str, Any], Any]:
        last = (*self._last[:2], digest(self._last[2])) if self._last else self._saved
        return {"last": last}, datamodule_state

    def load_state_dict(self, state: dict[str, Any], limit: float, *, lasts: bool) -> None:
        """Draw the earlier epochs' orders again, for a sampler that counts or has a generator.

        `lasts` says that one loader serves all epochs.
        """
        if not (last := state.get("last")):
            return
        self._saved = epoch, number, expected = last
        samplers = self._sampler, getattr(self._sampler, "sampler", None), self._original.sampler
        has_memory = any(_may_remember(sampler) for sampler in samplers if sampler is not None)
        if has_memory and lasts:
            for earlier in range(epoch):
                list(self._order(earlier, limit))
        # Only an epoch that is over may be drawn here: the one under way is drawn when it goes on.
        is_over = number + 1 >= limit
        if is_over and lasts and digest(list(self._order(epoch, limit))[-1]) != expected:
            self._note(_DIFFERS)

    def _order(self, epoch: int, limit: float) -> Iterator[Any]:
        """The same on every rank, so that a distributed sampler can divide it."""
        _set_sampler_epoch(self._original, epoch)
        reseed(derive_seed(self._seed, "order", epoch))
        indices = iter(self._sampler)
        for number in count():
            if (drawn := next(indices, _END)) is _END:
                return
            if number + 1 >= limit:
                next(indices, None)  # so that it ends alike with any number of workers
                yield drawn
                return
            yield drawn
            reseed(derive_seed(self._seed, "order", epoch, number))

    def _draw(self, epoch: int, taken: int, limit: float) -> Iterator[tuple[int, Any]]:
        for number, indices in enumerate(self._order(epoch, limit)):
            if number >= taken:
                self._drawn[number] = indices
                yield derive_seed(self._seed, "batch", epoch, number, self._rank), indices
            elif (
                (last := self._saved) and last[:2] == (epoch, number) and last[2] != digest(indices)
            ):
                self._note(_DIFFERS)


class _Tickets:
    """Stands in for the sampler, and yields each batch's seed with its indices."""

    draw: Callable[[], Iterator[tuple[int, Any]]]

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        yield from self.draw()


class _Seeded:
    """Stands in for the dataset, in the process that makes a batch."""

    def __init__(self, dataset: Any) -> None:
        vars(self)["_dataset"] = dataset

    def __getitem__(self, ticket: tuple[int, Any]) -> Any:
        reseed(ticket[0])
        return self._dataset[ticket[1]]

    def __getitems__(self, ticket: tuple[int, Any]) -> Any:
        reseed(ticket[0])
        if together := getattr(self._dataset, "__getitems__", None):
            return together(ticket[1])
        return [self._dataset[index] for index in ticket[1]]

    def __len__(self) -> int:
        return len(self._dataset)

    # A `worker_init_fn` finds this in place of its dataset.
    def __getattr__(self, name: str) -> Any:
        if name == "_dataset" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)


class Iterated:
    """Any other iterable. Like Lightning, this reads one batch ahead, to know an epoch's last.

    The states that it saves are those from before that batch.
    """

    def __init__(self, loader: Any, datamodule: Any, seed: int, rank: int, note: Note) -> None:
        self._loader, self._datamodule, self._note = loader, datamodule, note
        self._seed = derive_seed(seed, "batch", rank)
        self._ahead: Any = _END
        self._saved: dict[str, Any] = {}

    def epoch(self, epoch: int, taken: int, limit: float) -> Batches:
        saved, self._saved = self._saved if taken else {}, {}
        self._at_start = saved.get("at_start") or digest(self._datamodule_state())
        reseed(derive_seed(self._seed, epoch))
        batches = iter(self._loader)
        knows_place = hasattr(self._loader, "state_dict") or saved.get("datamodule_moved")
        for number in range(taken if knows_place else 0, taken + 1):
            self._read_ahead(batches, epoch, number)
        if saved.get("ahead", found := digest(self._ahead)) != found:
            self._note(_DIFFERS)
        for number in count(taken + 1):
            if (batch := self._ahead) is _END:
                return
            # It is run to its end, where it may count an epoch, unless a limit cuts it short.
            if number >= limit and number != sized_len(self._loader):
                batches = iter(())
            self._read_ahead(batches, epoch, number)
            yield batch, self._ahead is _END

    def state_dict(self, datamodule_state: Any) -> tuple[dict[str, Any], Any]:
        if self._saved:  # no batch was taken since the resume
            return self._saved, datamodule_state
        if self._ahead is _END:
            return {"loader": self._loader_state()}, datamodule_state
        (loader_state, before), after = self._before, self._after
        # What a hook has changed since then stays as it is now.
        read = {key: old for key, old in before.items() if digest(old) != digest(after.get(key))}
        datamodule_state = (datamodule_state or {}) | read
        state = {"loader": loader_state, "ahead": digest(self._ahead), "at_start": self._at_start}
        moved = digest(datamodule_state) != self._at_start
        return state | {"datamodule_moved": moved}, datamodule_state

    def load_state_dict(self, state: dict[str, Any], limit: float, *, lasts: bool) -> None:
        self._saved = state
        if state.get("loader") is not None:
            self._loader.load_state_dict(copy.deepcopy(state["loader"]))

    def _read_ahead(self, batches: Iterator[Any], epoch: int, number: int) -> None:
        self._before = self._loader_state(), self._datamodule_state()
        reseed(derive_seed(self._seed, epoch, number))
        self._ahead = next(batches, _END)
        self._after = self._datamodule_state()

    def _loader_state(self) -> Any:
        return (
            copy.deepcopy(self._loader.state_dict())
            if hasattr(self._loader, "state_dict")
            else None
        )

    def _datamodule_state(self) -> dict[str, Any]:
        return copy.deepcopy(self._datamodule.state_dict()) if self._datamodule else {}


class Combined:
    """Several loaders, as one iterable."""

    def __init__(self, combined: Iterable[tuple[Any, int, int]]) -> None:
        self._combined = combined

    def __iter__(self) -> Iterator[Any]:
        return (batch for batch, _, _ in self._combined)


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


def _may_remember(sampler: Any) -> bool:
    is_stock = type(sampler).__module__.startswith("torch.")
    return not is_stock or getattr(sampler, "generator", None) is not None
