"""Gradients averaged over ranks that each hold the whole network, a block at a time.

Stock DDP regroups its buckets after an attempt's first step, and so adds in another order. These
follow from the network alone.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from baton.models.network import blocks_of


@contextmanager
def averaging_gradients(network: nn.Module) -> Iterator[None]:
    """Around a step's last backward pass. A block's are sent while the one before it computes."""
    unsent = _buckets(network)
    awaited = {weight for bucket in unsent for weight in bucket}
    sent: list[tuple[list[Tensor], Tensor, Any]] = []

    def send(bucket: list[Tensor]) -> None:
        gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in bucket]
        flat = torch.cat([each.flatten() for each in gradients]).div_(dist.get_world_size())
        for weight in bucket:
            weight.grad = None  # or each would be held twice
        sent.append((bucket, flat, dist.all_reduce(flat, async_op=True)))

    def arrive(weight: Tensor) -> None:
        awaited.discard(weight)
        while unsent and awaited.isdisjoint(unsent[0]):  # in one order on every rank
            send(unsent.pop(0))

    with ExitStack() as hooks:
        for weight in awaited:
            hooks.enter_context(weight.register_post_accumulate_grad_hook(arrive))
        yield
    for bucket in unsent:  # behind a weight that this pass did not use
        send(bucket)
    for bucket, flat, work in sent:
        work.wait()  # on a GPU it is the stream that waits, and not the host
        for weight, mean in zip(bucket, flat.split([w.numel() for w in bucket]), strict=True):
            weight.grad = mean.view_as(weight).to(weight.dtype)


def _buckets(network: nn.Module) -> list[list[Tensor]]:
    """Found anew for each step, since a callback may freeze or add weights."""
    buckets: list[list[Tensor]] = []
    taken: set[Tensor] = set()
    for module in (*reversed(blocks_of(network)), network):
        buckets.append([p for p in module.parameters() if p.requires_grad and p not in taken])
        taken.update(buckets[-1])
    return [bucket for bucket in buckets if bucket]
