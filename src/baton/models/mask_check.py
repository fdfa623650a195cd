"""Trying whether a user's network keeps packed documents apart, without allocating its weights."""

import inspect
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parameter import is_lazy

from baton.config.schema import ModelConfig
from baton.errors import InputError
from baton.models.network import logits_and_extra_loss
from baton.seeds import seeded

log = logging.getLogger(__name__)


@torch.no_grad()
def refuse_leaks(
    build: Callable[[], nn.Module], config: ModelConfig, seq_len: int, setting: str
) -> None:
    """A document's logits after another document must be those that it has alone."""
    who, remedy = _who_and_remedy(config)
    refusal = f"{setting}, but {who} {{}}. {remedy}"
    with seeded(0), torch.device("cpu"):
        network = _with_random_weights(build).eval()
        tokens = torch.randint(config.vocab_size or 2, (1, min(seq_len, 16)))
    taken = inspect.signature(network.forward).parameters
    if "positions" not in taken and all(p.kind != p.VAR_KEYWORD for p in taken.values()):
        raise InputError(refusal.format("takes no `positions`"))
    first = (tokens.shape[1] + 1) // 3
    second = tokens.shape[1] - first
    try:
        alone = logits_and_extra_loss(network, tokens)[0][:, :second]
        if not alone.isfinite().all():
            raise ValueError("its logits are not finite")
    except Exception as error:  # as when its kernels need a GPU
        log.warning(
            "%s, and nothing has checked that %s keeps documents apart: it does not run on a CPU "
            "with random weights (%s). %s",
            *(setting, who, _reason(error), remedy),
        )
        return
    positions = torch.cat([torch.arange(first), torch.arange(second)])[None]
    try:
        packed = logits_and_extra_loss(network, tokens.roll(first, 1), positions)[0][:, first:]
    except Exception as error:
        raise InputError(refusal.format(f"fails on packed documents ({_reason(error)})")) from None
    if not (packed - alone).abs().max() <= 1e-3 * alone.abs().max():
        raise InputError(refusal.format("gives a document other logits after another than alone"))


def _who_and_remedy(config: ModelConfig) -> tuple[str, str]:
    if config.is_transformers:
        return "this model of transformers", "Its family must tell documents by `position_ids`."
    if config.node:
        return "model", (
            "Its `forward(tokens, positions=None)` must restart its positions, and look no "
            "further back, wherever `positions` is 0."
        )
    return " or ".join(f"model.{name}" for name in config.parts), (
        "It must attend through `cache.attend(layer, q, k, v)`, and follow `cache.positions` in "
        "any other use of a token's place or neighbours."
    )


def _with_random_weights(build: Callable[[], nn.Module]) -> nn.Module:
    """Random, since a weight that starts at zero would hide a leak.

    All are views of one pool, so that a login node can try a network that it could not hold.
    """

    def unallocated(module: nn.Module, name: str, weight: nn.Parameter) -> Any:
        if weight.is_meta or is_lazy(weight):
            return None
        return nn.Parameter(weight.to("meta"), weight.requires_grad)

    network = None
    # Not the meta device, which would lose the buffers too.
    with suppress(InputError), register_module_parameter_registration_hook(unallocated):
        network = build()
    if network is None:  # its constructor reads its weights
        network = build()
    weights = [w for w in network.parameters() if w.is_floating_point() and not is_lazy(w)]
    pool = torch.randn(max((w.numel() for w in weights), default=0) + len(weights))
    # Vectors are gains and gates. Matrices are as small as keeps the activations near 1.
    small = pool * max((min(w.shape[-2:]) for w in weights if w.ndim > 1), default=1) ** -0.5
    for offset, weight in enumerate(weights):
        values = (small if weight.ndim > 1 else pool)[offset : offset + weight.numel()]
        torch.utils.swap_tensors(weight, nn.Parameter(values.view(weight.shape).to(weight.dtype)))
    return network


def _reason(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]
