"""Optimizers and learning-rate schedules."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim import AdamW, Optimizer

from baton.config.schema import OptimizerConfig, SchedulerConfig
from baton.models.gpt import GPT
from baton.training.muon import Muon


def build_optimizer(model: GPT, config: OptimizerConfig) -> Optimizer:
    """An optimizer with all of its state in place, ready to be saved or loaded into."""
    muon = config.name == "muon"
    other_lr = config.adamw_lr if muon else config.lr
    groups: list[dict[str, Any]] = [
        {"params": [p for p in model.blocks.parameters() if p.ndim == 2], "lr": config.lr},
        {"params": list(model.parameters(recurse=False)), "lr": other_lr},  # embedding and head
        {
            "params": [p for p in model.parameters() if p.ndim < 2],
            "lr": other_lr,
            "weight_decay": 0,
        },
    ]
    if muon:
        groups[0]["momentum"] = config.momentum
    optimizer = (Muon if muon else AdamW)(
        groups,
        betas=(config.betas[0], config.betas[1]),
        eps=config.eps,
        weight_decay=config.weight_decay,
        fused=True,
    )
    for group in optimizer.param_groups:
        group["initial_lr"] = group["lr"]
        for parameter in group["params"]:
            moments = ["momentum"] if "momentum" in group else ["exp_avg", "exp_avg_sq"]
            optimizer.state[parameter] = {name: torch.zeros_like(parameter) for name in moments}
            if "momentum" not in group:
                optimizer.state[parameter]["step"] = torch.zeros((), device=parameter.device)
    return optimizer


def optimizer_tensors(model: GPT, optimizer: Optimizer) -> dict[str, Tensor]:
    """The optimizer's live state, by parameter name."""
    return {
        f"{name}.{kind}": tensor
        for name, parameter in model.named_parameters()
        for kind, tensor in optimizer.state[parameter].items()
    }


def lr_factor(config: SchedulerConfig, step: int, max_steps: int | None) -> float:
    """The share of the peak rate that step number `step`, counted from 1, uses."""
    if step <= config.warmup_steps:
        return step / config.warmup_steps
    if config.name == "constant" or max_steps is None:
        return 1.0
    decay_from: float = config.warmup_steps
    if config.name == "wsd":
        decay_from = max(decay_from, max_steps * (1 - config.decay_fraction))
    # With a floor of zero, the decay ends one step later, so that the last step still learns.
    decay_to = max_steps + (config.min_lr_ratio == 0)
    done = max(0, step - decay_from) / (decay_to - decay_from)
    left = (1 + math.cos(math.pi * done)) / 2 if config.name == "cosine" else 1 - done
    return config.min_lr_ratio + (1 - config.min_lr_ratio) * left
