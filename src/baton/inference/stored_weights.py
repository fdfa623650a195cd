"""The weights of a checkpoint, read into a network that is not being resumed."""

import logging

from torch import nn

from baton.errors import InputError
from baton.runs.checkpoints import STATE, Checkpoint
from baton.runs.tensors import load_tensors, tensor_names

log = logging.getLogger(__name__)


def _stored_names(checkpoint: Checkpoint, model: nn.Module) -> tuple[dict[str, str], set[str]]:
    """Each of the network's names as it is stored, and all that are stored of the network."""
    stored, names = tensor_names(checkpoint.weights_dir), list(model.state_dict())
    if any(name.startswith("own_loss.") for name in stored):
        return {n: f"model.{n}" for n in names}, {n for n in stored if n.startswith("model.")}
    # What all of a LightningModule's names begin with is left off, if it is `model.`.
    is_whole_module = hasattr(model, "training_step")
    prefix = "model." * (is_whole_module and all(name.startswith("model.") for name in names))
    return {name: name.removeprefix(prefix) for name in names}, stored


def weights_not_in(checkpoint: Checkpoint, model: nn.Module) -> list[str]:
    names, stored = _stored_names(checkpoint, model)
    return [n for n, key in names.items() if key not in stored and not n.endswith("_extra_state")]


def read_checkpoint(checkpoint: Checkpoint, model: nn.Module) -> None:
    (names, stored), live = _stored_names(checkpoint, model), model.state_dict()
    if dropped := sorted(stored - {*names.values()}):
        raise InputError(
            f"{checkpoint.path} has the weight {dropped[0]}, for which this network has no place. "
            "Give it the classes and arguments that it was trained with."
        )
    load_tensors(checkpoint.weights_dir, {k: live[n] for n, k in names.items() if k in stored})
    if extras := [name for name in names if name.endswith("_extra_state")]:
        from baton.engine.checkpoint import pickling

        dumped = pickling.load(checkpoint.path / STATE)["state_dict"]
        for name in extras:
            value = (
                live[name]
                if names[name] in stored
                else dumped.get(f"model.{name}", dumped.get(name))
            )
            model.get_submodule(name.rpartition(".")[0]).set_extra_state(value)
    if checkpoint.progress().more.get("averaged_weights"):
        log.info(
            "Taking the averaged weights of %s, and not the last step's.", checkpoint.path.name
        )
