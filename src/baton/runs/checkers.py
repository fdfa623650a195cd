"""Who checks a checkpoint's files: one process, the ranks of a job together, or a login node."""

import heapq
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Checkers:
    """All of them make the same calls, and get the same answers."""

    rank: int = 0
    count: int = 1
    on_each: Callable[[Callable[[], Any]], list[Any]] = lambda work: [work()]
    read_tensors: bool = True  # or else only the sizes of those files are checked

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        result: T = self.on_each(work if self.rank == 0 else lambda: None)[0]
        return result


ALONE, BY_MANIFEST = Checkers(), Checkers(read_tensors=False)


def divide(sizes: Mapping[T, int], takers: int) -> dict[T, int]:
    """Who takes each key. No share is larger than the mean by more than the largest size."""
    loads, taker_of = [(0, taker) for taker in range(takers)], {}
    for key in sorted(sizes, key=lambda key: (-sizes[key], key)):
        load, taker_of[key] = loads[0]
        heapq.heapreplace(loads, (load + sizes[key], taker_of[key]))
    return taker_of
