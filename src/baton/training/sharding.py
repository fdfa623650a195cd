"""FSDP2, compilation and recomputation, applied to the model from outside."""

from datetime import timedelta
from functools import partial

import torch
from torch import Tensor
from torch._functorch import config as functorch_config
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.distributed_c10d import _set_pg_timeout
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from baton.models.gpt import GPT
from baton.models.init import initial_rows
from baton.models.loss import fusable_chunk_loss


def make_mesh(device_type: str, world_size: int, shards: int) -> DeviceMesh:
    """A mesh whose last dimension shards the model, and whose first, if any, replicates it."""
    if shards == world_size:
        return init_device_mesh(device_type, (shards,), mesh_dim_names=("shard",))
    shape = (world_size // shards, shards)
    return init_device_mesh(device_type, shape, mesh_dim_names=("replicate", "shard"))


def set_timeout(mesh: DeviceMesh, timeout: timedelta) -> None:
    """A mesh's groups do not inherit one, and NCCL's ten minutes may end inside a compilation."""
    for group in mesh.get_all_groups():
        _set_pg_timeout(timeout, group)


def transform_blocks(model: GPT, *, compiled: bool, recomputed: bool) -> None:
    """Replace `forward` rather than wrap the block, so that parameters keep their names."""
    if compiled:
        torch.compiler.reset()  # or a sweep's earlier members would count as recompiles
        # Below 1, norms and activations are worked out again in the backward pass, and not kept.
        functorch_config.activation_memory_budget = 0.95
    for block in model.blocks:
        if recomputed:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        if compiled:
            block.forward = torch.compile(block.forward, fullgraph=True, dynamic=False)
    if compiled:
        model.chunk_loss = torch.compile(fusable_chunk_loss, fullgraph=True, dynamic=False)


def shard(model: GPT, mesh: DeviceMesh, *, bf16: bool) -> None:
    """Each block is gathered while the one before it computes, and freed after use."""
    policy = MixedPrecisionPolicy(
        param_dtype=torch.bfloat16 if bf16 else None,
        reduce_dtype=torch.float32,
        cast_forward_inputs=False,  # RoPE's angles stay in fp32
    )
    blocks = list(model.blocks)
    for block in blocks:
        # The last block is needed again at once, for the backward pass.
        fully_shard(
            block, mesh=mesh, mp_policy=policy, reshard_after_forward=block is not blocks[-1]
        )
    fully_shard(model, mesh=mesh, mp_policy=policy)


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor that may be sharded."""
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]


def local_rows(parameter: Tensor) -> tuple[Tensor, range]:
    """This rank's part of a parameter, and which rows of the whole it is."""
    part, start = local(parameter), 0
    if isinstance(parameter, DTensor):
        mesh = parameter.device_mesh
        rows_each = -(-len(parameter) // mesh.shape[-1])
        start = min(len(parameter), rows_each * mesh.get_local_rank("shard"))
    return part, range(start, start + len(part))


def initialise(model: GPT, seed: int) -> None:
    for name, parameter in model.named_parameters():
        part, rows = local_rows(parameter)
        part.copy_(initial_rows(model, seed, name, rows))
