"""What the datamodule hands to a step."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.config.schema import DataConfig
from baton.data.corpus.blocks import BEGINS, UNSCORED, Tokens
from baton.models.loss import IGNORE

AnyBatch = TypeVar("AnyBatch", "Batch", "ValidationBatch")


@dataclass
class Batch:
    tokens: Tensor  # (this rank's rows, seq_len + 1)
    epoch: int  # From 0: the epoch in which the batch was completed.
    ends_epoch: bool  # The next batch belongs to a later epoch.
    digest: str  # Of the global batch, so the same on every rank and at any world size.
    position: dict[str, Any]  # Where the stream stands after this batch.
    # Where the batch does not divide, the last ranks have one row fewer.
    weight: float = 1.0  # This rank's rows, against the mean of all ranks.
    most_rows: int = 0  # Of any rank.
    # With masks, each input's place in its document: a 0 begins one.
    positions: Tensor | None = None
    sources: tuple[str, ...] = ()  # In a mixture, each row's.
    # With conversations: which targets are scored, and how many are in the global batch.
    scored: Tensor | None = None
    global_targets: int = 0

    @property
    def inputs(self) -> Tensor:
        return self.tokens[:, :-1]

    @property
    def targets(self) -> Tensor:
        """-100 where one is not scored."""
        shifted = self.tokens[:, 1:]
        return shifted if self.scored is None else torch.where(self.scored, shifted, IGNORE)

    def __getitem__(self, index: int) -> Tensor:
        """So that `inputs, targets = batch` serves for training as it does for validation."""
        return (self.inputs, self.targets)[index]

    def to(self, device: torch.device) -> "Batch":
        return _moved(self, device)


@dataclass
class ValidationBatch:
    """With masks or a mixture, in place of the pair `inputs, targets`. It unpacks as that does."""

    inputs: Tensor
    targets: Tensor
    positions: Tensor | None = None
    source: str = ""

    def __getitem__(self, index: int) -> Tensor:
        return (self.inputs, self.targets)[index]

    def to(self, device: torch.device) -> "ValidationBatch":
        return _moved(self, device)


def as_tensors(rows: Tokens, config: DataConfig) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Packed rows' ids; with masks their inputs' positions; with chat, which targets count."""
    if not config.masked_by:
        return torch.from_numpy(rows.astype(np.int64)), None, None
    ids, places = (rows & ~(BEGINS | UNSCORED)).astype(np.int64), np.arange(rows.shape[1] - 1)
    positions = places - np.maximum.accumulate(places * (rows[:, :-1] >= BEGINS), axis=1)
    scored = torch.from_numpy(is_scored(rows)) if config.has_chat else None
    return torch.from_numpy(ids), torch.from_numpy(positions), scored


def is_scored(rows: Tokens) -> NDArray[np.bool_]:
    return ~(rows[:, 1:] & UNSCORED).astype(bool)


class ValidationBatches:
    """As many on every rank: sharded ranks must run each forward together."""

    def __init__(self, config: DataConfig, rank: int, world_size: int, scores_all: bool) -> None:
        """`scores_all` replaces a batch of padding alone, whose mean loss is not a number."""
        self._config, self._rank, self._world_size = config, rank, world_size
        self._scores_all = scores_all
        self._batches: list[ValidationBatch] = []

    def add(self, source: str, sequences: Tokens, rows_a_batch: int) -> None:
        count, ranks = len(sequences), self._world_size
        rows = np.full((-(-count // ranks) * ranks, sequences.shape[1]), UNSCORED, np.uint32)
        rows[:count] = sequences
        ids, positions, _ = as_tensors(rows & ~UNSCORED, self._config)
        inputs, targets = ids[:, :-1], ids[:, 1:].where(torch.from_numpy(is_scored(rows)), IGNORE)
        for chosen in torch.arange(self._rank, len(rows), ranks).split(rows_a_batch):
            if self._scores_all and chosen[0] >= count:
                chosen = torch.zeros(1, dtype=torch.long)
            places = None if positions is None else positions[chosen]
            self._batches.append(ValidationBatch(inputs[chosen], targets[chosen], places, source))

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[ValidationBatch | tuple[Tensor, Tensor]]:
        is_plain = not (self._config.mixture or self._config.masked_by)
        return ((each.inputs, each.targets) if is_plain else each for each in self._batches)


def _moved(batch: AnyBatch, device: torch.device) -> AnyBatch:
    tensors = {name: value for name, value in vars(batch).items() if isinstance(value, Tensor)}
    moved: dict[str, Any] = {k: v.to(device, non_blocking=True) for k, v in tensors.items()}
    return replace(batch, **moved)
