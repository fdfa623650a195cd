"""The weights of a checkpoint, read into a network that is not being resumed."""

import logging
from typing import Any

from torch import nn

from baton.errors import InputError
from baton.runs.checkpoints import STATE, Checkpoint
from baton.runs.tensors import load_tensors, tensor_names

log = logging.getLogger(__name__)


def read_checkpoint(checkpoint: Checkpoint, module: nn.Module, state: dict[str, Any]) -> list[str]:
    """Fill this rank's shards of `state`, which is `module`'s. Returns the names filled."""
    stored = tensor_names(checkpoint.weights_dir)
    prefix, stored_names = _match_names(list(state), stored)
    dropped = {name for name in stored if name.startswith(prefix)} - set(stored_names.values())
    if dropped:
        raise InputError(
            f"{checkpoint.path} has the weight {min(dropped)}, for which this network has no "
            "place. Give it the classes and arguments that it was trained with."
        )
    filled = [name for name in state if stored_names[name] in stored]
    load_tensors(checkpoint.weights_dir, {stored_names[name]: state[name] for name in filled})
    extras = [name for name in state if name.endswith("_extra_state")]
    if extras:
        from baton.engine.checkpoint import pickling

        pickled = pickling.load(checkpoint.path / STATE)["state_dict"]
        for name in extras:
            value = (
                state[name] if name in filled else pickled.get(f"model.{name}", pickled.get(name))
            )
            module.get_submodule(name.rpartition(".")[0]).set_extra_state(value)
    if checkpoint.progress().averaged_weights:
        log.info(
            "Taking the averaged weights of %s, and not the last step's.", checkpoint.path.name
        )
    return filled + extras


def _match_names(names: list[str], stored: set[str]) -> tuple[str, dict[str, str]]:
    """Return where in a checkpoint the network lies, and the stored name for each of its own.

    A checkpoint has the names of the LightningModule, without `model.` if all began with that.
    The network is that module's `model`, or the module itself, or a GPT somewhere inside it.
    """
    inner = [name.removesuffix("embedding") for name in stored if name.endswith(".embedding")]
    choices = [("", {name: name for name in names})]
    choices.append(("", {name: name.removeprefix("model.") for name in names}))
    for prefix in ("model.", *sorted(inner)):
        choices.append((prefix, {name: prefix + name for name in names}))
    return max(choices, key=lambda choice: len(stored.intersection(choice[1].values())))
