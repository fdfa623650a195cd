"""Optimizers and learning-rate schedules."""

import math
from typing import Any

from torch import nn
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LRScheduler

from baton.config import targets
from baton.config.schema import OptimizerConfig, SchedulerConfig
from baton.models.gpt import GPT
from baton.training.muon import Muon


def build_optimizer(network: nn.Module, config: OptimizerConfig, vocab_size: int = 0) -> Optimizer:
    trainable = [p for p in network.parameters() if p.is_floating_point()]
    # Scalars are never sharded, and one kernel cannot take both kinds of tensor.
    parameters, scalars = [p for p in trainable if p.ndim], [p for p in trainable if not p.ndim]
    if config.node:
        params = [{"params": parameters}, {"params": scalars}] if scalars else parameters
        optimizer: Optimizer = targets.build("optimizer", config.node, Optimizer, params=params)
        return optimizer
    muon, matrices = config.name == "muon", _hidden_matrices(network, vocab_size)
    other_lr = config.adamw_lr if muon else config.lr
    groups: list[dict[str, Any]] = [
        {"params": [p for p in parameters if p in matrices], "lr": config.lr},
        {"params": [p for p in parameters if p.ndim > 1 and p not in matrices], "lr": other_lr},
        {"params": [p for p in parameters if p.ndim < 2], "lr": other_lr, "weight_decay": 0},
    ]
    if scalars:
        groups.append(groups[2] | {"params": scalars})
    if muon:
        groups[0]["momentum"] = config.momentum
    return (Muon if muon else AdamW)(
        groups,
        betas=(config.betas[0], config.betas[1]),
        eps=config.eps,
        weight_decay=config.weight_decay,
        fused=True,
    )


def _hidden_matrices(network: nn.Module, vocab_size: int) -> set[nn.Parameter]:
    """The matrices that are neither a table of embeddings nor the output head."""
    tables: set[Any] = {
        p for m in network.modules() if isinstance(m, nn.Embedding) for p in m.parameters()
    }
    if isinstance(network, GPT):
        return {p for p in network.blocks.parameters() if p.ndim == 2} - tables
    heads = [m for m in network.modules() if isinstance(m, nn.Linear)][-1:]
    tables |= {head.weight for head in heads if head.out_features >= vocab_size}
    return {p for p in network.parameters() if p.ndim == 2 and vocab_size not in p.shape} - tables


def build_scheduler(optimizer: Optimizer, config: SchedulerConfig, max_steps: int | None) -> Any:
    if config.node:
        return targets.build("scheduler", config.node, LRScheduler, optimizer=optimizer)
    return Schedule(optimizer, config, max_steps)


class Schedule(LRScheduler):
    def __init__(self, optimizer: Optimizer, config: SchedulerConfig, steps: int | None) -> None:
        self._config, self._max_steps = config, steps
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        step = min(self.last_epoch + 1, self._max_steps or self.last_epoch + 1)
        factor = lr_factor(self._config, step, self._max_steps)
        # A group that a callback has added begins from its own rate.
        return [g.setdefault("initial_lr", g["lr"]) * factor for g in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch, "max_steps": self._max_steps}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.last_epoch = state_dict["last_epoch"]
        if state_dict["max_steps"] != self._max_steps:  # the run was extended
            for group, lr in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
                group["lr"] = lr
        self._last_lr = [group["lr"] for group in self.optimizer.param_groups]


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
