"""What the datamodule hands to a step."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.data.blocks import Tokens
from baton.models.loss import IGNORE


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
    """It unpacks as `inputs, targets`."""

    inputs: Tensor
    targets: Tensor
    positions: Tensor | None = None

    def __getitem__(self, index: int) -> Tensor:
        return (self.inputs, self.targets)[index]

    def to(self, device: torch.device) -> "ValidationBatch":
        return _moved(self, device)


def _moved(batch: Any, device: torch.device) -> Any:
    tensors = {name: value for name, value in vars(batch).items() if isinstance(value, Tensor)}
    return replace(batch, **{k: v.to(device, non_blocking=True) for k, v in tensors.items()})


def positions_in(rows: Any, eos_id: int) -> NDArray[np.int64]:
    places = np.arange(rows.shape[1] - 1)
    begins = np.roll(rows[:, :-1] == eos_id, 1, axis=1)
    return places - np.maximum.accumulate(places * begins, axis=1)


class ValidationBatches:
    """(inputs, targets), as many on every rank: sharded ranks must run each forward together."""

    def __init__(self, tokens: Tokens, seq_len: int, rows: int, rank: int, world_size: int) -> None:
        scored = len(tokens) - 1
        per_rank = -(-scored // (seq_len * world_size))

        def share(ids: Tokens, padding: int) -> tuple[Tensor, ...]:
            padded = np.full(per_rank * world_size * seq_len, padding, np.int64)
            padded[:scored] = ids
            ours = torch.from_numpy(padded.reshape(-1, seq_len)[rank::world_size].copy())
            return tuple(ours.split(rows))

        self._batches = list(zip(share(tokens[:-1], 0), share(tokens[1:], IGNORE), strict=True))

    def replace_unscored(self, other: "ValidationBatches") -> None:
        """A rank's last batch may be all padding, whose mean loss is not a number."""
        if (self._batches[-1][1] == IGNORE).all():
            self._batches[-1] = other._batches[0]

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        return iter(self._batches)

    def mask(self, eos_id: int) -> None:
        self._batches = [
            ValidationBatch(
                x, y, torch.from_numpy(positions_in(np.pad(x, ((0, 0), (0, 1))), eos_id))
            )
            for x, y in self._batches
        ]
