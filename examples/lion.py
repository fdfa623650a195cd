"""Lion (Chen and others, 2023): a step of fixed size along the sign of the momentum.

baton --config-dir examples/conf experiment=quickstart optimizer=lion optimizer.lr=1e-3
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor


class Lion(torch.optim.Optimizer):
    def __init__(self, params: Iterable[Tensor], lr: float, betas: tuple[float, float]) -> None:
        super().__init__(params, {"lr": lr, "betas": betas})

    @torch.no_grad()
    def step(self, closure: Callable[[], Tensor]) -> Tensor:
        with torch.enable_grad():
            loss = closure()  # Lightning's forward and backward passes
        for group in self.param_groups:
            fast, slow = group["betas"]
            for weight in (each for each in group["params"] if each.grad is not None):
                if not (state := self.state[weight]):
                    state["momentum"] = torch.zeros_like(weight)
                weight.sub_(state["momentum"].lerp(weight.grad, 1 - fast).sign(), alpha=group["lr"])
                state["momentum"].lerp_(weight.grad, 1 - slow)
        return loss
