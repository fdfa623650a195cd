"""Seeds that follow from a place in the run, so that no generator's state need be saved."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(*parts: object) -> int:
    digest = hashlib.sha256(repr(parts).encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 1


def reseed(seed: int, device: torch.device | None = None) -> None:
    """Seed the global generators of Python, NumPy and torch, and that of `device`."""
    random.seed(seed)
    np.random.seed([seed >> 32, seed % 2**32])
    torch.default_generator.manual_seed(seed)
    if device and device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """`reseed` for a while, after which the generators go on as they would have."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    reseed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
