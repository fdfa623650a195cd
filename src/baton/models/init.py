"""Initial weights that depend on the seed and their own name alone, not on how they are sharded."""

import hashlib
import math

import torch
from torch import Tensor

from baton.models.gpt import GPT

# Rows drawn from one seed. A rank draws only the blocks that overlap its shard.
BLOCK_ROWS = 256


def derive_seed(*parts: object) -> int:
    digest = hashlib.sha256(repr(parts).encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 1


def initial_rows(model: GPT, seed: int, name: str, rows: range) -> Tensor:
    """Those rows of the named parameter, on the CPU, whichever device is the default."""
    config = model.config
    row_shape = model.get_parameter(name).shape[1:]
    if not row_shape:
        return torch.ones(len(rows), device="cpu")
    std = config.init_std
    if name.endswith(".out.weight"):
        # These add to the residual stream, whose variance should not grow with depth.
        std = 0.0 if config.zero_init else std / math.sqrt(2 * config.n_layers)
    blocks = range(rows.start // BLOCK_ROWS, rows.stop // BLOCK_ROWS + 1)
    values = torch.empty(len(blocks), BLOCK_ROWS, *row_shape, device="cpu")
    for block, part in zip(blocks, values, strict=True):
        part.normal_(
            0, std, generator=torch.Generator().manual_seed(derive_seed(seed, name, block))
        )
    values = values.flatten(0, 1)[rows.start % BLOCK_ROWS :][: len(rows)]
    if name in ("embedding", "head"):
        values[max(0, model.vocab_size - rows.start) :] = 0
    return values
