"""Any network from tokens to logits, Baton's or not: building it, and calling it."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from baton.config import targets
from baton.config.schema import ModelConfig
from baton.errors import InputError
from baton.models.gpt import GPT, VOCAB_MULTIPLE
from baton.models.loss import IGNORE, Loss, logits_loss
from baton.seeds import derive_seed, seeded


def build_network(
    config: ModelConfig, seq_len: int, seed: int, stored: Path | None = None, weights: bool = False
) -> nn.Module:
    """The whole of it, on the default device, as its constructor starts it.

    A model of `transformers` takes its config from the folder `stored`, and perhaps its weights.
    """
    if config.node is None:
        return GPT(config, seed)
    node, offered = config.node, {"vocab_size": config.vocab_size, "seq_len": seq_len}
    if config.is_transformers:
        node = node | ({"name": str(stored), "pretrained": weights} if stored else {})
        offered = {"tokenizer_size": config.vocab_size, "seq_len": seq_len}
    with seeded(derive_seed(seed, "model")):
        network: nn.Module = targets.build("model", node, nn.Module, **offered)
    return network


def with_late_layers(network: nn.Module) -> nn.Module:
    """Those that a LightningModule makes in `configure_model`, if it can without a Trainer."""
    with suppress(AttributeError, RuntimeError, TypeError):
        network.configure_model()  # type: ignore[operator]
    return network


def count_parameters(network: nn.Module) -> int:
    count = sum(parameter.numel() for parameter in network.parameters() if not is_lazy(parameter))
    if isinstance(network, GPT):
        tables = 1 + (network.head is not None)
        count -= tables * (-network.vocab_size % VOCAB_MULTIPLE) * network.config.dim
    return count


def blocks_of(network: nn.Module) -> list[nn.Module]:
    """The repeated layers, each of which can be compiled and sharded by itself."""
    if isinstance(network, GPT):
        return list(network.blocks)
    uses = Counter(id(p) for _, p in network.named_parameters(remove_duplicate=False))

    def is_apart(module: nn.Module) -> bool:
        own = Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))
        return bool(own) and all(uses[key] == count for key, count in own.items())

    def search(parent: nn.Module) -> Iterator[nn.Module]:
        for child in parent.children():
            is_listed = isinstance(parent, nn.ModuleList | nn.Sequential)
            # A bare layer's weights are often read directly, and a bare list is never called.
            is_called = bool(child._modules) and type(child).forward is not nn.Module.forward
            if is_listed and is_called and is_apart(child):
                yield child
            else:
                yield from search(child)

    return list(dict.fromkeys(search(network)))


def logits_and_extra_loss(
    network: nn.Module, tokens: Tensor, positions: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """A network may return a loss of its own beside the logits: second, or as `aux_loss`."""
    if type(network).forward is nn.Module.forward:
        raise InputError(f"{type(network).__name__} has no `forward` from tokens to logits.")
    output: Any = network(tokens) if positions is None else network(tokens, positions=positions)
    if isinstance(output, tuple | list):
        logits, extra = (*output, None)[:2]
    elif isinstance(output, Mapping):
        logits, extra = output.get("logits"), output.get("aux_loss")
    else:
        logits, extra = getattr(output, "logits", output), getattr(output, "aux_loss", None)
    if not isinstance(logits, Tensor) or logits.shape[:-1] != tokens.shape:
        found = tuple(logits.shape) if isinstance(logits, Tensor) else type(output).__name__
        raise InputError(
            "model must turn tokens (B, T) into logits (B, T, V): alone, first in a tuple, or "
            f"named `logits`. For {tuple(tokens.shape)}, {type(network).__name__} gave {found}."
        )
    return logits, extra.sum() if isinstance(extra, Tensor) and extra.numel() == 1 else None


def summed_loss(
    network: nn.Module,
    inputs: Tensor,
    targets: Tensor,
    loss: Loss | None = None,
    positions: Tensor | None = None,
) -> Tensor:
    """Over the targets that are not IGNORE. Without `loss` it is the cross-entropy alone."""
    if type(network).forward is GPT.forward:
        total: Tensor = network(inputs, targets, loss, positions)
        return total
    logits, extra = logits_and_extra_loss(network, inputs, positions)
    total = logits_loss(logits, targets, loss or Loss())
    return total if loss is None or extra is None else total + extra * (targets != IGNORE).sum()


def stock_gpt(network: nn.Module) -> GPT | None:
    """The network if it is Baton's GPT, sharded or not, with no subclass or part of a user's."""
    is_exactly_gpt = type(network).__name__.removeprefix("FSDP") == "GPT"
    is_stock = is_exactly_gpt and isinstance(network, GPT) and network.config.is_stock
    return cast(GPT, network) if is_stock else None


def device_of(network: nn.Module) -> torch.device:
    return next(network.parameters()).device
