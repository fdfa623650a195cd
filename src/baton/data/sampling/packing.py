"""From a planner's windows of blocks to shuffled sequences, and the position after each.

Besides the planner's own keys, a position has:
    epoch, window    which window is in use
    taken            how many of that window's sequences have been used
    carry            the tokens that were left over from the window before, in base 64
    epoch_tokens     how many tokens the epoch's earlier windows had
"""

import base64
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from baton.data.corpus.blocks import BEGINS, Tokens
from baton.data.corpus.source import Source
from baton.data.sampling.order import DataPosition, Planner
from baton.data.sampling.shuffles import permutation

if TYPE_CHECKING:
    from baton.data.rows import RowKind


class PackedWindow(NamedTuple):
    sequences: Tokens  # (sequences, seq_len + 1), not yet shuffled
    carry: Tokens  # What is left over for the next window.
    tokens: int  # What the window adds to the epoch's size.


@dataclass
class ShuffleWindow:
    start: DataPosition
    sequences: Tokens  # (sequences, seq_len + 1), not yet shuffled
    first: int  # How many of them an earlier attempt took.

    @property
    def epoch(self) -> int:
        return int(self.start["epoch"])


@dataclass
class Packing:
    source: Source
    planner: Planner
    rows: "RowKind"
    eos_id: int
    seed: int
    name: str = ""  # The source's name in a mixture.

    def windows(self, position: DataPosition | None) -> Iterator[ShuffleWindow]:
        """Yield the window that `position` is in, and then all later windows of all epochs."""
        # The very first token is never a target, so it is an end-of-text and not the corpus's own.
        start = dict(position or self._epoch_start(0, pack_carry(np.array([self.eos_id]))))
        taken = start.pop("taken", 0)
        packer = self.rows.packer(self.eos_id, self.source.marks_starts, self.name)
        while True:
            for plan in self.planner.plans(start):
                packed = packer.pack(
                    unpack_carry(start["carry"]),
                    self.source.tokens(plan.addresses),
                    (self.seed, start["epoch"], start["window"]),
                    plan.ends_epoch,
                )
                after = start | plan.after
                after["carry"] = pack_carry(packed.carry)
                after["window"] += 1
                after["epoch_tokens"] += packed.tokens
                self.source.tally.report(is_final=plan.ends_epoch)
                if plan.ends_epoch:
                    packer.check_epoch(after["epoch_tokens"])
                    after = self._epoch_start(start["epoch"] + 1, after["carry"])
                yield ShuffleWindow(start, packed.sequences, min(taken, len(packed.sequences)))
                start = after
                taken = 0

    def _epoch_start(self, epoch: int, carry: str) -> DataPosition:
        return {"carry": carry, "epoch": epoch, "window": 0, "epoch_tokens": 0} | self.planner.start


class Sequences:
    """Deals out the windows' sequences, each window in a shuffled order."""

    def __init__(
        self, windows: Iterator[ShuffleWindow], seed: int, position: DataPosition | None
    ) -> None:
        self.position = position  # After the last sequence that was taken.
        self._windows = windows
        self._seed = seed
        self._window: ShuffleWindow | None = None
        self._order: NDArray[np.intp] = np.empty(0, np.intp)
        self._taken = 0

    @property
    def epoch(self) -> int:
        """The epoch of the last sequence that was taken."""
        if not self.position:
            return 0
        return int(self.position["epoch"])

    def take(self, count: int) -> Tokens:
        rows = []
        while count:
            while self._window is None or self._taken >= len(self._order):
                self._window = None  # Free its memory before the next window is made.
                self._window = next(self._windows)
                key = (self._seed, "sequences", self._window.epoch, self._window.start["window"])
                self._order = permutation(len(self._window.sequences), *key)
                self._taken = self._window.first
            chosen = self._order[self._taken : self._taken + count]
            rows.append(self._window.sequences[chosen])
            self._taken += len(chosen)
            count -= len(chosen)
            self.position = self._window.start | {"taken": self._taken}
        return np.concatenate(rows, dtype="<u4")


def past_its_window(position: DataPosition) -> DataPosition:
    """Return the position from which reading goes on with the next window."""
    return position | {"taken": 1 << 62}


def without_marks(position: DataPosition) -> DataPosition:
    """Clear `BEGINS` in the carried tokens, which a run without masks would take for ids."""
    return position | {"carry": pack_carry(unpack_carry(position["carry"]) & ~BEGINS)}


def join_blocks(head: Tokens, blocks: list[Tokens], mark_starts: bool) -> Tokens:
    """Concatenate `head` and the blocks.

    With `mark_starts`, each block begins a document: the blocks of one long text are shuffled
    apart, so a block does not continue the one before it.
    """
    dtype = np.dtype("<u4")
    if blocks and not mark_starts:
        dtype = blocks[0].dtype
    tokens = np.concatenate([head.astype(dtype), *blocks], dtype=dtype)
    if mark_starts:
        starts = np.cumsum([len(head), *map(len, blocks)])
        tokens[starts[starts < len(tokens)]] |= BEGINS
    return tokens


def mark_after_eos(tokens: Tokens, eos_id: int) -> None:
    """Mark the token after each end-of-text as the beginning of a document, in place."""
    follows_eos = (tokens[:-1] & ~BEGINS) == eos_id
    tokens[1:][follows_eos] |= BEGINS


def pack_carry(tokens: NDArray[np.integer]) -> str:
    return base64.b64encode(tokens.astype("<u4").tobytes()).decode()


def unpack_carry(carry: str) -> Tokens:
    return np.frombuffer(base64.b64decode(carry), "<u4")
