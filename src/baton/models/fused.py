"""The network's pass over one new token a row, in as few operations as possible.

At that size, calling an operation costs about as much as its arithmetic. This repeats
`GPT.hidden` without the modules, so it is only for a model that is not sharded.
"""

from itertools import pairwise
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from baton.models.gpt import GPT, Block, Cache, rotate, rotation


def join(*layers: nn.Linear) -> Tensor:
    """Several layers' weights as one matrix. They become views of it, so nothing is held twice."""
    weights = [layer.weight for layer in layers]
    rows, width = [len(weight) for weight in weights], layers[0].in_features
    joined = all(
        a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
        and a.data_ptr() + a.nbytes == b.data_ptr()
        for a, b in pairwise(weights)
    )
    if not joined:
        with torch.inference_mode(False), torch.no_grad():  # the model stays trainable
            for weight, part in zip(weights, torch.cat([*weights]).split(rows), strict=True):
                weight.data = part
    return weights[0].detach().as_strided((sum(rows), width), (width, 1))


def normalise(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if len(x) == 1 and x.is_cpu and x.dtype == torch.float32:
        # The CPU has no fused kernel, and can read one number back for free.
        scale = (torch.linalg.vector_norm(x).item() ** 2 / x.shape[1] + eps) ** -0.5
        return (x * weight).mul_(scale)
    return F.rms_norm(x, weight.shape, weight, eps)


class FusedBlock:
    def __init__(self, block: Block) -> None:
        attention, mlp = block.attention, block.mlp
        self.attention_norm = block.attention_norm.weight
        self.qkv = join(attention.q, attention.k, attention.v).T
        self.attention_out = attention.out.weight.T
        self.mlp_norm = block.mlp_norm.weight
        self.gate_up = join(mlp.gate, mlp.up).T
        self.mlp_out = mlp.out.weight.T
        self.qk_norm = None  # (query heads + key heads, 1, E)
        if not isinstance(attention.q_norm, nn.Identity):
            pairs = (attention.q_norm, attention.q), (attention.k_norm, attention.k)
            width = attention.head_width
            self.qk_norm = torch.cat(
                [cast(Tensor, n.weight).expand(p.out_features // width, 1, -1) for n, p in pairs]
            )


class FusedStep:
    """Stands in for `GPT.hidden` where T is 1."""

    def __init__(self, model: GPT) -> None:
        self.model = model
        self.blocks = [FusedBlock(cast(Block, block)) for block in model.blocks]

    def __call__(self, tokens: Tensor, positions: Tensor, cache: Cache) -> Tensor:
        config = self.model.config
        heads, kv_heads, eps = config.n_heads, config.n_kv_heads, config.norm_eps
        rows, width = len(tokens), config.head_width
        rope = rotation(config, positions)
        x = F.embedding(tokens[:, 0], self.model.embedding)  # (B, D)
        for layer, block in enumerate(self.blocks):
            qkv = normalise(x, block.attention_norm, eps).mm(block.qkv).view(rows, -1, 1, width)
            qk, v = qkv.split_with_sizes((heads + kv_heads, kv_heads), 1)  # (B, H, 1, E)
            if block.qk_norm is not None:
                qk = F.rms_norm(qk, (width,), None, eps) * block.qk_norm
            q, k = rotate(qk, rope).split_with_sizes((heads, kv_heads), 1)
            x.addmm_(cache.attend(layer, q, k, v).reshape(rows, -1), block.attention_out)
            gate, up = normalise(x, block.mlp_norm, eps).mm(block.gate_up).chunk(2, 1)
            x.addmm_(F.silu(gate).mul_(up), block.mlp_out)
        return normalise(x, self.model.norm.weight, eps)[:, None]
