"""FSDP2, compilation and recomputation, applied to a network from outside."""

from bisect import bisect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._functorch import config as functorch_config
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from baton.config.schema import ModelConfig, TrainerConfig
from baton.models.cost import Unsharded
from baton.models.gpt import GPT, make_block
from baton.models.init import drawing, initial_rows, part
from baton.models.linear import has_hooks
from baton.models.network import blocks_of
from baton.models.norm import RMSNorm
from baton.runs.tensors import local


@dataclass
class Placement:
    """How a network is laid over the ranks, and what is done to each of its blocks."""

    device: torch.device
    mesh: DeviceMesh | None = None
    bf16: bool = False
    compiled: bool = False
    recomputed: bool = False
    is_stock: bool = True  # a user's code may break the graph, or use a weight on one rank alone
    one_graph: bool = False  # for all the blocks together
    flex_attention: bool = False

    @classmethod
    def of(
        cls, settings: TrainerConfig, device: torch.device, ranks: int, a_node: int, is_stock: bool
    ) -> "Placement":
        mesh, shards = None, settings.shards(ranks, a_node)
        # Replicas of the stock GPT need only `averaging_gradients`. FSDP also copes with a user's
        # weight whose gradient comes twice in a pass, as under reentrant checkpointing.
        if ranks > 1 and (shards > 1 or not is_stock):
            mesh = make_mesh(device.type, ranks, shards)
            set_timeout(mesh, settings.collective_timeout)
        if settings.compile:
            torch.compiler.reset()  # or a sweep's earlier members would count as recompiles
            # Below 1, norms and activations are worked out again in the backward pass, not kept.
            functorch_config.activation_memory_budget = 0.95
            # Or the first block's graph would also serve for one whose layers have hooks.
            torch._dynamo.config.skip_nnmodule_hook_guards = False
        bf16, recomputed = settings.precision == "bf16-mixed", settings.activation_checkpointing
        # Several ranks communicate between blocks. And one graph holds all of its gradients at
        # once, which a run that recomputes may have no room for.
        compiled, is_alone = bool(settings.compile), ranks == 1 and device.type == "cuda"
        one_graph = compiled and is_alone and is_stock and not recomputed
        flex = settings.attention == "flex" and device.type == "cuda"
        return cls(device, mesh, bf16, compiled, recomputed, is_stock, one_graph, flex)

    def new_gpt(self, config: ModelConfig, seed: int, *, initialised: bool = True) -> GPT:
        """Shard first and allocate second, so that no rank ever holds the whole model."""
        blocks = []
        for layer in range(config.n_layers):
            # A user's constructor must really run, so such a block is whole for a moment.
            with torch.device("cpu" if config.parts else "meta"):
                block = make_block(config, layer, seed)
            blocks.append(self.block(block, is_last=layer == config.n_layers - 1))
        with torch.device("meta"):
            model = GPT(replace(config, norm=None), seed, blocks)
        model.config, model.trains_with_flex = config, self.flex_attention
        with torch.device("cpu"), drawing(config, seed, ""):
            model.norm = part("norm", RMSNorm, config, config.n_layers)
        self._shard(model)
        if self.one_graph:
            _compile_blocks_together(model)
        unfilled = [name for name, parameter in model.named_parameters() if parameter.is_meta]
        model._apply(  # type: ignore[no-untyped-call]
            lambda t: torch.empty_like(t, device=self.device) if t.is_meta else t.to(self.device)
        )
        for name in unfilled if initialised else ():
            parameter = model.get_parameter(name)
            own, rows = local_rows(parameter)
            own.copy_(initial_rows(config, seed, name, parameter.shape, rows))
        return model

    def network(self, network: nn.Module, *, stays_gathered: bool = True) -> nn.Module:
        """One that was built whole, on the host."""
        blocks = blocks_of(network)
        for block in blocks:
            self.block(block, is_last=stays_gathered and block is blocks[-1])
        if not blocks:
            self.transform(network)
        self._shard(network, reshard_after_forward=None if stays_gathered else True)
        return network.to(self.device)

    def block(self, block: nn.Module, is_last: bool) -> nn.Module:
        """Each is gathered while the one before it computes, and freed after use."""
        self.transform(block)
        # The last block is needed again at once, for the backward pass.
        self._shard(block, reshard_after_forward=not is_last)
        return block

    def transform(self, block: nn.Module) -> None:
        """Replace `forward` rather than wrap the block, so that parameters keep their names."""
        if self.recomputed:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        if self.compiled:
            block.forward = torch.compile(block.forward, fullgraph=self.is_stock, dynamic=False)

    def _shard(self, module: nn.Module, reshard_after_forward: bool | None = None) -> None:
        if self.mesh is None:
            return
        policy = MixedPrecisionPolicy(
            param_dtype=torch.bfloat16 if self.bf16 else None,
            reduce_dtype=torch.float32,
            cast_forward_inputs=False,  # RoPE's angles stay in fp32
        )
        scalars = {parameter for parameter in module.parameters() if parameter.ndim == 0}
        for scalar in scalars:  # which FSDP refuses
            if not scalar._post_accumulate_grad_hooks and scalar.requires_grad:
                scalar.data = scalar.data.to(self.device)
                scalar.register_post_accumulate_grad_hook(_average_gradient)
        sharded = fully_shard(
            module,
            mesh=self.mesh,
            mp_policy=policy,
            reshard_after_forward=reshard_after_forward,
            ignored_params=scalars or None,
        )
        if not self.is_stock and hasattr(sharded, "set_reduce_scatter_unused_params"):
            sharded.set_reduce_scatter_unused_params(True, recurse=False)


def _compile_blocks_together(model: GPT) -> None:
    """A hook on a block or on the last norm may do what no graph can, so then they stay apart."""
    apart = model.through_blocks
    together = torch.compile(apart, fullgraph=True, dynamic=False)

    def through_blocks(*arguments: Any) -> Tensor:
        is_hooked = any(map(has_hooks, (*model.blocks, model.norm)))
        return (apart if is_hooked else together)(*arguments)

    model.through_blocks = through_blocks  # type: ignore[method-assign, assignment]


def make_mesh(device_type: str, world_size: int, shards: int) -> DeviceMesh:
    """A mesh whose last dimension shards the model, and whose first, if any, replicates it."""
    if shards == world_size:
        return init_device_mesh(device_type, (shards,), mesh_dim_names=("shard",))
    shape = (world_size // shards, shards)
    return init_device_mesh(device_type, shape, mesh_dim_names=("replicate", "shard"))


def set_timeout(mesh: DeviceMesh, timeout: timedelta) -> None:
    """A mesh's groups do not inherit one, and NCCL's ten minutes may end inside a compilation."""
    for group in mesh.get_all_groups():
        group.set_timeout(timeout)


@dataclass(frozen=True)
class Accumulation:
    """Which of FSDP's modules, by name, do not communicate again for each micro-batch of a step."""

    gathered: tuple[str, ...] = ()  # their weights are gathered for the first micro-batch alone
    unreduced: tuple[str, ...] = ()  # their gradients are reduced after the last one alone

    @classmethod
    def of(cls, network: nn.Module, shares: Unsharded) -> "Accumulation":
        """The root and then the last blocks, as far as their weights stay within each share."""
        modules = dict(network.named_modules())
        sharded = [name for name in modules if isinstance(modules[name], FSDPModule)]
        sizes = {name: sum(p.numel() for p in modules[name].parameters()) for name in sharded}
        if not sizes:
            return cls()
        total, blocks = sizes[""], [name for name in reversed(sizes) if name]
        sizes[""] -= sum(sizes[name] for name in blocks)
        names = ["", *blocks]
        ends = list(accumulate(sizes[name] for name in names))
        gathered = names[: bisect(ends, shares.weights * total)]
        unreduced = names[: bisect(ends, shares.gradients * total)]
        return cls(tuple(gathered), tuple(unreduced))

    @contextmanager
    def forward_pass(self, network: nn.Module, is_last: bool) -> Iterator[None]:
        """Around a micro-batch's forward pass. It also sets what the backward pass will do."""
        if isinstance(network, FSDPModule):
            network.set_requires_all_reduce(is_last)  # replicas need to agree only once
        gathered: list[Any] = [network.get_submodule(name) for name in self.gathered]
        unreduced: list[Any] = [network.get_submodule(name) for name in self.unreduced]
        for module in unreduced:
            module.set_requires_gradient_sync(is_last, recurse=False)
        for module in gathered:
            module.set_reshard_after_backward(is_last, recurse=False)
        freed_after_forward = gathered[2:]  # the root and the last block never are
        for module in freed_after_forward:
            module.set_reshard_after_forward(False, recurse=False)
        try:
            yield
        finally:
            for module in freed_after_forward:
                module.set_reshard_after_forward(True, recurse=False)


def reshard(network: nn.Module) -> None:
    """FSDP leaves some weights gathered for a backward pass that is not coming."""
    for module in network.modules() if isinstance(network, FSDPModule) else ():
        if isinstance(module, FSDPModule):
            module.reshard()


@contextmanager
def gathered(network: nn.Module, most_weights: int) -> Iterator[None]:
    """For many small passes: blocks with up to that many weights in all are gathered only once."""
    kept = []
    if isinstance(network, FSDPModule):
        network.unshard()  # sampling may call the blocks, and not the root's `forward`
        for block in blocks_of(network)[:-1]:  # the last one always stays
            most_weights -= sum(parameter.numel() for parameter in block.parameters())
            if most_weights >= 0 and isinstance(block, FSDPModule):
                block.set_reshard_after_forward(False, recurse=False)
                kept.append(block)
    try:
        yield
    finally:
        for block in kept:
            block.set_reshard_after_forward(True, recurse=False)
        reshard(network)


def local_rows(parameter: Tensor) -> tuple[Tensor, range]:
    """This rank's part of a parameter, and which rows of the whole it is."""
    own, start = local(parameter), 0
    if isinstance(parameter, DTensor):
        mesh = parameter.device_mesh
        rows_each = -(-len(parameter) // mesh.shape[-1])
        start = min(len(parameter), rows_each * mesh.get_local_rank("shard"))
    return own, range(start, start + len(own))


def _average_gradient(parameter: Tensor) -> None:
    assert parameter.grad is not None
    dist.all_reduce(parameter.grad.div_(dist.get_world_size()))
