"""Which of Lightning's strategies a run takes."""

from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import DDPStrategy, Strategy
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn

from baton.config.schema import TrainerConfig
from baton.engine.layout import RankLayout
from baton.engine.lightning.strategies import FullySharded, StaysOnDevice, WritesShards
from baton.errors import InputError
from baton.models.network import blocks_of
from baton.parallel.parallelize import Placement
from baton.runs.migrations import format_1
from baton.training.module import GPTModule


class _ReadsFormat1(Strategy):
    @property
    def restore_checkpoint_after_setup(self) -> bool:
        """Only `GPTModule` wrote that format, and its optimizer must exist to be filled."""
        return (
            isinstance(self.lightning_module, GPTModule) or super().restore_checkpoint_after_setup
        )

    def load_checkpoint(
        self, checkpoint_path: str | Path, weights_only: bool | None = None
    ) -> dict[str, Any]:
        assert isinstance(self.lightning_module, GPTModule)
        return format_1.read(Path(checkpoint_path), self.lightning_module, self.optimizers[0])


class _OneDevice(_ReadsFormat1, WritesShards, StaysOnDevice):
    pass


class _ManyDevices(_ReadsFormat1, FullySharded):
    pass


def build_strategy(layout: RankLayout, device: torch.device, module: LightningModule) -> Strategy:
    if layout.world_size == 1:
        return _OneDevice(device)
    if not is_overridden("configure_model", module):
        return DDPStrategy(parallel_devices=[device] * layout.devices)
    # By default Lightning would take the ranks of a node for tensor parallelism.
    strategy = _ManyDevices(data_parallel_size=layout.world_size, tensor_parallel_size=1)
    strategy.parallel_devices = [device] * layout.devices
    return strategy


def place_own_module(
    module: LightningModule, settings: TrainerConfig, layout: RankLayout, device: torch.device
) -> None:
    """A user's LightningModule is replicated, unless it shards itself or `fsdp` is asked for."""
    shards_itself = is_overridden("configure_model", module)
    if shards_itself or layout.world_size == 1 or settings.strategy in ("auto", "ddp"):
        placement = Placement.of(settings, device, 1, 1, is_stock=False)
        for block in blocks_of(module):
            placement.transform(block)
        return
    networks = [
        network
        for child in module.children()
        for network in (child if isinstance(child, nn.ModuleList) else [child])
        if list(network.parameters())
    ]
    if sum(len(list(each.parameters())) for each in networks) != len(list(module.parameters())):
        raise InputError(
            f"trainer.strategy={settings.strategy} shards each submodule of `model` by itself, but "
            "it has weights outside them or tied between them. Shard it in its configure_model."
        )
    placement = Placement.of(settings, device, layout.world_size, layout.devices, is_stock=False)
    for network in networks:
        placement.network(network, stays_gathered=False)
    module.configure_model = lambda: None  # type: ignore[method-assign]
