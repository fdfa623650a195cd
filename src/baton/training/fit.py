"""Assembles the module, the data and the Lightning Trainer for one attempt, and runs them."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint as Checkpointer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import environments
from lightning.pytorch.utilities import rank_zero_only

from baton.config.parse import literal
from baton.config.schema import Config
from baton.data.datamodule import TextDataModule
from baton.data.tokenizer import Tokenizer
from baton.errors import InputError
from baton.hardware.devices import pick_device
from baton.inference.pretrained import Pretrained
from baton.resilience.boundary import StepBoundary
from baton.resilience.loop import quiet_lightning, take_over_loop
from baton.resilience.ranks import Ranks
from baton.resilience.watchdog import Watchdog
from baton.resilience.writer import CheckpointWriter
from baton.runs.attempts import Attempt
from baton.runs.directory import Run
from baton.training.hardware_defaults import tune
from baton.training.kernel_cache import KernelCache
from baton.training.module import GPTModule
from baton.training.profiling import Trace
from baton.training.strategies import build_strategy


@dataclass
class Training:
    """One attempt, ready for `trainer.fit(module, datamodule=data, ckpt_path=...)`."""

    trainer: Trainer
    module: GPTModule
    data: TextDataModule
    conductor: StepBoundary

    def fit(self, ckpt_path: Path | str | None, source: Pretrained | None) -> None:
        """Begin from the run's own checkpoint, or else from `source`, or else from the seed."""
        self.module.resuming, self.module.source = ckpt_path is not None, source
        try:
            self.trainer.fit(self.module, datamodule=self.data, ckpt_path=ckpt_path)
        finally:
            self.data.close()
            with suppress(Exception):  # after a failure, a save in flight is still worth having
                self.conductor.writer.wait()


def assemble(
    config: Config,
    tokenizer: Tokenizer,
    pin: dict[str, Any],
    ranks: Ranks,
    attempt: Attempt,
    watchdog: Watchdog,
) -> Training:
    layout, run = ranks.layout, Run.of(config)
    quiet_lightning()
    rank_zero_only.rank = layout.rank  # type: ignore[attr-defined]
    writer = CheckpointWriter(ranks, config, tokenizer, pin)
    device = pick_device(ranks, config.trainer)
    config = tune(config, layout, device)
    module = GPTModule(config, tokenizer)
    data = TextDataModule(
        config.datamodule,
        config.seed,
        tokenizer=tokenizer,
        pin=pin,
        rank=layout.rank,
        world_size=layout.world_size,
    )
    conductor = StepBoundary(module, data, writer, ranks, attempt, watchdog)
    callbacks: list[Callback] = [conductor, *_build("callbacks", config.callbacks, Callback)]
    if config.trainer.compile:
        callbacks.append(KernelCache(config))
    if config.trainer.profile:
        callbacks.append(Trace(run.path / "profile" / f"rank{layout.rank}.json"))
    # The rendezvous has set torchrun's variables. Lightning must not take a SLURM job for its own.
    environment = (
        environments.TorchElasticEnvironment()  # type: ignore[attr-defined]
        if layout.world_size > 1
        else environments.LightningEnvironment()  # type: ignore[attr-defined]
    )
    precision: Any = config.trainer.precision
    trainer = Trainer(
        accelerator=device.type,
        devices=1,  # the strategy holds the real list
        num_nodes=layout.nodes,
        strategy=build_strategy(layout, device, writer),
        precision=precision,
        plugins=[environment],
        logger=_build("logger", config.logger, Logger) or False,
        callbacks=callbacks,
        max_steps=config.trainer.max_steps or -1,
        max_epochs=config.trainer.max_epochs or -1,
        log_every_n_steps=config.trainer.log_every_n_steps,
        val_check_interval=config.trainer.val_check_interval,
        check_val_every_n_epoch=None,
        num_sanity_val_steps=0,
        default_root_dir=run.path,
        enable_checkpointing=any(isinstance(callback, Checkpointer) for callback in callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
        enable_autolog_hparams=False,
        use_distributed_sampler=False,
        inference_mode=False,  # FSDP cannot reuse tensors made in that mode
    )
    take_over_loop(trainer, conductor.between_steps)
    return Training(trainer, module, data, conductor)


def _build(group: str, nodes: dict[str, Any], kind: type) -> list[Any]:
    built = []
    for name, node in nodes.items():
        if node is None:
            continue
        try:
            built.append(instantiate(literal(node), _convert_="all"))
        except InstantiationException as error:
            reason = _why_not_built(error, node["_target_"])
            raise InputError(f"{group}.{name} could not be built. {reason}") from None
        if not isinstance(built[-1], kind):
            raise InputError(
                f"{group}.{name}: {node['_target_']} is not a Lightning {kind.__name__}."
            )
    return built


def _why_not_built(error: BaseException, target: str) -> str:
    while error.__cause__:
        error = error.__cause__
    if isinstance(error, ModuleNotFoundError) and error.name == target:  # Hydra's last guess
        return "{0} has no {2}.".format(*target.rpartition("."))
    return f"{type(error).__name__}: {error}".splitlines()[0]
