"""Order 1, for the runs that began with it. Nothing here may change.

Each epoch shuffles the units, and the parts of a few units at a time. Eight lanes read parts side
by side at one pace, each in a shuffled order of blocks. Validation takes the start of four units.
"""

from collections.abc import Iterator
from functools import lru_cache

from baton.data.corpus.blocks import BLOCK_CHARS, DocumentBlock
from baton.data.corpus.source import Address, HeldOut, Source
from baton.data.corpus.text_source import TextSource
from baton.data.corpus.token_source import BLOCK_TOKENS, CHARS_A_TOKEN, TokenSource
from baton.data.sampling.order import DataPosition, Plan
from baton.data.sampling.shuffles import permutation

FIRST_WINDOW_BLOCKS, WINDOW_BLOCKS = 4, 16
LANES = 8
UNITS_A_GROUP = 4
HELD_OUT_UNITS, HELD_OUT_SHARE = 4, 0.05
ROW_GROUP_STRETCH = 512

_permutation = lru_cache(maxsize=32)(permutation)


class Order1:
    def __init__(self, source: Source, seed: int) -> None:
        self._source, self._seed = source, seed
        self.start: DataPosition = {"group": 0, "parts_opened": 0, "lanes": []}

    def plans(self, start: DataPosition) -> Iterator[Plan]:
        epoch, window = start["epoch"], start["window"]
        place = {name: start[name] for name in self.start}
        lanes, unopened = list(place["lanes"]), self._unopened_parts(epoch, place)
        while True:
            blocks = WINDOW_BLOCKS if epoch else FIRST_WINDOW_BLOCKS << min(window, 8)
            room, window = min(blocks, WINDOW_BLOCKS) * BLOCK_CHARS, window + 1
            addresses: list[Address] = []
            while room > 0:
                if len(lanes) < LANES and (opened := next(unopened, None)):
                    unit, part, taken = *opened, 0
                elif lanes:
                    unit, part, taken = lanes.pop(0)
                else:
                    yield Plan(addresses, {}, True)
                    return
                address = (unit, part, self._nth_block(unit, part, taken, epoch))
                if (chars := self._source.block_chars(address)) is None:
                    if not epoch:
                        self._source.finish_part(unit, part)
                    continue
                addresses.append(address)
                lanes.append([unit, part, taken + 1])
                room -= chars
            yield Plan(addresses, place | {"lanes": list(lanes)}, False)

    def _unopened_parts(self, epoch: int, place: DataPosition) -> Iterator[tuple[int, int]]:
        """The epoch's remaining parts. Taking one moves `place` past it."""
        units = _permutation(self._source.units, self._seed, "units", epoch)
        while group := units[place["group"] * UNITS_A_GROUP :][:UNITS_A_GROUP].tolist():
            parts = [(u, part) for u in group for part in range(len(self._source.part_sizes(u)))]
            order = _permutation(len(parts), self._seed, "parts", epoch, place["group"])
            for index in order[place["parts_opened"] :]:
                place["parts_opened"] += 1
                yield parts[index]
            place.update(group=place["group"] + 1, parts_opened=0)

    def _nth_block(self, unit: int, part: int, taken: int, epoch: int) -> int:
        """The first epoch may shuffle a stretch at a time, and so start before a part is read."""
        source = self._source
        stretch = source.first_stretch(unit) if isinstance(source, Text1) and not epoch else None
        start = taken - taken % stretch if stretch else 0
        if stretch and source.block_chars((unit, part, start + stretch - 1)) is not None:
            count = stretch
        else:
            count = len(source.block_sizes(unit, part)) - start
        order = _permutation(count, self._seed, "blocks", epoch, unit, part)
        return start + int(order[taken - start]) if taken - start < count else taken


class Text1(TextSource):
    def first_stretch(self, unit: int) -> int | None:
        if self.is_dataset:
            return 1
        return ROW_GROUP_STRETCH if self.parts.is_parquet(unit) else None

    def held_out_blocks(self) -> Iterator[DocumentBlock]:
        for unit, *_ in self.held_out():
            if self.part_sizes(unit) and self.block_chars((unit, 0, 0)) is not None:
                yield self.divide((unit, 0, 0))[1]

    def held_out_key(self, address: Address | None = None) -> str:
        return "kept" if address else "held-out"

    def divide(
        self, address: Address, block: DocumentBlock | None = None
    ) -> tuple[DocumentBlock, DocumentBlock]:
        block, unit = block or self.text(address), address[0]
        if self.is_dataset or self.parts.is_parquet(unit):
            size = max(block.chars, sum(file.size for file in self.parts.units[unit]))
        else:
            size = int(self.block_sizes(unit, 0).sum())
        chars = max(1, min(BLOCK_CHARS, int(size * _shares(self.units)[unit])))
        kept, held = list(block.documents), []
        whole = range(len(kept) - block.unfinished)
        for index in whole:
            if 0 < len(kept[index]) <= chars:
                held.append(index)
                chars -= len(kept[index])
        if not held and len(whole) >= 5:
            held = [min(whole, key=lambda index: len(kept[index]))]
        if held:
            return block.without(set(held))
        cut = kept[0].rfind("\n", chars // 2, chars) + 1 or chars
        return DocumentBlock([kept[0][cut:], *kept[1:]], block.unfinished), DocumentBlock(
            [kept[0][:cut]]
        )


def held_out(source: Source) -> HeldOut:
    """A text's amounts take a scan to know, so `Text1` works those out when they are wanted."""
    amounts = dict.fromkeys(shares := _shares(source.units), 0)
    if isinstance(source, TokenSource):
        lengths = {unit: source.unit_sizes[unit] // CHARS_A_TOKEN for unit in shares}
        amounts = {
            u: min(BLOCK_TOKENS, int(lengths[u] * shares[u])) * CHARS_A_TOKEN for u in shares
        }
    return {(unit, 0, 0): (chars, chars) for unit, chars in amounts.items()}


def _shares(units: int) -> dict[int, float]:
    count = min(units, HELD_OUT_UNITS)
    share = min(0.5, HELD_OUT_SHARE * units / count)
    return {index * units // count: share for index in range(count)}
