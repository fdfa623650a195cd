"""All that leans on Lightning's private API. `tests/training/test_internals.py` holds it."""

import logging
import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loops.fetchers import _PrefetchDataFetcher
from lightning.pytorch.loops.fit_loop import _FitLoop
from lightning.pytorch.plugins.environments import LightningEnvironment  # type: ignore[attr-defined]
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.warnings import PossibleUserWarning  # type: ignore[attr-defined]


class _StepLoop(_FitLoop):
    """Lightning's training batches and hooks, with Baton deciding what happens between them.

    The stock loop fetches a batch ahead, where a wait for data cannot be interrupted, and on
    resume it skips a validation that was due and can repeat an epoch's number.
    """

    def __init__(self, trainer: Trainer, between_steps: Callable[[], bool]) -> None:
        super().__init__(trainer, min_epochs=0, max_epochs=trainer.max_epochs)
        self.epoch_loop = trainer.fit_loop.epoch_loop
        self.between_steps = between_steps

    def run(self) -> None:
        steps, module = self.epoch_loop, self.trainer.lightning_module
        progress: Any = module.progress
        steps.manual_optimization.optim_step_progress.total.completed = progress.step
        steps._batches_that_stepped = progress.step
        steps.batch_progress.increment_by(progress.step)
        self.epoch_progress.increment_by(progress.epochs_done)

        self._combined_loader = CombinedLoader(self._data_source.dataloader(), "max_size_cycle")
        self._data_fetcher = fetcher = _PrefetchDataFetcher(prefetch_batches=0)
        fetcher.setup(self._combined_loader)
        iter(fetcher)
        self.max_batches = math.inf
        self._call_hooks("on_train_start")
        in_epoch = False
        while self.between_steps():
            if not in_epoch:
                self.on_advance_start()
            steps.advance(fetcher)
            steps._batches_that_stepped += 1
            in_epoch = not progress.ends_epoch
            if not in_epoch:
                self.on_advance_end()
        self.on_run_end()

    def _call_hooks(self, name: str) -> None:
        call._call_lightning_module_hook(self.trainer, name)
        call._call_callback_hooks(self.trainer, name)


def take_over_loop(trainer: Trainer, between_steps: Callable[[], bool]) -> None:
    """Call `between_steps` before each step and after the last. It returns whether to go on."""
    trainer.fit_loop = _StepLoop(trainer, between_steps)
    _leave_signals_alone(trainer)


def validate_now(trainer: Trainer) -> None:
    """Run the validation loop, with all of its hooks, from inside `fit`."""
    first_iteration = trainer._logger_connector._first_loop_iter
    trainer.validating = True
    try:
        trainer.fit_loop.epoch_loop.val_loop.run()
    finally:
        trainer.training = True
        trainer._logger_connector._first_loop_iter = first_iteration


def _leave_signals_alone(trainer: Trainer) -> None:
    """Lightning's handlers run collectives, which deadlocks ranks that are inside another."""
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]


def quiet_lightning() -> None:
    """Silence banners, tips, and advice that does not apply here."""
    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", "You have overridden `transfer_batch_to_device`")
    warnings.filterwarnings("ignore", ".*isinstance.treespec, LeafSpec.*")
    warnings.filterwarnings("ignore", "barrier..: using the device under current context")


class StaysOnDevice(SingleDeviceStrategy):
    def teardown(self) -> None:
        """Lightning's would first copy the weights and the optimizer's state to the host."""
        self.precision_plugin.teardown()


def inference_trainer(accelerator: str = "auto", device: torch.device | None = None) -> Trainer:
    """A trainer for one device that writes nothing, and ignores any SLURM job around it.

    With `device` it leaves the module there. Otherwise Lightning chooses, and ends on the CPU.
    """
    quiet_lightning()
    trainer = Trainer(
        accelerator=device.type if device else accelerator,
        devices=1,
        strategy=StaysOnDevice(device) if device else "auto",
        plugins=[LightningEnvironment()],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    _leave_signals_alone(trainer)
    # Under SLURM Lightning would load any `hpc_ckpt_` link that it finds in the working directory.
    trainer._checkpoint_connector._parse_ckpt_path = lambda *args, **kwargs: None  # type: ignore[method-assign]
    return trainer
