"""Lightning's strategies, as far as they must change for a resume to be exact."""

from pathlib import Path
from typing import Any

from lightning.pytorch.strategies import (
    DDPStrategy,
    ModelParallelStrategy,
    SingleDeviceStrategy,
    Strategy,
)

from baton.errors import InputError


class WritesShards(Strategy):
    """`Trainer.save_checkpoint` writes Baton's format, which any number of ranks can read."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None
    ) -> None:
        assert self.lightning_module
        trainer: Any = self.lightning_module.trainer
        trainer.writer.save(Path(filepath), checkpoint, trainer.progress)


class FullySharded(WritesShards, ModelParallelStrategy):
    """FSDP2, whose own state dicts step the optimizer once and are loaded past every hook."""

    lightning_module_state_dict = Strategy.lightning_module_state_dict
    load_model_state_dict = Strategy.load_model_state_dict
    optimizer_state = Strategy.optimizer_state
    load_optimizer_state_dict = Strategy.load_optimizer_state_dict
    lightning_restore_optimizer = Strategy.lightning_restore_optimizer


class StaysOnDevice(SingleDeviceStrategy):
    def teardown(self) -> None:
        """Lightning's would first copy the weights and the optimizer's state to the host."""
        self.precision_plugin.teardown()


def adapt(strategy: Strategy) -> None:
    if type(strategy) is ModelParallelStrategy:
        strategy.__class__ = FullySharded
    elif isinstance(strategy, DDPStrategy) and type(strategy).__name__ != "DeepSpeedStrategy":
        if strategy._start_method != "popen":
            raise InputError(
                "A strategy that spawns or forks its ranks keeps signals from them. "
                "Use strategy='ddp'."
            )
        if len(strategy.parallel_devices or ()) * strategy.num_nodes > 2:
            # Or DDP regroups its buckets after an attempt's first step, and adds in another order.
            strategy._ddp_kwargs.update(find_unused_parameters=True, static_graph=False)
    elif not isinstance(strategy, SingleDeviceStrategy | FullySharded):
        raise InputError(
            f"{type(strategy).__name__} keeps its state where Baton cannot save it exactly. "
            "Use one device, strategy='ddp', or ModelParallelStrategy for FSDP2."
        )
