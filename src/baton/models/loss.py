"""The output head and cross-entropy as one operation, so that the full logits never exist.

Each chunk of tokens is scored and differentiated at once, while its logits are at hand.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from baton.models.cost import CHUNK_LOGITS

IGNORE = -100

ChunkLoss = Callable[[Tensor, Tensor, int, bool], Tensor]


def chunk_loss(logits: Tensor, targets: Tensor, vocab_size: int, differentiate: bool) -> Tensor:
    """Sum the loss. With `differentiate`, overwrite `logits` with its gradient in each row."""
    scores = logits.float()  # in fp32 this is `logits` itself, and nothing below allocates
    scores[:, vocab_size:] = -torch.inf
    columns = targets.clamp(min=0)[:, None]
    scores -= scores.amax(dim=1, keepdim=True)
    chosen = scores.gather(1, columns)
    totals = scores.exp_().sum(dim=1, keepdim=True)
    if differentiate:
        scores.div_(totals).scatter_(1, columns, chosen.exp() / totals - 1)
        logits.copy_(scores)
    return torch.where(targets == IGNORE, 0, (totals.log() - chosen)[:, 0]).sum()


def fusable_chunk_loss(
    logits: Tensor, targets: Tensor, vocab_size: int, differentiate: bool
) -> Tensor:
    """The same for a compiler, which makes one kernel of it. Uncompiled, it would allocate much."""
    columns = torch.arange(logits.shape[1], device=logits.device)
    scores = logits.float().masked_fill(columns >= vocab_size, -torch.inf)
    is_target = columns == targets[:, None]
    log_totals = scores.logsumexp(dim=1)
    losses = log_totals - torch.where(is_target, scores, 0).sum(dim=1)
    if differentiate:
        logits.copy_((scores - log_totals[:, None]).exp() - is_target.float())
    return torch.where(targets == IGNORE, 0, losses).sum()


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,  # (N, D)
        weight: Tensor,  # (padded V, D)
        targets: Tensor,  # (N,)
        vocab_size: int,
        score: ChunkLoss,
        differentiate: bool,
    ) -> Tensor:
        most = max(1, CHUNK_LOGITS["cuda" if hidden.is_cuda else "cpu"] // len(weight))
        size = min(len(hidden), 2 ** (most.bit_length() - 1))  # a power of two splits most evenly
        buffer = hidden.new_empty(size, len(weight))
        loss = hidden.new_zeros((), dtype=torch.float32)
        weight = weight.to(hidden.dtype)
        if differentiate:
            hidden_grad = torch.empty_like(hidden)
            weight_grad = torch.zeros_like(weight, dtype=torch.float32)
            ctx.gradients = hidden_grad, weight_grad
        for start in range(0, len(hidden), size):
            rows = slice(start, start + size)
            logits = torch.mm(hidden[rows], weight.T, out=buffer[: len(targets[rows])])
            loss += score(logits, targets[rows], vocab_size, differentiate)
            if differentiate:
                scored = (targets[rows] != IGNORE)[:, None]  # cheaper to mask D columns than V
                torch.mm(logits, weight, out=hidden_grad[rows]).mul_(scored)
                if logits.dtype == weight_grad.dtype:
                    weight_grad.addmm_(logits.T, hidden[rows] * scored)
                else:
                    weight_grad += logits.T @ (hidden[rows] * scored)
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, weight_grad = ctx.gradients
        del ctx.gradients  # they are scaled in place, so a second backward pass must fail
        return hidden_grad.mul_(scale), weight_grad.mul_(scale), None, None, None, None


def head_loss(
    hidden: Tensor, weight: Tensor, targets: Tensor, vocab_size: int, score: ChunkLoss = chunk_loss
) -> Tensor:
    """The summed cross-entropy of `hidden @ weight.T`, over the first `vocab_size` columns."""
    differentiate = torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
    with torch.autocast(hidden.device.type, enabled=False):
        loss: Tensor = _HeadLoss.apply(  # type: ignore[no-untyped-call]
            hidden.flatten(0, -2), weight, targets.flatten(), vocab_size, score, differentiate
        )
    return loss
