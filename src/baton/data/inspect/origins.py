"""Which file each token of a batch came from. Training records none of this.

Packing goes by lengths and flags alone. So it is run again on serial numbers in place of ids, and
each number leads back to a place in a block.
"""

import logging
from bisect import bisect_right
from collections import deque
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice
from typing import cast

import numpy as np

from baton.cancellation import interruptibly
from baton.data.corpus.blocks import BEGINS, UNSCORED, Tokens
from baton.data.corpus.source import Address, Source
from baton.data.inspect.block_files import UNKNOWN, BlockFiles
from baton.data.sampling.order import DataPosition
from baton.data.sampling.packing import Sequences, pack_carry, unpack_carry
from baton.data.sampling.stream import CorpusReader
from baton.errors import BatonError

log = logging.getLogger(__name__)

FLAGS = BEGINS | UNSCORED
NO_FILE = ""  # Of padding, and of the token that opens a run.
# Finding the window before means planning the epoch again, which an empty cache makes slow.
REPLANNING_SECONDS = 20.0


class Origins:
    """Stands in for a stream's source, and gives each token's number with that token's flags."""

    def __init__(self, stream: CorpusReader, seed: int, position: DataPosition | None) -> None:
        self._stream, self._position = stream, position
        self._packing = stream.packing(seed)
        self.tally, self.marks_starts = stream.train.tally, stream.train.marks_starts
        self._carry = unpack_carry(position["carry"] if position else "")
        # Number 0 has no file. The carried tokens follow, and then each block from its first.
        self._firsts = [1 + len(self._carry)]
        self._addresses: list[Address] = []
        self._file_at = BlockFiles(stream).file_at

    def sequences(self) -> Sequences:
        start = self._position
        start = start and start | {"carry": pack_carry(np.arange(1, self._firsts[0]))}
        packing = replace(self._packing, source=cast(Source, self), eos_id=0)
        return Sequences(packing.windows(start), packing.seed, start)

    def tokens(self, addresses: list[Address]) -> list[Tokens]:
        numbered = []
        for address, block in zip(addresses, self._stream.train.tokens(addresses), strict=True):
            self._addresses.append(address)
            self._firsts.append(self._firsts[-1] + len(block))
            numbers = np.arange(self._firsts[-2], self._firsts[-1], dtype="<u4")
            numbered.append(numbers | block & FLAGS)
        return numbered

    def file_of(self, number: int) -> str | None:
        if number < self._firsts[0]:
            return self._carried_files[number - 1] if number else NO_FILE
        index = bisect_right(self._firsts, number) - 1
        return self._file_at(self._addresses[index], number - self._firsts[index])

    @cached_property
    def _carried_files(self) -> list[str | None]:
        """A position has these tokens, but not their blocks: the last ones before its window."""
        start, left = self._position or {}, self._carry & ~FLAGS
        if not (start["epoch"] or start["window"]):
            return [NO_FILE]
        epoch = {"epoch": start["epoch"] - (not start["window"]), "window": 0}
        planner = self._packing.planner
        plans = islice(planner.plans(epoch | planner.start), start["window"] or None)
        addresses = chain.from_iterable(plan.addresses for plan in plans)
        files: list[str | None] = []
        try:
            last = interruptibly(lambda: deque(addresses, len(left) + 64), REPLANNING_SECONDS)
            while last and len(left):
                [block] = self._stream.train.tokens([address := last.pop()])
                first = max(0, len(block) - len(left))
                left, tail = np.split(left, [len(left) - len(block) + first])
                if not np.array_equal(tail, block[first:] & ~FLAGS):
                    break
                files[:0] = (self._file_at(address, offset) for offset in range(first, len(block)))
        except (TimeoutError, BatonError) as error:
            log.warning("Some tokens were not traced to the window before: %s", error)
        return [*[UNKNOWN] * (len(self._carry) - len(files)), *files]
