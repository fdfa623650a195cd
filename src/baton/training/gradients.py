"""Between the backward pass and the update: measure the gradient, clip it, skip a bad step.

All of it is queued on the device, so that the host can queue the optimizer without waiting.
"""

import math

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import AdamW, Optimizer

from baton.runs.tensors import local
from baton.training.optim.muon import Muon


class StepMeasures:
    """A step's loss and gradient norm, over all ranks."""

    def __init__(self, loss: Tensor, gradients: list[Tensor], world_size: int, shards: int) -> None:
        """`loss` and `gradients` are this rank's. One copy of the model spans `shards` ranks."""
        # Every rank holds the whole of a gradient that is not sharded.
        own = [
            local(each) if isinstance(each, DTensor) or shards == 1 else each / shards**0.5
            for each in gradients
        ]
        squares = torch.nn.utils.get_total_norm(own, foreach=True).square().to(loss.device)
        sums = torch.stack([loss / world_size, squares * shards / world_size])
        if world_size > 1:
            dist.all_reduce(sums)
        self.norm = sums[1].double().sqrt()
        self.is_finite = sums.isfinite().all()
        # The copy is queued ahead of the update, so `read` can return while the update runs.
        self._on_host = sums.to("cpu", non_blocking=True)
        self._copied = torch.cuda.Event() if sums.is_cuda else None
        if self._copied:
            self._copied.record()

    def read(self) -> tuple[float, float, bool]:
        """The loss, the norm, and whether both are finite. This is a step's one wait for a GPU."""
        if self._copied:
            self._copied.synchronize()
            self._copied = None
        loss, squared_norm = self._on_host.tolist()
        return loss, math.sqrt(squared_norm), math.isfinite(loss) and math.isfinite(squared_norm)


def clip(gradients: list[Tensor], norm: Tensor, limit: float, *, by_value: bool) -> None:
    own = [local(gradient) for gradient in gradients]
    if by_value:
        for gradient in own:
            gradient.clamp_(-limit, limit)
    elif own:
        torch._foreach_mul_(own, (limit / norm).clamp(max=1).float())


def skip_unless_finite(optimizer: Optimizer, measures: StepMeasures) -> None:
    """Make the coming update change neither the weights nor the optimizer's state."""
    is_fused = all(group.get("fused") for group in optimizer.param_groups)
    if is_fused and type(optimizer) in (AdamW, Muon):
        # The flag of torch's GradScaler. The fused kernel reads it on the device.
        optimizer.found_inf = (~measures.is_finite).float()  # type: ignore[attr-defined]
    elif not measures.read()[2]:
        optimizer.zero_grad()  # any optimizer passes over a weight that has no gradient
