"""How the GPT's parts are made: Baton's or the user's, with the same first weights on any ranks.

Baton's weights depend on the seed and their own name alone. Whatever a user's constructor does to
them afterwards, or adds to them, stands.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from baton.config import targets
from baton.config.schema import ModelConfig
from baton.models.linear import Linear
from baton.seeds import derive_seed, seeded

# Rows drawn from one seed. A rank draws only the blocks that overlap its shard.
BLOCK_ROWS = 256


class _Place(NamedTuple):
    config: ModelConfig
    seed: int
    prefix: str
    seen: Counter[str]


_place: ContextVar[_Place | None] = ContextVar("place", default=None)


@contextmanager
def drawing(config: ModelConfig, seed: int, prefix: str) -> Iterator[None]:
    """Says where in the network the constructors that run meanwhile are."""
    token = _place.set(_Place(config, seed, prefix, Counter()))
    try:
        with seeded(derive_seed(seed, prefix)) if config.parts else nullcontext():
            yield
    finally:
        _place.reset(token)


def part(name: str, stock: Callable[..., nn.Module], config: ModelConfig, layer: int) -> nn.Module:
    """`model.<name>`, or else the built-in class. Each gets the arguments that it names."""
    node = config.parts.get(name)
    named = targets.parameters_of(targets.locate(f"model.{name}", node) if node else stock)[0]
    offered: dict[str, Any] = {"config": config, "layer": layer}
    sizes = {"width": config.dim, "normalized_shape": config.dim, "eps": config.norm_eps}
    for key, value in sizes.items():
        if name == "norm" and key in named and named[key].default is named[key].empty:
            offered[key] = value
    if node is None:
        return stock(**{key: value for key, value in offered.items() if key in named})
    built: nn.Module = targets.build(f"model.{name}", node, nn.Module, **offered)
    return built


def weight(name: str, *shape: int) -> nn.Parameter:
    parameter = nn.Parameter(torch.empty(shape))
    _start(parameter, name)
    return parameter


def linear(name: str, inputs: int, outputs: int) -> nn.Linear:
    layer = Linear(inputs, outputs)
    _start(layer.weight, f"{name}.weight")
    return layer


def initial_rows(
    config: ModelConfig, seed: int, name: str, shape: torch.Size, rows: range
) -> Tensor:
    """Those rows of the named parameter, on the CPU, whichever device is the default."""
    if len(shape) == 1:
        return torch.ones(len(rows), device="cpu")
    std = 0.0 if name == "head" and config.zero_head else config.init_std
    if config.init_gain and name not in ("embedding", "head"):
        std = config.init_gain / math.sqrt(config.dim)
    if name.endswith(".out.weight"):
        # These add to the residual stream, whose variance should not grow with depth.
        std = 0.0 if config.zero_init else std / math.sqrt(2 * config.n_layers)
    blocks = range(rows.start // BLOCK_ROWS, rows.stop // BLOCK_ROWS + 1)
    values = torch.empty(len(blocks), BLOCK_ROWS, *shape[1:], device="cpu")
    for block, piece in zip(blocks, values, strict=True):
        piece.normal_(
            0, std, generator=torch.Generator().manual_seed(derive_seed(seed, name, block))
        )
    values = values.flatten(0, 1)[rows.start % BLOCK_ROWS :][: len(rows)]
    if name in ("embedding", "head"):
        values[max(0, (config.vocab_size or 0) - rows.start) :] = 0
    return values


def _start(parameter: Tensor, name: str) -> None:
    if (place := _place.get()) is None or parameter.is_meta:
        return
    again = place.seen[name]  # as in a mixture of several SwiGLUs
    place.seen[name] += 1
    name = place.prefix + f"{again}." * bool(again) + name
    rows = range(len(parameter))
    parameter.detach().copy_(initial_rows(place.config, place.seed, name, parameter.shape, rows))
