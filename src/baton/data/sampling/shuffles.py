"""Seeded orders that no upgrade of a library's generator can change. Both are stored formats."""

import numpy as np
import xxhash
from numpy.typing import NDArray

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio


def permutation(length: int, *key: int | str) -> NDArray[np.intp]:
    """Sort by SplitMix64 hashes."""
    state = _golden_steps(length, key)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return np.argsort(state ^ (state >> np.uint64(31)))  # The hash is one-to-one: no ties.


def spread(length: int, *key: int | str) -> NDArray[np.intp]:
    """A permutation of which any stretch lies evenly over the whole, as a random one does not."""
    return np.argsort(_golden_steps(length, key))


def spread_fractions(length: int, *key: int | str) -> list[float]:
    """From 0 to 1, and any few neighbours lie evenly over that range."""
    return [step / 2**64 for step in _golden_steps(length, key).tolist()]


def _golden_steps(length: int, key: tuple[int | str, ...]) -> NDArray[np.uint64]:
    start = np.uint64(xxhash.xxh64_intdigest("/".join(map(str, key)).encode()))
    return np.arange(1, length + 1, dtype=np.uint64) * _GOLDEN + start
