"""The order of training data: a pure function of seed, corpus, `seq_len` and `batch_size`.

Each epoch shuffles the units, and the parts of a few units at a time. Lanes read several parts
side by side, each in a shuffled order of blocks. A window of blocks is packed into sequences,
which are shuffled too, and what is left over starts the next window.

All of this is a stored format: a checkpoint's position means something only under these rules.
"""

import base64
import logging
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import lru_cache
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
import xxhash
from numpy.typing import NDArray

from baton.data.blocks import BLOCK_CHARS, Tokens
from baton.errors import InputError

log = logging.getLogger(__name__)

WINDOW_BLOCKS = 16
FIRST_WINDOW_BLOCKS = 4  # Windows start small and double, so that the first step comes soon.
LANES = 8
UNITS_A_GROUP = 4
HELD_OUT_UNITS = 4
HELD_OUT_SHARE = 0.05
Address = tuple[int, int, int]  # unit, part, block


class Source(Protocol):
    units: int
    skipped: int  # Empty texts in the parts that were finished.

    def part_count(self, unit: int) -> int: ...
    def block_count(self, unit: int, part: int) -> int: ...
    def block_chars(self, address: Address) -> int | None: ...
    def first_stretch(self, unit: int) -> int | None: ...
    def finish_part(self, unit: int, part: int) -> None: ...
    def tokens(self, addresses: list[Address]) -> list[Tokens]: ...
    def held_out_tokens(self) -> Iterator[Tokens]: ...


@dataclass
class Cursor:
    """The start of a window."""

    carry: str  # The tokens left over from the window before, in base 64.
    epoch: int = 0
    window: int = 0
    group: int = 0
    parts_opened: int = 0  # In this group of units.
    lanes: list[list[int]] = field(default_factory=list)  # unit, part, blocks taken
    epoch_tokens: int = 0


@dataclass
class Window:
    start: Cursor
    sequences: Tokens  # (sequences, seq_len + 1): a view of the tokens, not yet shuffled
    first: int  # How many of them an earlier attempt took.


@dataclass
class GlobalBatch:
    tokens: Tokens  # (batch_size, seq_len + 1)
    epoch: int
    ends_epoch: bool
    position: dict[str, Any]


@dataclass
class Order:
    source: Source
    seed: int
    seq_len: int
    batch_size: int
    eos_id: int

    def batches(self, position: dict[str, Any] | None) -> Iterator[GlobalBatch]:
        for batch, following in pairwise(self._batches(position)):
            batch.ends_epoch = following.epoch > batch.epoch
            yield batch

    def windows(self, position: dict[str, Any] | None) -> Iterator[Window]:
        # The first token is an input only, so the stream starts with one that is not the corpus's.
        fields = dict(position or {"carry": _pack(np.array([self.eos_id])), "taken": 0})
        taken = fields.pop("taken")
        cursor, reported = Cursor(**fields), 0
        while True:
            addresses, after, ends_epoch = self.plan(cursor)
            blocks = self.source.tokens(addresses)
            carry = np.frombuffer(base64.b64decode(cursor.carry), "<u4")
            tokens = np.concatenate([carry, *blocks], dtype="<u4")
            after.epoch_tokens += len(tokens) - len(carry)
            # Neighbours share one token, so that each token is a target exactly once.
            count, step = (len(tokens) - 1) // self.seq_len, tokens.itemsize
            sequences = np.lib.stride_tricks.as_strided(
                tokens, (count, self.seq_len + 1), (self.seq_len * step, step), writeable=False
            )
            after.carry = _pack(tokens[count * self.seq_len :])
            skipped = self.source.skipped
            if cursor.epoch == 0 and skipped > reported * (1 if ends_epoch else 2):
                log.info(
                    "Skipped %d empty or null texts%s", skipped, "" if ends_epoch else " so far"
                )
                reported = skipped
            if ends_epoch:
                self._check_size(after.epoch_tokens)
                after = Cursor(after.carry, cursor.epoch + 1)
            yield Window(cursor, sequences, taken)
            cursor, taken = after, 0

    def _batches(self, position: dict[str, Any] | None) -> Iterator[GlobalBatch]:
        rows, needed = [], self.batch_size
        for window in self.windows(position):
            start, taken = asdict(window.start), window.first
            key = (self.seed, "sequences", window.start.epoch, window.start.window)
            order = permutation(len(window.sequences), *key)
            while len(chosen := order[taken : taken + needed]):
                rows.append(window.sequences[chosen])
                taken, needed = taken + len(chosen), needed - len(chosen)
                if not needed:
                    after = start | {"taken": taken}
                    yield GlobalBatch(np.concatenate(rows), window.start.epoch, False, after)
                    rows, needed = [], self.batch_size

    def plan(self, start: Cursor) -> tuple[list[Address], Cursor, bool]:
        """A window's blocks, the cursor after them, and whether they are the epoch's last."""
        cursor = replace(start, window=start.window + 1, lanes=list(start.lanes))
        blocks = FIRST_WINDOW_BLOCKS << min(start.window, 8) if start.epoch == 0 else WINDOW_BLOCKS
        room = min(blocks, WINDOW_BLOCKS) * BLOCK_CHARS
        addresses: list[Address] = []
        unopened = self._unopened_parts(cursor)
        while room > 0:
            if len(cursor.lanes) < LANES and (opened := next(unopened, None)):
                unit, part, taken = *opened, 0
            elif cursor.lanes:
                unit, part, taken = cursor.lanes.pop(0)
            else:
                return addresses, cursor, True
            address = (unit, part, self._nth_block(unit, part, taken, cursor.epoch))
            if (chars := self.source.block_chars(address)) is None:
                self.source.finish_part(unit, part)
                continue
            addresses.append(address)
            cursor.lanes.append([unit, part, taken + 1])
            room -= chars
        return addresses, cursor, False

    def _unopened_parts(self, cursor: Cursor) -> Iterator[tuple[int, int]]:
        """The epoch's remaining parts. Taking one moves `cursor` past it."""
        units = _cached_permutation(self.source.units, self.seed, "units", cursor.epoch)
        while group := units[cursor.group * UNITS_A_GROUP :][:UNITS_A_GROUP].tolist():
            parts = [(unit, part) for unit in group for part in range(self.source.part_count(unit))]
            order = _cached_permutation(len(parts), self.seed, "parts", cursor.epoch, cursor.group)
            for index in order[cursor.parts_opened :]:
                cursor.parts_opened += 1
                yield parts[index]
            cursor.group, cursor.parts_opened = cursor.group + 1, 0

    def _nth_block(self, unit: int, part: int, taken: int, epoch: int) -> int:
        """The first epoch may shuffle a stretch at a time, and so start before a part is read."""
        stretch = self.source.first_stretch(unit) if epoch == 0 else None
        start = taken - taken % stretch if stretch else 0
        if stretch and self.source.block_chars((unit, part, start + stretch - 1)) is not None:
            count = stretch
        else:
            count = self.source.block_count(unit, part) - start
        order = _cached_permutation(count, self.seed, "blocks", epoch, unit, part)
        return start + int(order[taken - start]) if taken - start < count else taken

    def _check_size(self, tokens: int) -> None:
        if tokens < (needed := self.batch_size * self.seq_len):
            raise InputError(
                f"The corpus is too small for one batch: it has {tokens} training tokens, and "
                f"datamodule.batch_size x datamodule.seq_len is {self.batch_size} x {self.seq_len} "
                f"= {needed}. Add text, or lower one of the two."
            )


def front_to_back(source: Source) -> Iterator[Address]:
    for unit in range(source.units):
        for part in range(source.part_count(unit)):
            block = 0
            while source.block_chars((unit, part, block)) is not None:
                yield unit, part, block
                block += 1


def held_out_shares(units: int) -> dict[int, float]:
    """The units that give validation some of their first block, and what share of their size."""
    count = min(units, HELD_OUT_UNITS)
    share = min(0.5, HELD_OUT_SHARE * units / count)
    return {index * units // count: share for index in range(count)}


def permutation(length: int, *key: int | str) -> NDArray[np.intp]:
    """Sort by SplitMix64 hashes, which no upgrade of a library's generator can change."""
    state = np.arange(1, length + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    state += np.uint64(xxhash.xxh64_intdigest("/".join(map(str, key)).encode()))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return np.argsort(state ^ (state >> np.uint64(31)))  # The hash is one-to-one: no ties.


_cached_permutation = lru_cache(maxsize=32)(permutation)


def _pack(tokens: NDArray[np.integer]) -> str:
    return base64.b64encode(tokens.astype("<u4").tobytes()).decode()
