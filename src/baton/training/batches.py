"""The forms in which a datamodule may give a batch of tokens, and a rank's passes over it."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor

from baton.data.batches import Batch, ValidationBatch
from baton.errors import InputError
from baton.models.loss import IGNORE


def inputs_and_targets(batch: Any) -> tuple[Tensor, Tensor]:
    """Each (B, T). A target of -100 is not scored."""
    found = batch
    if isinstance(batch, Batch | ValidationBatch):
        return batch.inputs, batch.targets
    if isinstance(batch, Mapping) and "targets" in batch:
        found = batch.get("inputs", batch.get("input_ids")), batch["targets"]
    elif isinstance(batch, Mapping) and "input_ids" in batch:  # the labels are not yet shifted
        labels = batch.get("labels", batch["input_ids"])
        if "attention_mask" in batch:
            if (batch["attention_mask"].long().diff() > 0).any():
                raise InputError("The network is given no attention_mask, so pad on the right.")
            labels = labels.masked_fill(batch["attention_mask"] == 0, IGNORE)
        found = batch["input_ids"][:, :-1], labels[:, 1:]
    elif isinstance(batch, tuple | list) and len(batch) == 1:
        found = batch[0]
    if isinstance(found, Tensor) and found.ndim == 2:
        found = found[:, :-1], found[:, 1:]
    is_pair = isinstance(found, tuple | list) and len(found) == 2
    if not (is_pair and all(map(_is_tokens, found)) and found[0].shape == found[1].shape):
        raise InputError(
            "A datamodule's batch must be integer tokens (B, T + 1), a pair of inputs and targets "
            f"(B, T), or a dict with input_ids and perhaps labels. This is a "
            f"{type(batch).__name__} of another form, which needs a LightningModule as `model`."
        )
    return found[0].long(), found[1].long()


def positions_of(batch: Any) -> Tensor | None:
    return batch.positions if isinstance(batch, Batch | ValidationBatch) else None


def mean_targets(batch: Batch, ranks: int) -> float:
    """The scored targets of the global batch, as a mean over the ranks."""
    if batch.scored is None:  # the same number, rounded as stored runs had it
        return batch.targets.numel() / batch.weight
    return batch.global_targets / ranks


def micro_batches(
    inputs: Tensor, targets: Tensor, positions: Tensor | None, size: int | None, most_rows: int
) -> list[tuple[Tensor, Tensor, Tensor | None]]:
    """As many on every rank, since sharded ranks must make each pass together.

    No row is ever padding, which a network's own loss would count. A rank that has run out of
    rows goes over its first ones again, and scores nothing.
    """
    if not size:
        return [(inputs, targets, positions)]
    shares = (slice(start, start + size) for start in range(0, max(1, len(inputs)), size))
    passes = [(inputs[s], targets[s], None if positions is None else positions[s]) for s in shares]
    missing = -(-most_rows // size) - len(passes)
    inputs, targets, positions = passes[0]
    return passes + [(inputs, torch.full_like(targets, IGNORE), positions) for _ in range(missing)]


class WeighShares(Callback):
    """For a user's LightningModule, whose ranks are averaged as if their shares were equal."""

    weight: float | Tensor = 1.0

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, *args: Any) -> None:
        if isinstance(batch, Batch):
            self.weight = batch.weight
            if batch.scored is not None:
                self.weight = batch.scored.sum() / mean_targets(batch, trainer.world_size)

    def on_before_backward(self, trainer: Trainer, module: Any, loss: Tensor) -> None:
        if isinstance(self.weight, Tensor) or self.weight != 1:
            loss.register_hook(lambda gradient: gradient * self.weight)


def _is_tokens(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 2 and not value.is_floating_point()
