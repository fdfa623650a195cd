"""The last step's own weights, from a checkpoint whose stored weights are a running average."""

from collections.abc import Collection
from dataclasses import fields
from typing import Any

from torch import nn

from baton.engine.checkpoint import pickling, shards
from baton.errors import InputError
from baton.inference.pretrained import Pretrained
from baton.inference.stored_weights import _match_names
from baton.models.network import Network
from baton.runs.checkpoints import STATE


class RawWeights(Pretrained):
    """A checkpoint of a run with `WeightAveraging`, which keeps them as `current_model_state`."""

    def load_into(self, network: Network, state: dict[str, Any]) -> Collection[str]:
        assert self.checkpoint
        folder = self.checkpoint.path
        references = {"raw": pickling.load(folder / STATE)["current_model_state"]}
        raw = shards.join(references, folder, nn.Module())["raw"]
        _, stored_names = _match_names(list(state), set(raw))
        filled = {name: raw[stored] for name, stored in stored_names.items() if stored in raw}
        network.module.load_state_dict(filled, strict=False)
        return filled.keys()


def with_raw_weights(model: Pretrained) -> Pretrained:
    """Return the model as its last step left it. Without weight averaging, that is `model`."""
    checkpoint = model.checkpoint
    if not (checkpoint and checkpoint.progress().averaged_weights):
        return model
    damage = checkpoint.verify()  # opening a model leaves out the files that hold these weights
    if damage:
        raise InputError(f"{checkpoint.path} is damaged: {damage}.")
    return RawWeights(**{each.name: getattr(model, each.name) for each in fields(model)})
