"""What decides a run's later steps, and Lightning leaves out of a checkpoint: each rank's own."""

from dataclasses import fields
from typing import TYPE_CHECKING, Any

import torch
from lightning.fabric.utilities.apply_func import move_data_to_device
from lightning.pytorch.trainer.connectors.logger_connector.result import (
    _Metadata,
    _ResultMetric,
    _Sync,
)
from torch import Tensor, nn
from torchmetrics import Metric

if TYPE_CHECKING:
    from baton.engine.trainer import Trainer

KEY = "baton"


def add_to(checkpoint: dict[str, Any], trainer: "Trainer") -> None:
    module, loop = trainer.lightning_module, trainer.fit_loop
    replicated = {f"module.{name}" for name in checkpoint["state_dict"] if trainer.world_size == 1}
    parameters, submodules = dict(module.named_parameters()), dict(module.named_modules())
    names = {id(parameter): name for name, parameter in parameters.items()}
    state = checkpoint[KEY] = {
        "seed": trainer.seed,
        "world_size": trainer.world_size,
        "should_stop": trainer.should_stop,
        "buffers": {k: v for k, v in _networks(trainer).named_buffers() if k not in replicated},
        "frozen": [name for name, parameter in parameters.items() if not parameter.requires_grad],
        "frozen_by_script": sorted(trainer.frozen_by_script),
        "groups": [
            [[names.get(id(p)) for p in group["params"]] for group in optimizer.param_groups]
            for optimizer in trainer.optimizers
        ],
        "evaluating": [name for name, submodule in submodules.items() if not submodule.training],
        "ddp_sends_buffers": getattr(trainer.model, "require_forward_param_sync", None),
        "callback_metrics": dict(trainer._logger_connector._callback_metrics),
        "torchmetrics": {
            name: metric.metric_state
            | {k: v for k, v in vars(metric).items() if type(v) in (int, Tensor)}
            for name, metric in _networks(trainer).named_modules()
            if isinstance(metric, Metric)
        },
        "in_first_batch": trainer._logger_connector._first_loop_iter,  # or `self.log` would reset
        "logged": {
            key: _dump_result(result)
            for key, result in loop.epoch_loop._results.items()
            if not result.has_reset
        },
    }
    if not module.automatic_optimization:  # it may be accumulating by itself
        state["gradients"] = {k: p.grad for k, p in parameters.items() if p.grad is not None}
    if reader := loop.feed.reader:
        name = type(trainer.datamodule).__qualname__  # type: ignore[attr-defined]
        state["loader"], datamodule_state = reader.state_dict(checkpoint.get(name))
        if datamodule_state:
            checkpoint[name] = datamodule_state


def load(trainer: "Trainer", state: dict[str, Any]) -> None:
    """`state` is empty for a checkpoint that Lightning or an earlier Baton wrote."""
    if not state:
        return
    module, loop = trainer.lightning_module, trainer.fit_loop
    loader_state, device = state.pop("loader", None), trainer.strategy.root_device
    state = move_data_to_device(state, device)
    submodules, parameters = dict(module.named_modules()), dict(module.named_parameters())
    trainer.should_stop = state["should_stop"]
    owners = dict(_networks(trainer).named_modules())
    for name, saved in state["buffers"].items():
        owner, _, leaf = name.rpartition(".")
        live = getattr(owners.get(owner), leaf, None)
        if live is not None and (live.shape, live.dtype) == (saved.shape, saved.dtype):
            live.detach().copy_(saved)
        elif owner in owners:
            setattr(owners[owner], leaf, saved)
    frozen, evaluating = set(state["frozen"]), set(state["evaluating"])
    rethought = trainer.frozen_by_script ^ set(state["frozen_by_script"])
    for name, parameter in parameters.items():
        if name not in rethought:
            parameter.requires_grad = name not in frozen
        parameter.grad = state.get("gradients", {}).get(name)
    for name, submodule in submodules.items():
        submodule.training = name not in evaluating
    if state["ddp_sends_buffers"] is not None and trainer.world_size > 1:
        trainer.model.require_forward_param_sync = state["ddp_sends_buffers"]  # type: ignore[union-attr]
    trainer._logger_connector._callback_metrics.update(state["callback_metrics"])
    for name, values in state["torchmetrics"].items():
        if name in owners:
            vars(owners[name]).update(values, _computed=None)
    trainer._logger_connector._first_loop_iter = state["in_first_batch"]
    for key, result in state["logged"].items():
        loop.epoch_loop._results[key] = _load_result(result, trainer).to(device)
    if loader_state and (reader := loop.feed.reader):
        lasts = not trainer.reload_dataloaders_every_n_epochs  # type: ignore[attr-defined]
        reader.load_state_dict(loader_state, trainer.num_training_batches, lasts=lasts)


def keep_dtypes(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """`load_state_dict` has cast each tensor of the state to its parameter's dtype."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    numbers = [number for group in saved.get("param_groups", ()) for number in group["params"]]
    for parameter, number in zip(parameters, numbers, strict=False):
        for name, value in saved.get("state", {}).get(number, {}).items():
            live = optimizer.state.get(parameter, {}).get(name)
            if isinstance(value, Tensor) and isinstance(live, Tensor) and live.dtype != value.dtype:
                optimizer.state[parameter][name] = value.to(live.device)


def _networks(trainer: "Trainer") -> nn.Module:
    """The module, and those that callbacks hold, such as an average of it."""
    networks = nn.ModuleDict({"module": trainer.lightning_module})
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        for name, value in vars(callback).items():
            if isinstance(value, nn.Module):
                networks[f"{type(callback).__name__} {name}"] = value
    return networks


def _dump_result(result: _ResultMetric) -> dict[str, Any]:
    """What `self.log` has summed so far in this epoch."""
    meta = {key.name: getattr(result.meta, key.name) for key in fields(_Metadata)}
    sync = meta.pop("_sync")
    return {
        "meta": meta | {"reduce_fx": result.meta.reduce_fx.__name__},
        "sync": {"_should": sync.should, "rank_zero_only": sync.rank_zero_only},
        "sums": result.metric_state if result.is_tensor else None,
        "last": result._forward_cache,
    }


def _load_result(saved: dict[str, Any], trainer: "Trainer") -> _ResultMetric:
    meta = _Metadata(**saved["meta"])
    meta.sync = _Sync(fn=trainer.strategy.reduce, **saved["sync"])
    result = _ResultMetric(meta, is_tensor=saved["sums"] is not None)
    if saved["sums"] is None:
        metric = trainer.lightning_module.get_submodule(str(meta.metric_attribute))
        vars(result).update(value=metric)
    vars(result).update(saved["sums"] or {}, _forward_cache=saved["last"], _update_count=1)
    return result
