"""NCCL: gloo underneath, but for the tensors of one GPU alone."""

import functools
import os
import time

import torch
import torch.cuda.nccl
import torch.distributed as dist
from torch import Tensor

from pretend_cuda import runtime
from pretend_cuda.kernels import CPU, relabel, walk

COLLECTIVES = (
    "allreduce_",
    "broadcast_",
    "allgather_",
    "_allgather_base_",
    "allgather_into_tensor_coalesced_",
    "reduce_scatter_",
    "_reduce_scatter_base_",
    "alltoall_base_",
    "reduce_",
    "scatter_",
    "gather_",
    "barrier",
)

_c10d = torch.library.Library("c10d", "IMPL")
_new_group = dist.distributed_c10d._new_process_group_helper
_devices = set()  # on which this process has communicated


def new_group(size, rank, ranks, backend, *args, **kwargs):
    if str(backend) != "nccl":
        return _new_group(size, rank, ranks, backend, *args, **kwargs)
    kwargs["device_id"] = None
    group, store = _new_group(size, rank, ranks, dist.Backend("cuda:gloo"), *args, **kwargs)
    if store is not None:  # this rank is a member
        dist.distributed_c10d._world.pg_map[group] = backend, store  # what `get_backend` answers
    return group, store


@functools.cache
def host_twin(group):
    """The same connections, for CPU tensors."""
    twin = dist.ProcessGroup(dist.HashStore(), group.rank(), group.size())
    gloo = group._get_backend(torch.device("cuda"))
    twin._register_backend(CPU, dist.ProcessGroup.BackendType.GLOO, gloo)
    return twin


def collective(op, *args, **kwargs):
    if words := os.environ.get("PRETEND_NCCL_ERROR"):
        time.sleep(3600 if words == "hang" else 0)
        raise dist.DistBackendError(words)
    originals = {}

    def to_host(value):
        if isinstance(value, torch.ScriptObject) and value._type().name() == "ProcessGroup":
            return host_twin(dist.ProcessGroup.unbox(value)).boxed()
        if not isinstance(value, Tensor):
            return value
        _devices.add(value.device)
        if _devices != {torch.device("cuda", runtime.current_device())}:
            raise RuntimeError(f"NCCL: {op} got a tensor on {value.device}, not this rank's GPU")
        if not value.is_contiguous() and op is not torch.ops.c10d.allreduce_.default:
            raise RuntimeError(f"NCCL: {op}: tensors must be contiguous")
        alias = relabel(value, CPU)
        originals[id(alias)] = value, alias
        return alias

    with torch._C.DisableTorchFunction():
        result = op(*walk(args, to_host), **kwargs)
    dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
    # A gather's output comes first, and its input second.
    runtime.report("collective", op.overloadpacket.__name__.strip("_"), args[1], args[0])
    return walk(result, lambda x: originals[id(x)][0] if isinstance(x, Tensor) else x)


def install():
    dist.Logger.set_runtime_stats_and_log = lambda self: None  # it needs CUDA's timer
    torch.cuda.nccl.version = lambda: (2, 28, 9)
    dist.distributed_c10d._new_process_group_helper = new_group
    for name in COLLECTIVES:
        op = getattr(torch.ops.c10d, name).default
        _c10d.impl(name, functools.partial(collective, op), "CUDA")
