"""Large tensors leave a checkpoint's dict for shard files, and a reference stands in for each."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import tensor as distributed
from torch.distributed.tensor import DTensor, Replicate, Shard

from baton.engine.ranks import Ranks
from baton.runs.checkers import divide
from baton.runs.tensors import load_tensors

Parts = dict[str, dict[str, Tensor]]  # by folder, then by name
Keys = tuple[Any, ...]

_FOLDERS = {"state_dict": "model", "optimizer_states": "optimizer"}
# Alike on all replicas, but for buffers. The last is where `WeightAveraging` puts the weights.
_COMMON = (*_FOLDERS, "current_model_state")


def is_sharded(module: nn.Module) -> bool:
    return any(isinstance(parameter, DTensor) for parameter in module.parameters())


def split(checkpoint: dict[str, Any], module: nn.Module, rank: int) -> tuple[dict[str, Any], Parts]:
    """Take out the weights, and all else that is sharded or would be on more ranks.

    The shard files hold one value under a name, so what may differ from rank 0's stays in.
    """
    parts: Parts = {}
    shapes = set() if is_sharded(module) else {p.shape for p in module.parameters() if p.ndim}
    in_model = all(name.startswith("model.") for name in checkpoint["state_dict"])
    buffers = {name for name, _ in module.named_buffers(remove_duplicate=False)}

    def take(keys: Keys, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        is_common = isinstance(value, DTensor) or (keys[0] in _COMMON and keys[-1] not in buffers)
        if rank and not is_common:
            return value
        is_weight = keys[0] == "state_dict" and len(keys) == 2
        if not (is_weight or isinstance(value, DTensor) or value.shape in shapes):
            return value
        folder, name = _FOLDERS.get(keys[0], "other"), "/".join(map(str, keys))
        if is_weight:
            name = keys[1].removeprefix("model." * in_model)
        dims = None
        if isinstance(value, DTensor):
            dims = [place.dim if isinstance(place, Shard) else None for place in value.placements]
            if any(place.is_partial() for place in value.placements):
                value = value.redistribute(placements=_placements(dims))
        parts.setdefault(folder, {})[name] = value
        return {"shards": (folder, name), "shape": value.shape, "dtype": value.dtype, "dims": dims}

    return _map(take, checkpoint), parts


def own_share(parts: Parts, ranks: Ranks) -> Parts:
    """What this rank writes: the ranks that hold the same piece of each tensor divide them."""
    held = {(part, name): tensor for part in parts for name, tensor in parts[part].items()}
    # What only some ranks have, such as a state gathered on rank 0, is left to those.
    everywhere = set.intersection(*ranks.on_each(lambda: set(held)))
    places = {key: _place_among_replicas(held[key], ranks) for key in everywhere}
    for count in {count for _, count in places.values()}:
        sizes = {k: held[k].numel() * held[k].itemsize for k in places if places[k][1] == count}
        for key, taker in divide(sizes, count).items():
            if taker != places[key][0]:
                del held[key]
    return {part: {k: v for k, v in parts[part].items() if (part, k) in held} for part in parts}


def _place_among_replicas(tensor: Tensor, ranks: Ranks) -> tuple[int, int]:
    """This rank's number among those that hold what it does, and how many they are."""
    if not isinstance(tensor, DTensor):
        return ranks.layout.rank, ranks.layout.world_size
    mesh, number, count = tensor.device_mesh, 0, 1
    for dim, placement in enumerate(tensor.placements):
        if placement.is_replicate() and mesh.size() == ranks.layout.world_size:
            number = number * mesh.size(dim) + mesh.get_local_rank(dim)
            count *= mesh.size(dim)
    return number, count


def join(checkpoint: dict[str, Any], folder: Path, module: nn.Module) -> dict[str, Any]:
    """Read this rank's part of each. The weights go straight into `module`, to save memory."""
    parts: Parts = {}
    weights = module.state_dict()
    alike: dict[torch.Size, DTensor] = {
        p.shape: p for p in module.parameters() if isinstance(p, DTensor)
    }

    def allocate(keys: Keys, value: Any) -> Any:
        if not _is_reference(value):
            return value
        (part, name), shape, dtype = value["shards"], value["shape"], value["dtype"]
        tensor = weights.get(keys[1]) if keys[0] == "state_dict" else None
        if tensor is None or (tensor.shape, tensor.dtype) != (shape, dtype):
            tensor = _empty(shape, dtype, value["dims"], alike, keys[0] == "state_dict")
        parts.setdefault(part, {})[name] = tensor
        return tensor

    joined: dict[str, Any] = _map(allocate, checkpoint)
    for part, tensors in parts.items():
        load_tensors(folder / part, tensors)
    return joined


def _empty(
    shape: torch.Size,
    dtype: torch.dtype,
    dims: list[int | None] | None,
    parameters: dict[torch.Size, DTensor],
    is_buffer: bool,
) -> Tensor:
    """Sharded as it was saved, or on another kind of mesh as a parameter of its shape is."""
    like = parameters.get(shape, next(iter(parameters.values()), None))
    if like is None or (dims is None and (is_buffer or shape not in parameters)):
        return torch.empty(shape, dtype=dtype, device="cpu")
    mesh, placements = like.device_mesh, list(like.placements)
    if dims is not None and (len(dims) == mesh.ndim or shape not in parameters):
        placements = _placements(([None] * mesh.ndim + dims)[-mesh.ndim :])
    return distributed.empty(shape, dtype=dtype, device_mesh=mesh, placements=placements)


def _placements(dims: list[int | None]) -> list[Any]:
    return [Replicate() if dim is None else Shard(dim) for dim in dims]


def _is_reference(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"shards", "shape", "dtype", "dims"}


def _map(change: Callable[[Keys, Any], Any], value: Any, keys: Keys = ()) -> Any:
    """A copy with each leaf changed, and each container of its own type."""
    if isinstance(value, dict) and not _is_reference(value):
        result = copy.copy(value)
        for key, item in value.items():
            result[key] = _map(change, item, (*keys, key))
        return result
    if type(value) in (list, tuple):
        return type(value)(_map(change, item, (*keys, n)) for n, item in enumerate(value))
    return change(keys, value)
