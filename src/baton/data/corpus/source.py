"""What an order needs of a corpus, be it text or tokens, and ways to find a place in one."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from baton.cancellation import parallel_map
from baton.data.corpus.blocks import Tokens
from baton.data.notes import Tally

Address = tuple[int, int, int]  # unit, part, block
# The least and the most characters that validation takes of a block, for those that give any.
HeldOut = dict[Address, tuple[int, int]]
# With more units than this, even a small corpus is not opened all at once.
MOST_UNITS_AT_ONCE = 320


class Source(Protocol):
    """Sizes are in characters. Only those of blocks are exact, and asking for them takes a scan."""

    units: int
    unit_sizes: Sequence[int]
    block_size: int  # What most blocks hold.
    is_small: bool  # It can be scanned whole before the first step.
    width: int  # How many parts are worth opening at one time.
    marks_starts: bool  # Its tokens say where documents begin, and end-of-text does not.
    tally: Tally
    held_out: Callable[[], HeldOut]

    def may_divide(self, unit: int) -> bool: ...
    def part_sizes(self, unit: int) -> Sequence[int]: ...
    def block_sizes(self, unit: int, part: int) -> NDArray[np.int32]: ...
    def block_chars(self, address: Address) -> int | None: ...
    def is_slow_to_scan(self, unit: int, part: int) -> bool: ...
    def finish_part(self, unit: int, part: int) -> None: ...
    def tokens(self, addresses: list[Address]) -> list[Tokens]: ...
    def held_out_tokens(self) -> Iterator[Tokens]: ...
    def remember(self, key: str, make: Callable[[], bytes]) -> bytes: ...


def front_to_back(source: Source, start: Address = (0, 0, 0)) -> Iterator[Address]:
    _, first_part, block = start
    for unit in range(start[0], source.units):
        for part in range(first_part, len(source.part_sizes(unit))):
            while source.block_chars((unit, part, block)) is not None:
                yield unit, part, block
                block += 1
            block = 0
        first_part = 0


def unit_sizes(source: Source) -> Sequence[int]:
    """Exact where the corpus is small, so that they are the same in any encoding."""

    def exact(unit: int) -> int:
        parts = range(len(source.part_sizes(unit)))
        return sum(int(source.block_sizes(unit, part).sum()) for part in parts)

    if source.is_small:
        return parallel_map(exact, range(source.units), source.width)
    return source.unit_sizes


def evenly_spaced(source: Source, count: int) -> list[Address]:
    """Places all over the corpus. One in a part that is slow to scan moves to the part's start."""
    sizes = np.array(unit_sizes(source))

    def find(number: int) -> Address:
        unit, fraction = locate(sizes, (number + 0.5) / count)
        part, fraction = locate(parts := source.part_sizes(unit), fraction)
        if not parts or source.is_slow_to_scan(unit, part):
            return unit, part, 0
        return unit, part, locate(source.block_sizes(unit, part), fraction)[0]

    return parallel_map(find, range(count), source.width)


def locate(sizes: ArrayLike, fraction: float) -> tuple[int, float]:
    """The item at that fraction of the total size, and how far into it that is."""
    ends = np.cumsum(sizes, dtype=np.int64)
    if not (len(ends) and ends[-1]):
        return 0, 0.0
    index = int(np.searchsorted(ends, point := min(fraction * ends[-1], ends[-1] - 0.5), "right"))
    start = ends[index - 1] if index else 0
    return index, float((point - start) / (ends[index] - start))


def total_chars(source: Source, places: Iterable[Address]) -> int:
    """The files' sizes, scaled by what the parts at these places turn out to hold."""
    if source.is_small:
        return sum(unit_sizes(source))
    found = guessed = 0.0
    for unit, part, _ in places:
        if sum(sizes := source.part_sizes(unit)):
            is_slow = source.is_slow_to_scan(unit, part)
            found += sizes[part] if is_slow else int(source.block_sizes(unit, part).sum())
            guessed += source.unit_sizes[unit] * sizes[part] / sum(sizes)
    return round(sum(source.unit_sizes) * found / guessed) if guessed else 0
