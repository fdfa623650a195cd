"""What the parts of the Trainer are handed for one call of `fit`."""

from dataclasses import dataclass

import torch

from baton.engine.attempt import RunAttempt
from baton.engine.checkpoint.hpc_checkpoint import HpcCheckpoint
from baton.engine.checkpoint.writer import CheckpointWriter
from baton.runs.checkpoints import Progress
from baton.seeds import derive_seed, reseed


@dataclass(frozen=True)
class Stage:
    """The steps of an attempt that one `fit` trains. Only a branch has more than one stage.

    Attributes:
        attempt: An attempt that has been started, and that whoever made it will end.
        pause_after: A step at which `fit` saves and returns, though the run is not finished.
        inherits_checkpoint: The checkpoint may be that of the run which this one branched from.
        warns_of_varying_kernels: False where the user has a setting of their own for that.
        first_columns: The columns with which `metrics.csv` begins.
    """

    attempt: RunAttempt
    pause_after: int | None = None
    inherits_checkpoint: bool = False
    warns_of_varying_kernels: bool = True
    first_columns: tuple[str, ...] = ()


@dataclass
class Fit:
    """The state that the loop, the restorer and the metrics share during one `fit`.

    Attributes:
        seed: The run's seed. A resumed run takes it from its checkpoint.
        seed_afterwards: Seeds the script's generators once the run has ended.
        frozen_by_script: The parameters that did not require a gradient when `fit` was called.
        attempt_seconds: Save and stop after this much training.
        validate_at_end: Validate after the last step, whether or not that is due.
    """

    stage: Stage
    saver: HpcCheckpoint
    writer: CheckpointWriter
    device: torch.device
    seed: int
    seed_afterwards: int
    frozen_by_script: set[str]
    attempt_seconds: float
    validate_at_end: bool

    @property
    def attempt(self) -> RunAttempt:
        return self.stage.attempt

    @property
    def progress(self) -> Progress:
        return self.attempt.progress

    @property
    def data_parallel_rank(self) -> int:
        """Which shard of the data this rank trains on. Random numbers differ by it."""
        return self.attempt.ranks.layout.rank

    def reseed(self, *place: object) -> None:
        """Seed the global generators from the run's seed, a place in the run, and the rank."""
        reseed(derive_seed(self.seed, *place, self.data_parallel_rank), self.device)
