"""What the datamodule hands to a step."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from baton.config.schema import DataConfig
from baton.data.blocks import Tokens
from baton.data.packing import BEGINS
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
    # With `mask_documents`, each input's place in its document: a 0 begins one.
    positions: Tensor | None = None
    sources: tuple[str, ...] = ()  # In a mixture, each row's.

    @property
    def inputs(self) -> Tensor:
        return self.tokens[:, :-1]

    @property
    def targets(self) -> Tensor:
        return self.tokens[:, 1:]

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


def ids_and_positions(rows: Tokens, eos_id: int | None) -> tuple[Tensor, Tensor | None]:
    """Packed rows as tensors. With `eos_id`, each input's place in its document too."""
    if eos_id is None:
        return torch.from_numpy(rows.astype(np.int64)), None
    ids, places = (rows & ~BEGINS).astype(np.int64), np.arange(rows.shape[1] - 1)
    begins = np.roll(ids[:, :-1] == eos_id, 1, axis=1) | (rows[:, :-1] >= BEGINS)
    positions = places - np.maximum.accumulate(places * begins, axis=1)
    return torch.from_numpy(ids), torch.from_numpy(positions)


class ValidationBatches:
    """As many on every rank: sharded ranks must run each forward together."""

    def __init__(
        self, config: DataConfig, eos_id: int, rank: int, world_size: int, scores_all: bool
    ) -> None:
        """`scores_all` replaces a batch of padding alone, whose mean loss is not a number."""
        self._config, self._rank, self._world_size = config, rank, world_size
        self._eos_id, self._scores_all = eos_id if config.mask_documents else None, scores_all
        self._batches: list[ValidationBatch] = []

    def add(self, source: str, tokens: Tokens, rows_a_batch: int) -> None:
        """`val_tokens` of them, in sequences that are evenly spaced where there are more."""
        seq_len, ranks = self._config.seq_len, self._world_size
        scored = min(len(tokens) - 1, self._config.val_tokens)
        count = -(-scored // seq_len)
        starts = np.arange(count) * max(count, (len(tokens) - 1) // seq_len) // count * seq_len
        rows = np.zeros((-(-count // ranks) * ranks, seq_len + 1), np.uint32)
        rows[:count] = tokens.take(starts[:, None] + np.arange(seq_len + 1), mode="clip")
        ids, positions = ids_and_positions(rows, self._eos_id)
        inputs, targets = ids[:, :-1].clone(), ids[:, 1:].clone()
        inputs.view(-1)[scored:], targets.view(-1)[scored:] = 0, IGNORE
        for chosen in torch.arange(self._rank, len(rows), ranks).split(rows_a_batch):
            if self._scores_all and chosen[0] >= count:
                chosen = torch.zeros(1, dtype=torch.long)
            places = None if positions is None else positions[chosen]
            self._batches.append(ValidationBatch(inputs[chosen], targets[chosen], places, source))

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[ValidationBatch | tuple[Tensor, Tensor]]:
        is_plain = not (self._config.mixture or self._config.mask_documents)
        return ((each.inputs, each.targets) if is_plain else each for each in self._batches)


def _moved(batch: AnyBatch, device: torch.device) -> AnyBatch:
    tensors = {name: value for name, value in vars(batch).items() if isinstance(value, Tensor)}
    moved: dict[str, Any] = {k: v.to(device, non_blocking=True) for k, v in tensors.items()}
    return replace(batch, **moved)
