"""The checks of `baton doctor`."""

from dataclasses import dataclass

GPUS, RANKS, RESUME = "torch and GPUs", "ranks", "exact resume"
ATTENTION = "attention"


@dataclass
class Check:
    check: str
    ok: bool
    detail: str  # what was found, and after a failure what to do
