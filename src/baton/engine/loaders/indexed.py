"""A map-style DataLoader, taken up in mid-epoch without loading the batches that are done."""

import copy
from collections.abc import Callable, Iterator
from itertools import count, islice
from typing import Any

import torch
from lightning.fabric.utilities.data import _set_sampler_epoch, sized_len
from torch.utils.data import DataLoader, IterableDataset

from baton.engine.loaders.common import DIFFERS, END, Batches, Note, State, digest
from baton.seeds import derive_seed, reseed


def can_skip_by_index(loader: Any) -> bool:
    return (
        type(loader).__iter__ is DataLoader.__iter__
        and not isinstance(loader.dataset, IterableDataset)
        and not hasattr(loader, "state_dict")
        and sized_len(loader) is not None
    )


class Indexed:
    """Each batch has a seed of its own, whichever worker makes it."""

    def __init__(
        self, loader: DataLoader[Any], datamodule: State, seed: int, rank: int, note: Note
    ) -> None:
        self._original, self._datamodule, self._note = loader, datamodule, note
        self._seed, self._rank = seed, rank
        self._loader, self._tickets = copy.copy(loader), _Tickets()
        vars(self._loader).update(_iterator=None)
        self._drawn: dict[int, Any] = {}  # the indices of the batches that workers are making
        self._last: tuple[int, int, Any] | None = None  # the epoch, number and indices of a batch
        self._saved: tuple[int, int, str] | None = None  # the same, with the indices' digest
        self._at_start: dict[str, Any] = {}  # the datamodule's state, before the order was drawn
        self.generator_seeds = [each.initial_seed() for each in self._generators()]

    def epoch(self, epoch: int, taken: int, limit: float) -> Batches:
        original = self._original  # which a hook may have changed since the last epoch
        role = "sampler" if original.batch_sampler is None else "batch_sampler"
        changes = {role: self._tickets, "dataset": _Seeded(original.dataset), "in_order": True}
        changes |= {"generator": None, "_iterator": self._loader._iterator}
        vars(self._loader).update(vars(original) | changes)
        self._tickets.draw = lambda: self._draw(epoch, taken, limit)
        for number, batch in enumerate(self._loader, taken):
            self._last = epoch, number, self._drawn.pop(number)
            yield batch, number + 1 >= limit

    def state_dict(self, datamodule_state: Any) -> tuple[dict[str, Any], Any]:
        last = (*self._last[:2], digest([self._last[2]])) if self._last else self._saved
        state = {"last": last, "at_start": self._at_start, "seeds": self.generator_seeds}
        return state, datamodule_state

    def load_state_dict(self, state: dict[str, Any], limit: float, *, lasts: bool) -> None:
        """Draw the finished epochs' orders again, for a sampler that may be counting them.

        `lasts` says that one loader serves all epochs.
        """
        if not state.get("last"):
            return
        self._saved = epoch, number, expected = state["last"]
        self._at_start, self.generator_seeds = state["at_start"], state["seeds"]
        now = self._datamodule.get()
        if lasts and any(not type(it).__module__.startswith("torch.") for it in self._samplers()):
            for earlier in range(epoch):
                list(self._order(earlier, limit))
        if lasts and number + 1 >= limit:
            self._datamodule.set(self._at_start)
            if digest(list(self._order(epoch, limit))[-1:]) != expected:
                self._note(DIFFERS)
        self._datamodule.set(now)

    def _draw(self, epoch: int, taken: int, limit: float) -> Iterator[tuple[int, Any]]:
        order = self._order(epoch, limit)
        if taken and self._saved:
            with self._datamodule.replaying(self._at_start):
                if digest(list(islice(order, taken))[-1:]) != self._saved[2]:
                    self._note(DIFFERS)
        else:
            self._at_start = self._datamodule.get()
            list(islice(order, taken))
        for number, indices in enumerate(order, taken):
            self._drawn[number] = indices
            yield derive_seed(self._seed, "batch", epoch, number, self._rank), indices

    def _order(self, epoch: int, limit: float) -> Iterator[Any]:
        """The same on every rank, so that a distributed sampler can divide it."""
        _set_sampler_epoch(self._original, epoch)
        for generator, seed in zip(self._generators(), self.generator_seeds, strict=False):
            generator.manual_seed(derive_seed(seed, epoch))
        reseed(derive_seed(self._seed, "order", epoch))
        indices = iter(self._original._index_sampler)
        for number in count():
            if (drawn := next(indices, END)) is END:
                return
            if number + 1 >= limit:
                next(indices, None)  # so that it ends alike with any number of workers
                yield drawn
                return
            yield drawn
            reseed(derive_seed(self._seed, "order", epoch, number))

    def _samplers(self) -> list[Any]:
        outer = self._original._index_sampler
        return [outer, *([outer.sampler] if hasattr(outer, "sampler") else [])]

    def _generators(self) -> list[torch.Generator]:
        found = (getattr(sampler, "generator", None) for sampler in self._samplers())
        return [each for each in found if isinstance(each, torch.Generator)]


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

    def __reduce__(self) -> tuple[Any, ...]:
        return _Seeded, (self._dataset,)

    # A `worker_init_fn` finds this in place of its dataset.
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._dataset)

    def __getattr__(self, name: str) -> Any:
        if name == "_dataset" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)
