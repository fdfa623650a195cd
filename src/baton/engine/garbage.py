"""Garbage collected by all ranks after the same steps, since all wait for any one that pauses."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# Steps between two collections of each generation. The oldest holds all that was imported.
_PERIODS = (1, 10, 1000)


@contextmanager
def collected_after(step: int, world_size: int) -> Iterator[None]:
    """Python's own schedule holds outside the step, and for a lone process, which delays nobody."""
    if world_size == 1 or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
        gc.collect(max(age for age, period in enumerate(_PERIODS) if step % period == 0))
    finally:
        gc.enable()
