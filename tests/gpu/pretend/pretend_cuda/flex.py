"""Compiled flex attention, which visits only the tiles that its `BlockMask` lists.

torch's own fallback ignores those lists, so it would not show a wrong one.
"""

import torch
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch.nn.attention.flex_attention import _vmap_for_bhqkv

from pretend_cuda.kernels import CPU, aten, relabel

BY_QUERY, BY_KEY = slice(2, 6), slice(6, 10)  # of `BlockMask.as_tuple()`


def bias(q, k, mask, captured, lists):
    """0 where Triton would score a pair. A full tile is never shown to `mask_mod`."""
    *_, tile_q, tile_k, mask_mod = mask
    sizes = (*q.shape[:3], k.shape[2])

    def visits(counts, columns):
        if counts is None:
            return torch.zeros(())
        assert counts.dtype == columns.dtype == torch.int32 and columns.is_contiguous()
        counts, columns = relabel(counts, CPU), relabel(columns, CPU).long()
        listed = (torch.arange(columns.shape[-1]) < counts[..., None]).float()
        tiles = torch.zeros(columns.shape).scatter_add(-1, columns, listed)
        tiles = tiles.mT if lists == BY_KEY else tiles
        pairs = tiles.repeat_interleave(tile_q, -2).repeat_interleave(tile_k, -1)
        return pairs[..., : sizes[2], : sizes[3]]

    on_all = _vmap_for_bhqkv(mask_mod, prefix=(), suffix=(None,) * len(captured))
    with TransformGetItemToIndex():
        allowed = on_all(*map(torch.arange, sizes), *(relabel(x, CPU) for x in captured))
    times = visits(*mask[lists][:2]) * allowed + visits(*mask[lists][2:])
    return relabel(times.log().to(q.dtype).contiguous(), q.device)


def like(layout, values):
    return torch.empty_like(layout).copy_(values)


def forward(q, k, v, score_mod, mask, scale, options, scores_captured, captured):
    if min(q.shape[-1], v.shape[-1]) < 16:
        raise NotImplementedError("NYI: embedding dimension must be at least 16")
    if any(node.op == "call_function" for node in score_mod.graph.nodes):
        raise NotImplementedError("The pretend device has no score_mod")
    fused = aten._scaled_dot_product_flash_attention_for_cpu
    out, lse = fused(q, k, v, attn_mask=bias(q, k, mask, captured, BY_QUERY), scale=scale)
    return like(q, out), lse.contiguous(), torch.empty(lse.shape, device=q.device)


def backward(q, k, v, out, lse, d_out, d_lse, score_mod, joint, mask, scale, options, _, captured):
    def gradients(lists):
        fused = aten._scaled_dot_product_flash_attention_for_cpu_backward
        added = bias(q, k, mask, captured, lists)
        return fused(d_out, q, k, v, out, lse, 0.0, False, attn_mask=added, scale=scale)

    (d_q, _, _), (_, d_k, d_v) = gradients(BY_QUERY), gradients(BY_KEY)
    return like(q, d_q), like(k, d_k), like(v, d_v), ()


def lower(graph):
    """In Inductor's place. Flex attention that was not compiled never comes here."""
    kernels = {
        torch.ops.higher_order.flex_attention: forward,
        torch.ops.higher_order.flex_attention_backward: backward,
    }
    for node in graph.graph.nodes:
        node.target = kernels.get(node.target, node.target)
    graph.recompile()
