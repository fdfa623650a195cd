"""The forms in which a datamodule may give a batch of tokens."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from baton.data.datamodule import Batch
from baton.errors import InputError
from baton.models.loss import IGNORE


def inputs_and_targets(batch: Any) -> tuple[Tensor, Tensor]:
    """Each (B, T). A target of -100 is not scored."""
    found = batch
    if isinstance(batch, Batch):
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


def _is_tokens(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 2 and not value.is_floating_point()
