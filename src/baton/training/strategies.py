"""Lightning's strategies, made to save and load Baton's checkpoints."""

import pickle
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.strategies import ModelParallelStrategy, Strategy
from torch import Tensor
from torch.optim import Optimizer

from baton.errors import InputError
from baton.models.gpt import GPT
from baton.resilience.layout import Layout
from baton.resilience.loop import StaysOnDevice
from baton.resilience.writer import CheckpointWriter
from baton.runs.checkpoints import Checkpoint
from baton.runs.tensors import load_tensors
from baton.training.optimizers import optimizer_tensors


class _BatonCheckpoints(Strategy):
    """Serves `Trainer.save_checkpoint` and `ckpt_path=`, with one format for every layout."""

    writer: CheckpointWriter

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return True

    @property
    def lightning_restore_optimizer(self) -> bool:
        return False

    @property
    def _module(self) -> Any:
        return self.lightning_module

    def lightning_module_state_dict(self) -> dict[str, Tensor]:
        network: GPT = self._module.model
        return network.state_dict()

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Tensor]:
        return optimizer_tensors(self._module.model, optimizer)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None
    ) -> None:
        parts = {"model": checkpoint["state_dict"]}
        if "optimizer_states" in checkpoint:
            parts["optimizer"] = checkpoint["optimizer_states"][0]
        progress, callbacks = self._module.progress, checkpoint.get("callbacks", {})
        self.writer.save(Path(filepath), parts, progress, callbacks, **(storage_options or {}))

    def load_checkpoint(
        self, checkpoint_path: str | Path, weights_only: bool | None = None
    ) -> dict[str, Any]:
        saved = Checkpoint(Path(checkpoint_path))
        load_tensors(saved.weights_dir, self.lightning_module_state_dict())
        for optimizer in self.optimizers:
            load_tensors(saved.optimizer_dir, self.optimizer_state(optimizer))
        self._module.progress = saved.progress()
        try:
            callbacks = torch.load(saved.path / "callbacks.pt", "cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise InputError(
                f"Refused to load {saved.path / 'callbacks.pt'}: a callback's state may hold only "
                "tensors, numbers, text, lists and dicts."
            ) from None
        return {
            "pytorch-lightning_version": lightning.__version__,
            "callbacks": callbacks,
            "lr_schedulers": [],
        }

    def load_model_state_dict(self, checkpoint: Any, strict: bool = True) -> None:
        """`load_checkpoint` has filled the weights in place."""


class _OneDevice(_BatonCheckpoints, StaysOnDevice):
    pass


class _ManyDevices(_BatonCheckpoints, ModelParallelStrategy):
    pass


def build_strategy(layout: Layout, device: torch.device, writer: CheckpointWriter) -> Strategy:
    strategy: _BatonCheckpoints
    if layout.world_size == 1:
        strategy = _OneDevice(device)
    else:
        # By default Lightning would take the ranks of a node for tensor parallelism.
        strategy = _ManyDevices(data_parallel_size=layout.world_size, tensor_parallel_size=1)
        strategy.parallel_devices = [device] * layout.devices
    strategy.writer = writer
    return strategy
