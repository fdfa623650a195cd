"""Any other iterable, taken up in mid-epoch from its own state, or else by reading it again."""

import logging
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

from lightning.fabric.utilities.data import sized_len

from baton.engine.loaders.common import DIFFERS, END, Batches, Note, State, changed_keys, digest
from baton.seeds import derive_seed, reseed

log = logging.getLogger(__name__)


class Iterated:
    """Like Lightning, this reads one batch ahead, to know an epoch's last.

    The states that it saves are those from before that batch, whose digest then checks a resume.
    """

    def __init__(self, loader: Any, datamodule: State, seed: int, rank: int, note: Note) -> None:
        self._loader, self._own, self._datamodule = loader, State(loader), datamodule
        self._seed, self._note = derive_seed(seed, "batch", rank), note
        self._ahead: Any = END
        self._saved: dict[str, Any] = {}

    def epoch(self, epoch: int, taken: int, limit: float) -> Batches:
        saved, self._saved = self._saved, {}
        if taken and "ahead" in saved:
            self._at_start = saved["at_start"]
            batches = self._take_up(saved["ahead"], epoch, taken)
        else:
            self._at_start = self._own.get(), self._datamodule.get()
            batches = self._read(epoch, range(taken + 1))
        for number in count(taken + 1):
            if (batch := self._ahead) is END:
                return
            # It is run to its end, where it may count an epoch, unless a limit cuts it short.
            if number >= limit and number != sized_len(self._loader):
                batches = iter(())
            self._read_ahead(batches, epoch, number)
            yield batch, self._ahead is END

    def state_dict(self, datamodule_state: Any) -> tuple[dict[str, Any], Any]:
        if self._saved:  # no batch was taken since the resume
            return self._saved, datamodule_state
        if self._ahead is END:
            return {"loader": self._own.get()}, datamodule_state
        own, before = self._before
        # What a hook has changed since then stays as it is now.
        read = {key: before[key] for key in changed_keys(before, self._after)}
        state = {"loader": own, "ahead": digest(self._ahead), "at_start": self._at_start}
        return state, (datamodule_state or {}) | read

    def load_state_dict(self, state: dict[str, Any], limit: float, *, lasts: bool) -> None:
        self._saved = state
        self._own.set(state.get("loader", {}))

    def _take_up(self, expected: str, epoch: int, taken: int) -> Iterator[Any]:
        own, of_datamodule = self._at_start
        now = self._datamodule.get()
        if own or changed_keys(now, of_datamodule):  # one of them may know its place
            batches = self._read(epoch, [taken])
            if digest(self._ahead) == expected:
                return batches
            log.info("The loader's state gives another batch, so its epoch is read again.")
            self._own.set(own)
            self._datamodule.set(now)
        with self._datamodule.replaying(of_datamodule):
            batches = self._read(epoch, range(taken + 1))
        if digest(self._ahead) != expected:
            self._note(DIFFERS)
        return batches

    def _read(self, epoch: int, numbers: Iterable[int]) -> Iterator[Any]:
        reseed(derive_seed(self._seed, epoch))
        batches: Iterator[Any] = iter(self._loader)
        for number in numbers:
            self._read_ahead(batches, epoch, number)
        return batches

    def _read_ahead(self, batches: Iterator[Any], epoch: int, number: int) -> None:
        self._before = self._own.get(), self._datamodule.get()
        reseed(derive_seed(self._seed, epoch, number))
        self._ahead = next(batches, END)
        self._after = self._datamodule.get()


class Combined:
    """Several loaders, as one iterable."""

    def __init__(self, combined: Iterable[tuple[Any, int, int]]) -> None:
        self._combined = combined

    def __iter__(self) -> Iterator[Any]:
        return (batch for batch, _, _ in self._combined)
