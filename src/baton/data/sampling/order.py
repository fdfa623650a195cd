"""Order 2: which blocks make up each window, as a pure function of the seed and the corpus.

The corpus is laid end to end and cut into lanes. Each lane goes through its own parts, one at a
time, on a clock that runs from 0 to 1 over the epoch, whatever the lane's size. The block that is
due first comes next, so any window holds its share of every lane.

All of this is a stored format: a checkpoint's position means something only under these rules.
"""

import heapq
from collections import defaultdict, deque
from collections.abc import Iterator
from functools import cached_property
from itertools import chain, count, islice
from typing import Any, NamedTuple

from baton.cancellation import parallel_map
from baton.data.corpus.source import Address, Source, locate
from baton.data.sampling.shuffles import spread, spread_fractions

WINDOW_BLOCKS = 64
FEWEST_LANES, MOST_LANES = 8, 64
OPEN_CHARS = 1 << 30  # What the lanes' first parts may hold, since each is scanned at the start.
_AHEAD = 2  # Blocks that a lane looks ahead, so that many lanes open their next parts together.

DataPosition = dict[str, Any]


class Plan(NamedTuple):
    """Of one window."""

    addresses: list[Address]
    after: DataPosition
    ends_epoch: bool


class Lane(NamedTuple):
    """Some small units, or one of the equal shares of a large unit's parts."""

    units: list[int]
    share: int = 0
    shares: int = 1


class Stretch(NamedTuple):
    """A part, as a lane comes to it."""

    unit: int
    part: int
    time: float  # How much of the epoch it takes.
    at: list[int]  # Which of the lane's units, and of that unit's parts, it is.
    following: list[int]


class Due(NamedTuple):
    time: float
    lane: int
    address: Address
    chars: int
    after: list[Any]  # The lane's clock, and how many units, parts and blocks lie behind it.


class Order:
    def __init__(self, source: Source, seed: int, open_files: int | None = None) -> None:
        self._source, self._seed, self._open_files = source, seed, open_files
        self.start: DataPosition = {"order": 2, "lanes": []}

    def plans(self, start: DataPosition) -> Iterator[Plan]:
        """The rest of the epoch."""
        epoch, lanes = start["epoch"], range(len(self.lanes))
        places = list(start["lanes"]) or [[0.0, 0, 0, 0] for _ in lanes]
        phases = spread_fractions(len(lanes), self._seed, "phases", epoch)
        walks = [self._walk(lane, epoch, phases[lane], places[lane]) for lane in lanes]
        queue = _merge(walks, self._source.width)
        due, room = next(queue, None), WINDOW_BLOCKS * self._source.block_size
        while True:
            addresses, chars, began = [], 0, due.time if due else 0.0
            # A short last window would be a poor sample, so the one before it takes its blocks.
            for most in (room, 3 * room):
                while due and chars < most:
                    addresses.append(due.address)
                    places[due.lane], chars = due.after, chars + due.chars
                    due = next(queue, None)
                if not (due and 0 < 1 - due.time < 0.7 * (due.time - began)):
                    break
            yield Plan(addresses, {"lanes": list(places)}, due is None)
            if due is None:
                return

    def parts_before(self, time: float) -> list[tuple[int, int, float]]:
        """The parts that the first epoch has entered by then, and how much of each it has read."""

        def in_lane(lane: int) -> list[tuple[int, int, float]]:
            clock, parts = 0.0, []
            for stretch in self._stretches(lane, 0, 0, 0):
                parts.append((stretch.unit, stretch.part, min(1, (time - clock) / stretch.time)))
                if (clock := clock + stretch.time) >= time:
                    break
            return parts

        return [*chain(*parallel_map(in_lane, range(len(self.lanes)), self._source.width))]

    def blocks(
        self, unit: int, part: int, epoch: int, taken: int = 0
    ) -> Iterator[tuple[int, int, int]]:
        """Each block's number and size, and the part's size. A download is read as it arrives."""
        source = self._source
        if epoch == 0 and source.is_slow_to_scan(unit, part):
            guess = source.part_sizes(unit)[part]
            for block in count(taken):
                if (chars := source.block_chars((unit, part, block))) is None:
                    return
                yield block, chars, guess
        sizes = source.block_sizes(unit, part)
        whole = int(sizes.sum())
        for block in map(int, spread(len(sizes), self._seed, "blocks", epoch, unit, part)[taken:]):
            yield block, int(sizes[block]), whole

    @cached_property
    def width(self) -> int:
        """How many lanes to aim at: fewer, if opening that many parts would take too long."""
        sizes = self._source.unit_sizes
        if self._open_files or sum(sizes) <= OPEN_CHARS:
            return self._open_files or MOST_LANES
        part = max(self._source.part_sizes(locate(sizes, 0.5)[0]), default=1)
        return max(FEWEST_LANES, min(MOST_LANES, OPEN_CHARS // max(1, part)))

    @cached_property
    def lanes(self) -> list[Lane]:
        source, sizes = self._source, self._source.unit_sizes
        each = max(1, sum(sizes)) / self.width
        has_room = source.is_small or source.units <= self.width
        lanes, small, filled = [], defaultdict(list), 0
        for unit, size in enumerate(sizes):
            if has_room or size >= each:
                shares = max(1, round(size / each)) if source.may_divide(unit) else 1
                lanes += [Lane([unit], share, shares) for share in range(shares)]
            else:
                small[(filled + size / 2) // each].append(unit)
                filled += size
        return sorted(lanes + [Lane(units) for units in small.values()])

    def _walk(self, lane: int, epoch: int, phase: float, place: list[Any]) -> Iterator[Due]:
        clock, units_done, parts_done, taken = place
        for unit, part, time, at, following in self._stretches(lane, epoch, units_done, parts_done):
            is_scanned = epoch or not self._source.is_slow_to_scan(unit, part)
            total = len(self._source.block_sizes(unit, part)) if is_scanned else None
            for block, chars, whole in self.blocks(unit, part, epoch, taken):
                step, taken = time * chars / max(1, whole), taken + 1
                # Past a finished part, so that a resume need not open it.
                after = [clock + step, *([*following, 0] if taken == total else [*at, taken])]
                if taken == total and not epoch:
                    self._source.finish_part(unit, part)
                yield Due(clock + phase * step, lane, (unit, part, block), chars, after)
                clock += step
            if not (epoch or total):
                self._source.finish_part(unit, part)
            taken = 0

    def _stretches(
        self, lane: int, epoch: int, units_done: int, parts_done: int
    ) -> Iterator[Stretch]:
        (units, share, shares), source = self.lanes[lane], self._source
        lane_size = sum(source.unit_sizes[unit] or 1 for unit in units)
        order = spread(len(units), self._seed, "units", epoch, lane)
        for done in range(units_done, len(units)):
            sizes = source.part_sizes(unit := units[order[done]])
            parts = range(len(sizes) * share // shares, len(sizes) * (share + 1) // shares)
            time = (source.unit_sizes[unit] or 1) / lane_size
            whole = sum(sizes[part] or 1 for part in parts)
            turns = spread(len(parts), self._seed, "parts", epoch, unit, share)
            for turn in range(parts_done, len(parts)):
                part = parts[turns[turn]]
                following = [done, turn + 1] if turn + 1 < len(parts) else [done + 1, 0]
                yield Stretch(
                    unit, part, time * (sizes[part] or 1) / whole, [done, turn], following
                )
            parts_done = 0


def _merge(walks: list[Iterator[Due]], threads: int) -> Iterator[Due]:
    """`heapq.merge`, but when one lane runs dry, all that soon would are filled at once."""
    ready: list[deque[Due]] = [deque() for _ in walks]
    open_lanes = set(range(len(walks)))

    def top_up(lane: int) -> None:
        ready[lane].extend(islice(walks[lane], _AHEAD - len(ready[lane])))
        if len(ready[lane]) < _AHEAD:
            open_lanes.discard(lane)

    def lane_of(lane: int) -> Iterator[Due]:
        while ready[lane] or lane in open_lanes:
            if not ready[lane]:
                parallel_map(top_up, [n for n in open_lanes if len(ready[n]) < _AHEAD], threads)
            if ready[lane]:
                yield ready[lane].popleft()

    return heapq.merge(*map(lane_of, range(len(walks))))
