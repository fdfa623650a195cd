"""A linear layer with no bias. For one token, a CPU's matrix library may use a single core."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_SLABS = 8


def is_one_token(x: Tensor) -> bool:
    """When sampling one text on a CPU, where calling an operation costs as much as its work."""
    is_plain = not torch.is_grad_enabled() and x.is_cpu and x.dtype == torch.float32
    return is_plain and x.numel() == x.shape[-1] and x.is_contiguous()


def project(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`. As a batch of slabs of the weight, it is shared among the cores."""
    if not is_one_token(x) or len(weight) % _SLABS or not weight.is_contiguous():
        return F.linear(x, weight)
    rows, width = weight.shape
    each = rows // _SLABS
    slabs = weight.as_strided((_SLABS, width, each), (each * width, 1, width))
    repeated = x.as_strided((_SLABS, 1, width), (0, width, 1))
    return torch.bmm(repeated, slabs).view(*x.shape[:-1], rows)


class Linear(nn.Linear):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return project(x, self.weight)
