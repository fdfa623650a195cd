"""A Lightning Trainer for sampling, which prints and writes nothing."""

import logging
import warnings

import torch
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch import Trainer

from baton.engine.lightning.strategies import StaysOnDevice


def quiet_lightning() -> None:
    """Silence banners, tips, and advice that does not apply here."""
    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("default", ".*sync_dist=True", PossibleUserWarning)  # this one does
    warnings.filterwarnings("ignore", "You have overridden `transfer_batch_to_device`")
    warnings.filterwarnings("ignore", ".*isinstance.treespec, LeafSpec.*")
    warnings.filterwarnings("ignore", "barrier..: using the device under current context")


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
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
    # Under SLURM Lightning would load any `hpc_ckpt_` link that it finds in the working directory.
    trainer._checkpoint_connector._parse_ckpt_path = lambda *args, **kwargs: None  # type: ignore[method-assign]
    return trainer
