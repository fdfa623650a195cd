"""The output head and cross-entropy as one operation, so that the full logits never exist.

Each chunk of tokens is scored and differentiated at once, while its logits are at hand.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.errors import InputError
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
    """The same for a compiler. Uncompiled, it would allocate much.

    On a GPU, Inductor finds the maximum and the sum in one pass over the logits, and writes the
    gradient in a second. It recognises that pattern as spelt here, and not in `logsumexp`.
    """
    columns = torch.arange(logits.shape[1], device=logits.device)
    scores = logits.float().masked_fill(columns >= vocab_size, -torch.inf)
    is_target = columns == targets[:, None]
    largest = scores.amax(dim=1, keepdim=True)
    shifted = scores - largest
    log_totals = shifted.exp().sum(dim=1, keepdim=True).log() + largest
    losses = log_totals[:, 0] - torch.where(is_target, scores, 0).sum(dim=1)
    if differentiate:
        logits.copy_((scores - log_totals).exp() - is_target.float())
    return torch.where(targets == IGNORE, 0, losses).sum()


@dataclass(frozen=True)
class Loss:
    """How a batch is scored. The default is the plain cross-entropy."""

    # A user's function from logits (N, V) and targets (N,) to N losses.
    per_token: Callable[[Tensor, Tensor], Tensor] | None = None
    cross_entropy: ChunkLoss = chunk_loss  # a compiled one can take its place
    masked: bool = True  # whether any target may be IGNORE: finding out would wait for the device

    def of_chunk(
        self, logits: Tensor, targets: Tensor, vocab_size: int, differentiate: bool
    ) -> Tensor:
        if self.per_token is None:
            return self.cross_entropy(logits, targets, vocab_size, differentiate)
        scores = logits[:, :vocab_size].to(torch.float32, copy=True).requires_grad_(differentiate)
        with torch.enable_grad():
            loss = self.of_logits(scores, targets)
        if differentiate:
            logits[:, :vocab_size] = torch.autograd.grad(loss, scores)[0]
            logits[:, vocab_size:] = 0
        return loss.detach()

    def of_logits(self, logits: Tensor, targets: Tensor) -> Tensor:
        if self.per_token is None:
            return F.cross_entropy(logits.float(), targets, ignore_index=IGNORE, reduction="sum")
        losses = self.per_token(logits.float(), targets)
        if getattr(losses, "shape", None) != targets.shape:
            raise InputError(
                "loss must return one loss for each of the N targets, as reduction='none' does, "
                f"and not {tuple(losses.shape) if isinstance(losses, Tensor) else losses!r}."
            )
        return losses.sum()

    def scored(self, rows: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """(B, T, ...) and (B, T) as flat rows, without those that a user's loss must not see."""
        rows, targets = rows.flatten(0, -2), targets.flatten()
        if self.per_token is None or not self.masked:
            return rows, targets
        kept = (targets != IGNORE).nonzero()[:, 0]
        return rows[kept], targets[kept]


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,  # (N, D)
        weight: Tensor,  # (padded V, D)
        targets: Tensor,  # (N,)
        vocab_size: int,
        score: Loss,
        differentiate: bool,
    ) -> Tensor:
        size = _chunk_rows(hidden, len(weight))
        buffer = hidden.new_empty(size, len(weight))
        loss = hidden.new_zeros((), dtype=torch.float32)
        weight = weight.to(hidden.dtype)
        if differentiate:
            hidden_grad = torch.empty_like(hidden)
            weight_grad = torch.zeros_like(weight, dtype=torch.float32)
            ctx.gradients = hidden_grad, weight_grad
        # It is cheaper to mask D columns than V, and to do so once than for each chunk.
        scored = (targets != IGNORE)[:, None] if differentiate and score.masked else None
        kept = hidden if scored is None else hidden * scored
        for start in range(0, len(hidden), size):
            rows = slice(start, start + size)
            logits = torch.mm(hidden[rows], weight.T, out=buffer[: len(targets[rows])])
            loss += score.of_chunk(logits, targets[rows], vocab_size, differentiate)
            if differentiate:
                torch.mm(logits, weight, out=hidden_grad[rows])
                _add_product(weight_grad, logits.T, kept[rows])
        if scored is not None:
            hidden_grad.mul_(scored)
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, weight_grad = ctx.gradients
        del ctx.gradients  # they are scaled in place, so a second backward pass must fail
        return hidden_grad.mul_(scale), weight_grad.mul_(scale), None, None, None, None


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, where `total` is fp32 and the factors may be bf16."""
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif left.is_cuda and torch.cuda.get_device_capability(left.device) >= (8, 0):
        # cuBLAS adds straight into fp32, so no product of the head's size is written out.
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total += left @ right


def _chunk_rows(rows: Tensor, vocab_size: int) -> int:
    most = max(1, CHUNK_LOGITS["cuda" if rows.is_cuda else "cpu"] // vocab_size)
    return max(1, min(len(rows), 2 ** (most.bit_length() - 1)))  # a power of two splits most evenly


def head_loss(
    hidden: Tensor, weight: Tensor, targets: Tensor, vocab_size: int, loss: Loss | None = None
) -> Tensor:
    """The summed loss of `hidden @ weight.T`, over the first `vocab_size` columns."""
    loss = loss or Loss()
    differentiate = torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
    hidden, targets = loss.scored(hidden, targets)
    with torch.autocast(hidden.device.type, enabled=False):
        total: Tensor = _HeadLoss.apply(  # type: ignore[no-untyped-call]
            hidden, weight, targets, vocab_size, loss, differentiate
        )
    return total


def logits_loss(logits: Tensor, targets: Tensor, loss: Loss) -> Tensor:
    """The same for a network that has made all of its logits."""
    logits, targets = loss.scored(logits, targets)
    if not len(targets):
        return logits.sum()  # zero, and still part of the graph that every rank goes back through
    size = _chunk_rows(logits, logits.shape[1])
    with torch.autocast(logits.device.type, enabled=False):
        return torch.stack([*map(loss.of_logits, logits.split(size), targets.split(size))]).sum()
