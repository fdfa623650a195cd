"""What a user sees of a run: the opening lines, the progress bar, the metrics and the samples."""

import logging
import math
import resource
import sys
from typing import Any

import torch
from lightning.pytorch import Trainer
from rich import progress as bars
from rich.console import Console

from baton.config.identity import result_values
from baton.config.parse import to_yaml
from baton.config.schema import Config
from baton.hardware.gpus import peak_flops
from baton.models import cost
from baton.runs import metrics
from baton.runs.directory import Run
from baton.training.loggers import TensorBoard

log = logging.getLogger(__name__)


class Reporter:
    """All ranks may call it; only rank 0 writes."""

    def __init__(self, config: Config, trainer: Trainer) -> None:
        self._config, self._trainer, self._run = config, trainer, Run.of(config)
        self._device = trainer.strategy.root_device
        self._tokens_a_step = config.datamodule.batch_size * config.datamodule.seq_len
        self._step_seconds: list[float] = []
        self._bar = bars.Progress(
            bars.TextColumn("step"),
            bars.MofNCompleteColumn(),
            bars.BarColumn(bar_width=None),
            bars.TextColumn("{task.description}"),
            bars.TimeRemainingColumn(),
            console=Console(stderr=True),
            transient=True,
            speed_estimate_period=600,
            refresh_per_second=2,
            redirect_stdout=sys.stdout.isatty(),
            disable=not (trainer.is_global_zero and sys.stderr.isatty()),
        )

    @property
    def hardware(self) -> str:
        settings, ranks = self._config.trainer, self._trainer.world_size
        strategy = f" ({settings.strategy.replace('auto', 'fsdp')})" if ranks > 1 else ""
        compiled = ", compiled" if settings.compile else ""
        return f"{ranks} x {self._device_name()}{strategy} | {settings.precision}{compiled}"

    def open(self, step: int) -> None:
        config, data = self._config, self._config.datamodule
        if step and self._trainer.is_global_zero:
            self._mention_other_hardware()
        log.info("%s parameters | %s", f"{cost.parameters(config.model):,}", self.hardware)
        log.info(
            "%s tokens a step: %d sequences of %d, %s at a time on a rank",
            f"{self._tokens_a_step:,}",
            data.batch_size,
            data.seq_len,
            data.micro_batch_size,
        )
        self._task = self._bar.add_task("", total=config.trainer.max_steps, completed=step)
        if not self._bar.disable:
            self._bar.start()

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def log_settings(self) -> None:
        for logger in self._trainer.loggers:
            logger.log_hyperparams(result_values(self._config))
        self.log_text("config", to_yaml(self._config), step=0)

    def log_text(self, name: str, text: str, step: int) -> None:
        for logger in self._trainer.loggers:
            if isinstance(logger, TensorBoard):
                logger.log_text(name, text, step)

    def note_step(self, row: dict[str, Any], seconds: float) -> None:
        """Add the speed since the last logged row to a step's `row`."""
        self._step_seconds.append(seconds)
        rate = self._tokens_a_step * len(self._step_seconds) / sum(self._step_seconds)
        row["tokens_per_s"] = round(rate, 1)
        row["memory_gb"] = round(self._peak_memory() / 1e9, 3)
        if self._trainer.precision == "bf16-mixed" and (peak := peak_flops(self._device_name())):
            flops = rate * cost.flops_per_token(self._config.model, self._config.datamodule.seq_len)
            row["mfu"] = round(flops / peak / self._trainer.world_size, 4)
        summary = f"loss {row['train/loss']:.3f}  {rate:,.0f} tok/s "
        self._bar.update(self._task, completed=row["step"], description=summary)

    def log_row(self, row: dict[str, Any]) -> None:
        self._step_seconds.clear()
        if not self._trainer.is_global_zero:
            return
        metrics.append_row(self._run.metrics, row)
        scalars = {k: v for k, v in row.items() if k not in ("step", "batch_digest")}
        for logger in self._trainer.loggers:
            logger.log_metrics(scalars, row["step"])
        step = f"step {row['step']}/{self._config.trainer.max_steps or '?'}"
        log.info(
            "%s  loss %.4f  lr %.2e  %s tok/s  MFU %s",
            step,
            row["train/loss"],
            row["lr"],
            f"{row['tokens_per_s']:,.0f}",
            f"{row['mfu']:.1%}" if "mfu" in row else "n/a",
            extra={"file_only": not self._bar.disable},
        )
        if "val/loss" in row:
            log.info(
                "%s  val loss %.4f  perplexity %.2f", step, row["val/loss"], row["val/perplexity"]
            )

    def flush(self) -> None:
        for logger in self._trainer.loggers:
            logger.save()

    def _mention_other_hardware(self) -> None:
        before, precision = self._run.last_hardware(), self._config.trainer.precision
        if not before or before == self.hardware:
            return
        log.info("The earlier steps ran on %s, so rounding will differ from here on.", before)
        if precision not in before:
            log.warning(
                "The precision changes to %s, which trainer.precision=auto means on this device. "
                "A run that is started with a stated precision keeps it everywhere.",
                precision,
            )

    def _device_name(self) -> str:
        return torch.cuda.get_device_name(self._device) if self._device.type == "cuda" else "cpu"

    def _peak_memory(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device)
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def perplexity(loss: float) -> float:
    return math.exp(loss) if loss < 700 else math.inf
