"""A network and an optimizer as a user might write them, with state that is easy to lose."""

import torch
import torch.nn.functional as F
from torch import nn


class Net(nn.Module):
    """It has dropout, and buffers that each training batch changes and each output depends on."""

    def __init__(self, vocab_size: int, width: int = 16) -> None:
        super().__init__()
        self.tokens, self.mix = nn.Embedding(vocab_size, width), nn.Linear(2 * width, width)
        self.drop, self.head = nn.Dropout(0.1), nn.Linear(width, vocab_size)
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.tokens(tokens)
        if self.training:
            self.calls += 1
            self.mean += (x.detach().mean((0, 1)) - self.mean) / self.calls
        x = x - self.mean
        x = x + self.drop(self.mix(torch.cat([x, F.pad(x, (0, 0, 1, -1))], -1)).tanh())
        return self.head(x)


class Optimizer(torch.optim.Optimizer):
    """Momentum with its bias corrected. It has no state until its first step."""

    def __init__(self, params, lr: float = 0.3) -> None:
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure):
        with torch.enable_grad():
            loss = closure()
        for group in self.param_groups:
            for weight in group["params"]:
                if not (state := self.state[weight]):
                    state.update(steps=0, momentum=torch.zeros_like(weight))
                state["steps"] += 1
                state["momentum"].lerp_(weight.grad, 0.1)
                weight.sub_(state["momentum"], alpha=group["lr"] / (1 - 0.9 ** state["steps"]))
        return loss
