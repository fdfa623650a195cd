"""From an order's windows of blocks to shuffled sequences, and the position after each.

What is left over of a window starts the next, so each token is a target once an epoch.
Conversations are never split, so they leave nothing over.
"""

import base64
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from baton.config.schema import DataConfig
from baton.data.chat.packing import PackingLog, no_replies, pack_whole
from baton.data.corpus.blocks import BEGINS, Tokens
from baton.data.corpus.source import Source
from baton.data.notes import say_once
from baton.data.sampling.order import DataPosition, Plan
from baton.data.sampling.shuffles import permutation
from baton.errors import InputError


class Planner(Protocol):
    start: DataPosition  # Of an epoch.

    def plans(self, start: DataPosition) -> Iterator[Plan]: ...


@dataclass
class ShuffleWindow:
    start: DataPosition  # With `carry`, the tokens left over from the window before, in base 64.
    sequences: Tokens  # (sequences, seq_len + 1): a view of the tokens, not yet shuffled
    first: int  # How many of them an earlier attempt took.

    @property
    def epoch(self) -> int:
        return int(self.start["epoch"])


@dataclass
class Packing:
    source: Source
    planner: Planner
    config: DataConfig
    eos_id: int
    seed: int
    name: str = ""  # In a mixture, where a source needs to fill only a sequence.

    def windows(self, position: dict[str, Any] | None) -> Iterator[ShuffleWindow]:
        # The first token is an input only, so the stream starts with one that is not the corpus's.
        start = dict(position or self._epoch_start(0, pack_carry(np.array([self.eos_id]))))
        taken, seq_len = start.pop("taken", 0), self.config.seq_len
        chat_log = PackingLog(self.name, seq_len)
        while True:
            for addresses, place, ends_epoch in self.planner.plans(start):
                carry = unpack_carry(start["carry"])
                blocks = self.source.tokens(addresses)
                if self.config.rows == "chat":
                    key = self.seed, "conversations", start["epoch"], start["window"]
                    tokens = np.concatenate([carry[:0], *blocks])
                    sequences, counts = pack_whole(tokens, seq_len, self.eos_id, *key)
                    chat_log.add(counts, ends_epoch)
                    left, added = carry, len(sequences) * seq_len
                else:
                    tokens = join(carry, blocks, self.config.mask_documents)
                    if self.config.mask_documents and not self.source.marks_starts:
                        mark_after(tokens, self.eos_id)
                    sequences = _overlapping(tokens, seq_len)
                    left, added = tokens[len(sequences) * seq_len :], len(tokens) - len(carry)
                del blocks, tokens  # to spare memory while this waits
                after: DataPosition = start | place | {"carry": pack_carry(left)}
                after["window"] += 1
                after["epoch_tokens"] += added
                self.source.tally.report(ends_epoch)
                if ends_epoch:
                    self._check_size(after["epoch_tokens"])
                    after = self._epoch_start(start["epoch"] + 1, after["carry"])
                yield ShuffleWindow(start, sequences, min(taken, len(sequences)))
                start, taken = after, 0

    def _epoch_start(self, epoch: int, carry: str) -> DataPosition:
        return {"carry": carry, "epoch": epoch, "window": 0, "epoch_tokens": 0} | self.planner.start

    def _check_size(self, tokens: int) -> None:
        rows, seq_len = self.config.batch_size, self.config.seq_len
        if self.config.rows == "chat":  # each epoch packs differently, so any size must do
            if not tokens:
                raise no_replies(seq_len, "to train on")
            if not self.name and tokens < rows * seq_len:
                say_once(
                    logging.WARNING,
                    "The conversations fill less than one batch, which will repeat some of them. "
                    "Lower datamodule.batch_size or datamodule.seq_len.",
                )
            return
        if self.name and tokens < seq_len:
            raise InputError(
                f"datamodule.mixture.{self.name} is too small for one sequence: it has {tokens} "
                f"training tokens, and datamodule.seq_len is {seq_len}."
            )
        if not self.name and tokens < rows * seq_len:
            raise InputError(
                f"The corpus is too small for one batch: it has {tokens} training tokens, and "
                f"datamodule.batch_size x datamodule.seq_len is {rows} x {seq_len} "
                f"= {rows * seq_len}. Add text, or lower one of the two."
            )


class Sequences:
    """Deals out the windows' sequences, each window in a shuffled order."""

    def __init__(
        self, windows: Iterator[ShuffleWindow], seed: int, position: DataPosition | None
    ) -> None:
        self._windows, self._seed, self.position = windows, seed, position
        self._window: ShuffleWindow | None = None
        self._order: NDArray[np.intp] = np.empty(0, np.intp)
        self._taken = 0

    @property
    def epoch(self) -> int:
        """Of the last one that was taken."""
        return int(self.position["epoch"]) if self.position else 0

    def take(self, count: int) -> Tokens:
        rows = []
        while count:
            while not (self._window and self._taken < len(self._order)):
                self._window = None  # before the next one is made, to spare memory
                self._window = window = next(self._windows)
                key = (self._seed, "sequences", window.epoch, window.start["window"])
                self._order, self._taken = permutation(len(window.sequences), *key), window.first
            chosen = self._order[self._taken : self._taken + count]
            rows.append(self._window.sequences[chosen])
            self._taken, count = self._taken + len(chosen), count - len(chosen)
            self.position = self._window.start | {"taken": self._taken}
        return np.concatenate(rows, dtype="<u4")


def past_its_window(position: DataPosition) -> DataPosition:
    return position | {"taken": 1 << 62}


def without_marks(position: DataPosition) -> DataPosition:
    """For a reader that masks no documents, and would take a mark for part of an id."""
    return position | {"carry": pack_carry(unpack_carry(position["carry"]) & ~BEGINS)}


def join(head: Tokens, blocks: list[Tokens], marks_starts: bool) -> Tokens:
    """A long text's blocks, and a token file's, are shuffled apart: each begins a document."""
    dtype = blocks[0].dtype if blocks and not marks_starts else np.dtype("<u4")
    tokens = np.concatenate([head.astype(dtype), *blocks], dtype=dtype)
    if marks_starts:
        starts = np.cumsum([len(head), *map(len, blocks)])
        tokens[starts[starts < len(tokens)]] |= BEGINS
    return tokens


def mark_after(tokens: Tokens, eos_id: int) -> None:
    """A document begins after each end-of-text."""
    tokens[1:][(tokens[:-1] & ~BEGINS) == eos_id] |= BEGINS


def _overlapping(tokens: Tokens, seq_len: int) -> Tokens:
    """Neighbours share one token, so that each token is a target exactly once."""
    count, step = (len(tokens) - 1) // seq_len, tokens.itemsize
    return np.lib.stride_tricks.as_strided(
        tokens, (count, seq_len + 1), (seq_len * step, step), writeable=False
    )


def pack_carry(tokens: NDArray[np.integer]) -> str:
    return base64.b64encode(tokens.astype("<u4").tobytes()).decode()


def unpack_carry(carry: str) -> Tokens:
    return np.frombuffer(base64.b64decode(carry), "<u4")
