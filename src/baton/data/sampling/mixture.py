"""Global batches: which source gives each sequence. A run with one corpus is a mixture of one."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise, repeat
from typing import Any

import numpy as np
import xxhash

from baton.config.schema import DataConfig
from baton.data.corpus.blocks import BEGINS, Tokens
from baton.data.sampling.order import DataPosition
from baton.data.sampling.packing import Sequences

_ONE = 1 << 40  # A sequence, in the whole numbers that keep the schedule exact.
# In a position, where a branch has moved the batches: the epoch that the run takes itself to be in.
COUNTED_EPOCH = "counted_epoch"


@dataclass
class GlobalBatch:
    tokens: Tokens  # (batch_size, seq_len + 1)
    epoch: int
    position: dict[str, Any]
    ends_epoch: bool = False
    sources: list[str] = field(default_factory=list)  # In a mixture, each row's.


def batches(
    config: DataConfig,
    open_source: Callable[[str, DataPosition | None], Sequences],
    position: DataPosition | None,
) -> Iterator[GlobalBatch]:
    """The sources that the first batch needs are opened at once, and work in the background."""
    position = position and dict(position)
    counted = position.pop(COUNTED_EPOCH, None) if position else None
    if config.mixture:
        mixture = Mixture(config, open_source, position)
        return _with_ends(map(mixture.take, repeat(config.batch_size)), counted)
    return _with_ends(_plain(open_source("", position), config.batch_size), counted)


def digest(config: DataConfig, tokens: Tokens) -> str:
    """A global batch's `batch_digest`."""
    return xxhash.xxh3_64_hexdigest((tokens & ~BEGINS if config.masked_by else tokens).tobytes())


def first_position(config: DataConfig) -> DataPosition:
    """A mixture's."""
    counts = {
        name: dict.fromkeys(sorted(config.mixture), 0)
        for name in ("sequences", "owed", "epochs_before")
    }
    return {"order": 2, "step": 0, "epoch": 0, "sources": {}, **counts}


class Mixture:
    """A position holds each source's own, and how far each is behind its share."""

    def __init__(
        self,
        config: DataConfig,
        open_source: Callable[[str, DataPosition | None], Sequences],
        position: DataPosition | None,
    ) -> None:
        self._phases, self._open_source = config.shares(), open_source
        self.position = position or first_position(config)
        self._sources: dict[str, Sequences] = {}
        self._begin_phase()

    def take(self, size: int) -> GlobalBatch:
        before = self.position
        if before["step"] + 1 in self._phases:
            self._begin_phase()
        owed = dict(before["owed"])
        names = schedule(self._shares, owed, size)
        counts = Counter(names)
        by_source = np.concatenate(
            [self._sources[name].take(counts[name]) for name in sorted(counts)]
        )
        tokens = np.empty_like(by_source)
        tokens[sorted(range(size), key=names.__getitem__)] = by_source
        # The run's epoch ends once every source in use has ended one of its own.
        epochs = before["epochs_before"] | {
            name: self._sources[name].epoch for name in self._shares
        }
        has_ended = all(epochs[name] > before["epochs_before"][name] for name in self._shares)
        self.position = before | {
            "step": before["step"] + 1,
            "epoch": before["epoch"] + has_ended,
            "epochs_before": epochs if has_ended else before["epochs_before"],
            "sources": before["sources"] | {name: self._sources[name].position for name in counts},
            "sequences": {
                name: so_far + counts[name] for name, so_far in before["sequences"].items()
            },
            "owed": owed,
        }
        return GlobalBatch(tokens, self.position["epoch"], self.position, sources=names)

    def _begin_phase(self) -> None:
        first = max(step for step in self._phases if step <= self.position["step"] + 1)
        self._shares = {name: share for name, share in self._phases[first].items() if share}
        self._sources = {
            name: self._sources.get(name)
            or self._open_source(name, self.position["sources"].get(name))
            for name in self._shares
        }


def schedule(shares: dict[str, float], owed: dict[str, int], count: int) -> list[str]:
    """The sources of the next sequences, none of which is ever a whole one from its share.

    This is Tijdeman's rule for the chairman assignment problem: of those that are owed enough,
    take the one that would first be owed too much. `owed` is brought up to date.
    """
    names = sorted(shares)
    rates = [max(1, round(shares[name] * _ONE)) for name in names]
    rates[rates.index(max(rates))] += _ONE - sum(rates)
    debts, enough = [owed[name] for name in names], _ONE // max(2, 2 * len(names) - 2)
    chosen = []
    for _ in range(count):
        best, soonest = -1, float("inf")
        for index, rate in enumerate(rates):
            debts[index] = debt = debts[index] + rate
            if debt >= enough and (deadline := (_ONE - enough - debt) / rate) < soonest:
                best, soonest = index, deadline
        if best < 0:  # the debt is to a source that has been switched off
            best = debts.index(max(debts))
        debts[best] -= _ONE
        chosen.append(names[best])
    owed.update(zip(names, debts, strict=True))
    return chosen


def sequences_by_source(config: DataConfig, first_step: int, last_step: float) -> dict[str, float]:
    """How many each gives in those steps, to within one. `last_step` may be infinite."""
    phases, totals = config.shares(), dict.fromkeys(config.sources(), 0.0)
    for start, end in pairwise([*phases, float("inf")]):
        steps = min(end, last_step + 1) - max(start, first_step)
        for name, share in phases[int(start)].items():
            totals[name] += share * steps * config.batch_size if share and steps > 0 else 0
    return totals


def describe(config: DataConfig, max_steps: int | None, name: str, size: int | None) -> str:
    """A source's shares, and how often the run will go through its `size` tokens."""
    if not config.trains_on(name):
        return "validation only"
    words = ", then ".join(
        f"{shares[name]:.1%}" + (f" from step {step:,}" if step > 1 else "")
        for step, shares in config.shares().items()
    )
    if size is None:
        return f"{words}; its size is not known"
    if max_steps is None:
        return f"{words}; it has about {size:,} tokens"
    tokens = sequences_by_source(config, 1, max_steps)[name] * config.seq_len
    epochs = tokens / max(1, size)
    repeats = f"{epochs:,.1f} epochs, so it is repeated" if epochs > 1 else f"{epochs:.2g} epochs"
    return f"{words}; {tokens:,.0f} of about {size:,} tokens: {repeats}"


def _plain(source: Sequences, size: int) -> Iterator[GlobalBatch]:
    while True:
        tokens = source.take(size)
        yield GlobalBatch(tokens, source.epoch, source.position or {})


def _with_ends(batches: Iterator[GlobalBatch], counted: int | None) -> Iterator[GlobalBatch]:
    """From the epoch `counted`, so that a branch neither misses an epoch's end nor repeats it."""
    for batch, following in pairwise(batches):
        epoch = batch.epoch if counted is None else counted
        batch.ends_epoch = following.epoch > epoch
        counted = epoch if batch.epoch < epoch and not batch.ends_epoch else None
        if counted is not None:
            batch.position = batch.position | {COUNTED_EPOCH: counted}
        yield batch
