"""Many small runs for their losses: one a core, and kept, so that a benchmark can be resumed."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.common import rows, train

# The quickstart's network, batch and Muon, with nothing but training and one validation.
QUIET = [
    "experiment=quickstart",
    "trainer.sample_tokens=0",
    "logger=none",
    "checkpoint.keep_last=1",
]


def length(steps: int) -> list[str]:
    return [f"trainer.max_steps={steps}", f"trainer.val_check_interval={steps}"]


def shape(width: int, layers: int) -> list[str]:
    """`gpt_1m` at another size. Its heads stay 32 wide."""
    sizes = {"dim": width, "n_layers": layers, "mlp_dim": 3 * width}
    sizes |= {"n_heads": width // 32, "n_kv_heads": width // 64}
    return [f"model.{name}={size}" for name, size in sizes.items()]


class Runs:
    def __init__(self, folder: Path, shared: Sequence[str]) -> None:
        self._folder, self._shared = folder, [*QUIET, *shared]
        self._losses: dict[tuple[str, ...], float] = {}

    def losses(self, runs: Iterable[Sequence[str]]) -> list[float]:
        """The last validation loss of each list of overrides."""
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            return list(pool.map(self._loss, map(tuple, runs)))

    def _loss(self, overrides: tuple[str, ...]) -> float:
        if overrides not in self._losses:
            words = [*self._shared, *overrides]
            run = self._folder / hashlib.sha256(" ".join(words).encode()).hexdigest()[:12]
            train(run, *words, OMP_NUM_THREADS="1")  # which refuses a run that is out of date
            self._losses[overrides] = loss = float(rows(run)[-1]["val/loss"])
            print(f"{loss:.4f} {' '.join(overrides)}\n", end="", flush=True)
        return self._losses[overrides]
