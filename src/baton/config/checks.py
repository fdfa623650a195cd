"""What the schema's types cannot say: ranges, choices and impossible combinations."""

import math
import operator
from datetime import timedelta
from typing import Any

from baton.config import trainer_arguments
from baton.config.parse import keys, own_nodes
from baton.config.schema import Config, ModelConfig, TrainerConfig
from baton.errors import InputError

_COMPARISONS = {
    "at least": operator.ge,
    "above": operator.gt,
    "below": operator.lt,
    "at most": operator.le,
}


def check(config: Config) -> None:
    """Raise an `InputError` that names the first wrong key."""
    for name, value, declared in keys(config):
        if value is not None:
            _check_range(name, value, declared.metadata)
    _check_model(config.model)
    _check_trainer(config.trainer)
    if len(config.optimizer.betas) != 2:
        raise InputError(f"optimizer.betas needs two numbers, not {config.optimizer.betas}.")
    trainer_arguments.check(config.trainer.more, own_data=bool(config.datamodule.node))
    decays = config.scheduler.name != "constant" and not config.scheduler.node
    if decays and config.trainer.max_steps is None:
        raise InputError(
            f"scheduler={config.scheduler.name} decays over trainer.max_steps, which is not set. "
            "Set it (trainer.max_epochs can still end the run sooner), or use scheduler=constant."
        )
    data = config.datamodule
    if data.source != "python_stdlib" and not data.path:
        raise InputError(f"datamodule={data.source} needs datamodule.path=...")
    if data.source == "python_stdlib" and data.path:
        raise InputError(
            "datamodule.path is set, but datamodule=python_stdlib reads no path. "
            "Add datamodule=files for your own files, or datamodule=huggingface for the Hub."
        )
    for name, node in own_nodes(config).items():
        if not (isinstance(node, dict) and isinstance(node.get("_target_"), str)):
            raise InputError(f"{name} needs a `_target_` that names its class.")


def check_batch(config: Config, world_size: int) -> None:
    size = config.datamodule.batch_size
    if world_size > size and not config.datamodule.node:
        raise InputError(
            f"datamodule.batch_size={size} is the global batch, and each rank needs a sequence of "
            f"it. Use at most {size} ranks (trainer.devices x trainer.num_nodes), not {world_size}."
        )


def max_seconds(max_time: Any) -> float:
    """`trainer.max_time` in seconds."""
    if max_time is None:
        return math.inf
    try:
        if isinstance(max_time, dict):
            seconds = timedelta(**max_time).total_seconds()
        else:
            parts = [float(part) for part in reversed(str(max_time).split(":"))]
            units = {1: [1], 3: [1, 60, 3600], 4: [1, 60, 3600, 86400]}[len(parts)]
            seconds = sum(map(operator.mul, parts, units))
    except (KeyError, TypeError, ValueError):
        seconds = 0
    if not seconds > 0:
        raise InputError(
            f"trainer.max_time={max_time} is not a length of time. "
            "Write DD:HH:MM:SS, HH:MM:SS, a number of seconds, or {hours: 4}."
        )
    return seconds


def _check_range(name: str, value: Any, metadata: Any) -> None:
    if metadata["choices"] and value not in metadata["choices"]:
        raise InputError(f"{name}={value} is not one of: {', '.join(metadata['choices'])}.")
    for number in value if isinstance(value, list) else [value]:
        for words, bound in metadata["bounds"].items():
            if bound is None:
                continue
            if not (math.isfinite(number) and _COMPARISONS[words](number, bound)):
                raise InputError(f"{name}={value} must be a finite number {words} {bound}.")


def _check_model(model: ModelConfig) -> None:
    if model.head_dim is None and model.dim % model.n_heads:
        raise InputError(f"model.n_heads={model.n_heads} does not divide model.dim={model.dim}.")
    if model.n_heads % model.n_kv_heads:
        raise InputError(
            f"model.n_kv_heads={model.n_kv_heads} does not divide model.n_heads={model.n_heads}."
        )
    if model.head_width % 2:
        raise InputError(
            f"RoPE needs heads of even width, not {model.head_width} "
            "(model.head_dim, or else model.dim / model.n_heads)."
        )


def _check_trainer(trainer: TrainerConfig) -> None:
    for name, limit in (("max_steps", trainer.max_steps), ("max_epochs", trainer.max_epochs)):
        if limit is not None and limit < 1:
            raise InputError(f"trainer.{name}={limit} must be at least 1, or null for no limit.")
    if trainer.max_steps is None and trainer.max_epochs is None:
        raise InputError("The run has no end: set trainer.max_steps or trainer.max_epochs.")
    devices = trainer.devices
    if devices not in (None, "auto", -1) and not (type(devices) is int and devices > 0):
        raise InputError(
            f"trainer.devices={devices} must be a count or `auto`. "
            "CUDA_VISIBLE_DEVICES picks particular GPUs."
        )
    max_seconds(trainer.max_time)
