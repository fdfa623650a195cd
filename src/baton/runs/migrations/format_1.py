"""Checkpoint format 1, read as the dict that Lightning restores from.

It holds the GPT's weights, its optimizer's moments by parameter name, and the callbacks' states.
All else follows from `progress.json`.
"""

from pathlib import Path
from typing import Any

import lightning
import torch
from torch.optim import Optimizer

from baton.data.datamodule import TextDataModule
from baton.engine.checkpoint import pickling
from baton.runs.checkpoints import PROGRESS, Checkpoint
from baton.runs.tensors import load_tensors
from baton.training.module import GPTModule


def read(path: Path, module: GPTModule, optimizer: Optimizer) -> dict[str, Any]:
    saved, names = Checkpoint(path), {p: name for name, p in module.model.named_parameters()}
    load_tensors(saved.weights_dir, module.model.state_dict())
    moments: dict[str, torch.Tensor] = {}
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            kinds = ["momentum"] if "momentum" in group else ["exp_avg", "exp_avg_sq"]
            state = optimizer.state[parameter] = {k: torch.zeros_like(parameter) for k in kinds}
            if "momentum" not in group:
                state["step"] = torch.zeros((), device=parameter.device)
            moments |= {f"{names[parameter]}.{kind}": tensor for kind, tensor in state.items()}
    load_tensors(saved.optimizer_dir, moments)
    progress, steps = saved.progress(), module.trainer.fit_loop.epoch_loop
    for counter in (
        steps.batch_progress,
        steps.automatic_optimization.optim_progress.optimizer.step,
    ):
        counter.reset()
        counter.increment_by(progress.step)
    return {
        "pytorch-lightning_version": lightning.__version__,
        "state_dict": module.state_dict(),
        "optimizer_states": [optimizer.state_dict()],
        "lr_schedulers": [{"last_epoch": progress.step, "max_steps": "not stored"}],
        "callbacks": pickling.load(path / "callbacks.pt"),
        TextDataModule.__qualname__: {"position": progress.more["position"]},
        PROGRESS: progress.more,
    }
