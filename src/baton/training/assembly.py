"""Builds the module, the data and the Trainer that a config describes."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.plugins.environments.torchelastic import TorchElasticEnvironment
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, LightningDataModule, LightningModule
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from baton.branches.callbacks import BranchPoint, ReplayCheck
from baton.config import targets
from baton.config.checks import max_seconds
from baton.config.parse import to_yaml
from baton.config.schema import Config
from baton.data.datamodule import TextDataModule
from baton.data.tokenizer import Tokenizer
from baton.engine.attempt import RunAttempt
from baton.engine.checkpoint.hpc_checkpoint import HpcCheckpoint
from baton.engine.environment import RequeueEnvironment
from baton.engine.layout import RankLayout
from baton.engine.trainer import Trainer
from baton.errors import InputError
from baton.inference.lightning import quiet_lightning
from baton.inference.run_settings import run_settings
from baton.models import cost
from baton.models.network import with_late_layers
from baton.parallel.devices import pick_device
from baton.parallel.parallelize import local_rows
from baton.runs.checkpoints import Checkpoint
from baton.seeds import derive_seed, reseed
from baton.training import classes, strategies
from baton.training.batches import WeighShares
from baton.training.callbacks.kernel_cache import KernelCache
from baton.training.callbacks.profiling import Trace
from baton.training.callbacks.report import COLUMNS, Reporter
from baton.training.callbacks.task_scores import TaskScores
from baton.training.hardware_defaults import tune
from baton.training.module import GPTModule
from baton.training.startup import Startup, warn_if_disk_is_short


@dataclass
class Training:
    trainer: Trainer
    module: LightningModule
    data: LightningDataModule
    reporter: Reporter

    def fit(self) -> None:
        try:
            self.trainer.fit(self.module, datamodule=self.data)
        finally:
            if isinstance(self.data, TextDataModule):
                self.data.close()


def assemble(startup: Startup, attempt: RunAttempt) -> Training:
    layout, tokenizer = attempt.ranks.layout, startup.tokenizer()
    quiet_lightning()
    rank_zero_only.rank = layout.rank  # type: ignore[attr-defined]
    device = pick_device(attempt.ranks, startup.config.trainer)
    config = classes.with_count(startup.config, startup.transformers_folder())
    if attempt.ranks.is_first:
        warn_if_disk_is_short(attempt.run, config)
    config, hardware = tune(config, attempt.ranks, device)
    # So that what a user's constructors draw is the same on each rank and in each attempt.
    reseed(derive_seed(config.seed, "assembly"))
    module = _module(config, startup, tokenizer, layout, device)
    data = _datamodule(config, startup, tokenizer, layout)
    reporter = Reporter(config, startup)
    callbacks = [reporter, *_callbacks(config, _describer(startup, tokenizer, module))]
    for callback in callbacks:
        if isinstance(callback, TaskScores):
            callback.load(attempt, config, tokenizer)
    if isinstance(module, GPTModule):
        width = 2 if hardware.bf16 else 4
        module.gathered_for_a_sample = cost.sample_bytes(config, hardware) // width
        module.unsharded = cost.unsharded(config, hardware, config.datamodule.micro_batch_size)
    elif isinstance(data, TextDataModule):
        data.scores_every_batch = True
        callbacks.append(WeighShares())
    if config.trainer.compile or (config.uses_flex_attention and device.type == "cuda"):
        callbacks.append(KernelCache(config))
    if startup.earlier:
        callbacks.insert(0, BranchPoint(startup))
    if startup.last_step:
        callbacks.append(ReplayCheck(startup.logged_by_parent))
    if config.trainer.profile:
        callbacks.append(Trace(attempt.run.path / "profile" / f"rank{layout.rank}.json"))
    settings, loggers = config.trainer, [n for n in config.logger.items() if n[1]]
    accumulated = settings.more.get("accumulate_grad_batches", 1)
    arguments = {
        "accelerator": device.type,
        "devices": 1,  # the strategy holds the real list
        "num_nodes": layout.nodes,
        "strategy": strategies.build_strategy(layout, device, module),
        "precision": settings.precision,
        "logger": [targets.build(f"logger.{k}", node, Logger) for k, node in loggers] or False,
        "callbacks": callbacks,
        "max_steps": settings.max_steps or -1,
        "max_epochs": settings.max_epochs or -1,
        "gradient_clip_val": settings.gradient_clip_val if module.automatic_optimization else None,
        "log_every_n_steps": settings.log_every_n_steps,
        "val_check_interval": settings.val_check_interval * accumulated,
        "check_val_every_n_epoch": None,
        "num_sanity_val_steps": 0,
        "default_root_dir": attempt.run.path,
        "enable_progress_bar": any(isinstance(each, ProgressBar) for each in callbacks),
        "enable_model_summary": False,
        "enable_autolog_hparams": False,
        "inference_mode": False,  # FSDP cannot reuse tensors made in that mode
    } | _more_arguments(config)
    arguments["plugins"] = [_environment(config, layout), *arguments.get("plugins", [])]
    trainer = Trainer(
        seed=config.seed,
        attempt=attempt,
        attempt_seconds=max_seconds(settings.max_time),
        validate_at_end=True,
        **arguments,
    )
    trainer.first_columns, trainer.pause_after = COLUMNS, startup.last_step
    trainer.restorer.is_inherited = bool(startup.earlier or startup.last_step)
    return Training(trainer, module, data, reporter)


def try_trainer_arguments(config: Config) -> None:
    """Lightning checks their values, with no device and no folder touched."""
    from lightning.pytorch import Trainer as StockTrainer

    quiet_lightning()
    for name, value in _more_arguments(config).items():
        plain: dict[str, Any] = {
            "logger": False,
            "accelerator": "cpu",
            "plugins": [LightningEnvironment()],
        }
        try:
            if name != "sync_batchnorm":  # which is for GPUs alone
                StockTrainer(**plain | {name: value})
        except (MisconfigurationException, TypeError, ValueError) as error:
            raise InputError(f"trainer.{name}={config.trainer.more[name]}: {error}") from None


def _module(
    config: Config, startup: Startup, tokenizer: Tokenizer, layout: RankLayout, device: torch.device
) -> LightningModule:
    if not classes.is_lightning_module(config):
        module = GPTModule(
            config, tokenizer, settings=run_settings(config, tokenizer, startup.base)
        )
        module.resuming, module.source = bool(startup.checkpoint), startup.source
        module.stored = startup.transformers_folder()
        return module
    own = classes.own_network(config, None, None)
    assert isinstance(own, LightningModule)
    if startup.source:
        startup.source.load_into(with_late_layers(own), local_rows)
    strategies.place_own_module(own, config.trainer, layout, device)
    return own


def _datamodule(
    config: Config, startup: Startup, tokenizer: Tokenizer, layout: RankLayout
) -> LightningDataModule:
    if config.datamodule.node:
        return classes.own_datamodule(config.datamodule.node)
    ranks: dict[str, Any] = {"rank": layout.rank, "world_size": layout.world_size}
    inputs: dict[str, Any] = {"tokenizer": tokenizer, "pin": startup.pin}
    return TextDataModule(
        config.datamodule, config.seed, **inputs, **ranks, max_steps=config.trainer.max_steps
    )


def _callbacks(config: Config, describe: Callable[[Path], None]) -> list[Callback]:
    keys = config.checkpoint
    saving: dict[str, Any] = {
        "monitor": "val/loss" if keys.keep_best else None,
        "every_n_train_steps": keys.every_n_steps,
        "every_n_epochs": None,
        "every_n_minutes": keys.every_n_minutes,
        "keep_last": keys.keep_last,
        "keep_every_n_steps": keys.keep_every_n_steps,
        "keep_epochs": keys.keep_epochs,
        "asynchronous": keys.asynchronous,
        "sharded": True,
        "describe": describe,
    }
    callbacks = []
    for name, node in config.callbacks.items():
        if node:
            target = targets.locate(f"callbacks.{name}", node)
            saves = isinstance(target, type) and issubclass(target, HpcCheckpoint)
            offered = saving if saves else {}
            callbacks.append(targets.build(f"callbacks.{name}", node, Callback, **offered))
    savers = [each for each in callbacks if isinstance(each, HpcCheckpoint)]
    saver = savers[-1] if savers else HpcCheckpoint(**saving)
    saver.sharded, saver.describe = True, describe
    # Last, so that `trainer.checkpoint_callback` is the user's own, if there is one.
    return [*(each for each in callbacks if each not in savers), saver]


def _describer(
    startup: Startup, tokenizer: Tokenizer, module: LightningModule
) -> Callable[[Path], None]:
    """What makes a checkpoint complete in itself."""
    texts = {"config.yaml": to_yaml(startup.config), "data.json": json.dumps(startup.pin)}
    if not startup.config.init_from:
        tokenizer = tokenizer.for_new_model(keeps_family=startup.config.datamodule.has_chat)
    tokenizer = tokenizer.with_room_for(startup.config.datamodule.seq_len)

    def describe(folder: Path) -> None:
        tokenizer.save(folder / "tokenizer")
        for name, text in texts.items():
            (folder / name).write_text(text, encoding="utf-8")
        if startup.base:
            Checkpoint(folder).base_file.write_text(startup.base.to_json())
        if startup.config.model.is_transformers:
            module.model.describe(folder / "transformers")  # type: ignore[union-attr, operator]

    return describe


def _more_arguments(config: Config) -> dict[str, Any]:
    def built(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [built(key, item) for item in value]
        is_node = isinstance(value, dict) and "_target_" in value
        return targets.build(key, value) if is_node else value

    more = {name: built(f"trainer.{name}", value) for name, value in config.trainer.more.items()}
    if not isinstance(more.get("plugins", []), list):
        more["plugins"] = [more["plugins"]]
    return more


def _environment(config: Config, layout: RankLayout) -> Any:
    """The rendezvous has set torchrun's variables."""
    if RequeueEnvironment.detect():
        return RequeueEnvironment(**asdict(config.requeue))
    return TorchElasticEnvironment() if layout.world_size > 1 else LightningEnvironment()
