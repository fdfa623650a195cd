"""Building the classes that a config names, and trying them before anything is queued."""

import inspect
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule
from lightning.pytorch.loggers import Logger
from torch import Tensor, nn

from baton.config import targets
from baton.config.parse import SHARED_KEYS, own_nodes
from baton.config.schema import Config
from baton.engine.exactness import refuse_callbacks
from baton.errors import InputError
from baton.evals.selection import callback_nodes
from baton.inference.pretrained import Pretrained
from baton.models.loss import Loss, fusable_chunk_loss
from baton.models.mask_check import refuse_leaks
from baton.models.network import (
    build_network,
    count_parameters,
    logits_and_extra_loss,
    with_late_layers,
)
from baton.training.optim.optimizers import build_optimizer, build_scheduler

log = logging.getLogger(__name__)

PerToken = Callable[[Tensor, Tensor], Tensor]

_KINDS = {"callbacks": Callback, "logger": Logger, "datamodule": LightningDataModule}
_CALLS = {
    "block": ("blocks.0", ("x", "rope", "cache")),
    "attention": ("blocks.0.attention", ("x", "rope", "cache")),
    "mlp": ("blocks.0.mlp", ("x",)),
    "norm": ("norm", ("x",)),
}


def own_network(config: Config, source: Pretrained | None, stored: Path | None) -> nn.Module:
    """`model._target_`, whole and on the host."""
    weights = bool(source and source.loads_when_built)
    stored = source.transformers_folder() if source else stored
    with torch.device("cpu"):
        return build_network(config.model, config.datamodule.seq_len, config.seed, stored, weights)


def is_lightning_module(config: Config) -> bool:
    target = config.model.node and targets.locate("model", config.model.node)
    if target and not isinstance(target, type):  # a function, which may return anything
        return isinstance(_outline(config, None), LightningModule)
    return isinstance(target, type) and issubclass(target, LightningModule)


def own_loss(node: dict[str, Any]) -> PerToken:
    """A class is built. A function takes the node's arguments after the logits and targets."""
    target = targets.locate("loss", node)
    leading = tuple(targets.parameters_of(target)[0])[:2]
    is_factory = inspect.isclass(target) or len(leading) < 2 or node.keys() & {*leading}
    if is_factory:
        loss = targets.build("loss", node)
    else:
        targets.check_arguments("loss", node, leading)
        loss = targets.bind("loss", node)
    if not callable(loss):
        raise InputError(f"loss: {node['_target_']} gives nothing that can be called.")
    if isinstance(loss, nn.Module) and list(loss.parameters()):
        raise InputError("loss has parameters, which nothing would train. Put them in the model.")
    return loss  # type: ignore[no-any-return]


def training_loss(own: PerToken | None, compiled: bool) -> Loss:
    if not compiled:
        return Loss(own)
    if own:
        return Loss(torch.compile(own))
    return Loss(cross_entropy=torch.compile(fusable_chunk_loss, fullgraph=True, dynamic=False))


def own_datamodule(node: dict[str, Any]) -> LightningDataModule:
    built: LightningDataModule = targets.build("datamodule", _its_keys(node), LightningDataModule)
    return built


def twin_of(network: nn.Module, config: Config, stored: Path | None) -> nn.Module:
    """A module of the same class with copies of the sharded tensors. It is not for calling."""
    twin = _outline(config, stored)
    copies: dict[int, Tensor] = {}
    for name, module in network.named_modules():
        other = twin.get_submodule(name)
        for key, parameter in module._parameters.items():
            if parameter is not None and id(parameter) not in copies:
                clone = parameter.detach().clone()
                copies[id(parameter)] = nn.Parameter(clone, parameter.requires_grad)
            other._parameters[key] = copies.get(id(parameter))  # type: ignore[assignment]
        other._buffers.update(
            {k: v if v is None else v.clone() for k, v in module._buffers.items()}
        )
    return twin


def with_count(config: Config, stored: Path | None = None) -> Config:
    """The config, knowing how many parameters its network has."""
    if config.model.is_stock:
        return config
    count = count_parameters(_outline(config, stored))
    return replace(config, model=replace(config.model, counted_parameters=count))


def try_classes(config: Config, stored: Path | None = None) -> None:
    """Raise an `InputError` that names the key of the first class or argument that is wrong."""
    for key, node in own_nodes(config).items():
        group = key.split(".")[0]
        if group not in _KINDS:
            continue  # those are really built, below: a callback's constructor may do anything
        target = targets.locate(key, node)
        if isinstance(target, type) and not issubclass(target, _KINDS[group]):
            raise InputError(
                f"{key}: {node['_target_']} is not a Lightning {_KINDS[group].__name__}."
            )
        targets.check_arguments(key, _its_keys(node) if group == "datamodule" else node)
        try:
            refuse_callbacks([target])
        except InputError as error:
            raise InputError(f"{key}: {error}") from None
    network = nn.Linear(2, 2) if config.model.is_stock else _outline(config, stored)
    swapped: dict[str, Any] = {"loss": config.loss, "optimizer": config.optimizer.node}
    swapped["scheduler"] = config.scheduler.node
    swapped["The recipe's Muon"] = config.optimizer.muon_options
    for key in filter(swapped.get, swapped) if isinstance(network, LightningModule) else ():
        raise InputError(f"{key} would go unused, since `model` is a LightningModule with its own.")
    if config.model.parts:
        _check_parts(network, config)
    elif not (config.model.is_stock or config.model.is_transformers):
        _try_forward(network, config)
    if config.datamodule.masked_by and not config.model.is_stock:
        _try_documents(network, config, stored)
    if config.loss:
        _try_loss(own_loss(config.loss), config.model.vocab_size or 2)
    if config.optimizer.node or config.scheduler.node:
        optimizer = build_optimizer(_tiny_copy(network), config.optimizer)
        build_scheduler(optimizer, config.scheduler, config.trainer.max_steps)


def _check_parts(network: nn.Module, config: Config) -> None:
    for name in config.model.parts:
        path, arguments = _CALLS[name]
        if name in ("attention", "mlp") and "block" in config.model.parts:
            continue  # a user's block calls them as it likes
        try:
            inspect.signature(network.get_submodule(path).forward).bind(*arguments)
        except TypeError:
            raise InputError(
                f"model.{name} cannot be called as Baton calls it: its `forward` must take "
                f"({', '.join(arguments)})."
            ) from None


def _try_forward(network: nn.Module, config: Config) -> None:
    """Much that is sound cannot run without weights, so only a wrong call counts."""
    weights = list(network.parameters())
    is_called = not isinstance(network, LightningModule) or bool(callback_nodes(config))
    if is_called and type(network).forward is LightningModule.forward:
        name = type(network).__name__
        raise InputError(f"Tasks need {name} to have a `forward` from tokens to logits.")
    if not (is_called and weights and weights[0].is_meta):
        return
    tokens = torch.zeros(2, config.datamodule.seq_len, dtype=torch.long, device="meta")
    try:
        with suppress(RuntimeError, ValueError, AssertionError, IndexError):
            logits_and_extra_loss(network, tokens)
    except (TypeError, AttributeError) as error:
        if "meta" not in str(error).lower():
            reason = str(error).splitlines()[0]
            raise InputError(f"model cannot be called as Baton calls it: {reason}") from None


def _try_documents(network: nn.Module, config: Config, stored: Path | None) -> None:
    if isinstance(network, LightningModule):
        log.warning(
            "%s only gives your LightningModule `batch.positions`. "
            "Keeping attention inside each document, and restarting positions, is its own job.",
            config.datamodule.masked_by,
        )
        return
    model, seq_len = config.model, config.datamodule.seq_len
    build = partial(build_network, model, seq_len, config.seed, stored)
    refuse_leaks(build, model, seq_len, config.datamodule.masked_by)


def _tiny_copy(network: nn.Module) -> nn.Module:
    """Real weights with as many dimensions as the network's, for an optimizer to look at."""
    dimensions = sorted({parameter.ndim for parameter in network.parameters()})
    return nn.ParameterList(torch.zeros([2] * count) for count in dimensions)


def _try_loss(loss: PerToken, vocab_size: int) -> None:
    logits = torch.zeros(3, vocab_size, requires_grad=True)
    try:
        Loss(loss).of_logits(logits, torch.zeros(3, dtype=torch.long))
    except TypeError as error:
        raise InputError(f"loss cannot be called with logits and targets: {error}") from None
    except (RuntimeError, ValueError):  # it may want a GPU, or the true vocabulary
        pass


def _outline(config: Config, stored: Path | None) -> nn.Module:
    """The network with no weights allocated, if its constructor allows that."""
    arguments = config.model, config.datamodule.seq_len, config.seed, stored
    with suppress(InputError), torch.device("meta"):
        return with_late_layers(build_network(*arguments))
    with torch.device("cpu"):
        return with_late_layers(build_network(*arguments))


def _its_keys(node: dict[str, Any]) -> dict[str, Any]:
    """Without the keys that Baton reads, unless the datamodule takes them too."""
    named, takes_more = targets.parameters_of(targets.locate("datamodule", node))
    batons = () if takes_more else set(SHARED_KEYS["datamodule"]) - named.keys()
    return {name: value for name, value in node.items() if name not in batons}
