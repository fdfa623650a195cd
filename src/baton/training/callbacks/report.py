"""What a user sees of a run: the opening lines, the progress bar, the metrics and the samples."""

import logging
import math
import resource
import sys
from dataclasses import replace
from itertools import takewhile
from typing import Any

import torch
from lightning.pytorch import Callback
from lightning.pytorch.strategies import DDPStrategy
from rich import progress as bars
from rich.console import Console

from baton.branches import lineage
from baton.config.identity import result_values
from baton.config.parse import to_yaml
from baton.config.schema import Config
from baton.data.batches import Batch
from baton.data.datamodule import TextDataModule
from baton.engine.trainer import Trainer
from baton.errors import BatonError
from baton.inference.request import Request, printable
from baton.models import cost
from baton.parallel.gpus import peak_flops
from baton.runs.checkpoints import PROGRESS
from baton.runs.directory import Run
from baton.training.loggers import TensorBoard
from baton.training.module import GPTModule
from baton.training.startup import Startup

log = logging.getLogger(__name__)

COLUMNS = (
    *("step", "epoch", "tokens", "train/loss", "val/loss", "val/perplexity", "lr", "grad_norm"),
    *("skipped", "tokens_per_s", "mfu", "memory_gb", "batch_digest"),
)
SAMPLE_QUESTION = "What can you do?"


class Reporter(Callback):
    """Every rank calls it; only rank 0 writes."""

    def __init__(self, config: Config, startup: Startup | None = None) -> None:
        self._config, self._run = config, Run.of(config)
        self._startup = startup or Startup(config, None, {})
        self._seconds = self._tokens = 0.0  # since the last logged row
        self._shown_step = 0
        self._bar: bars.Progress | None = None
        self.sample = ""

    @property
    def hardware(self) -> str:
        """The run's layout in words. An attempt with other words rounds differently."""
        settings, ranks = self._config.trainer, self._trainer.world_size
        replicated = isinstance(self._trainer.strategy, DDPStrategy)
        name = "ddp" if replicated else settings.strategy.replace("auto", "fsdp")
        strategy = f" ({name})" if ranks > 1 else ""
        details = [settings.precision]
        if settings.compile:
            details.append("compiled")
        if settings.attention == "flex" and self._device.type == "cuda":
            details.append("flex attention")
        module = self._trainer.lightning_module
        if isinstance(module, GPTModule) and module.unsharded.gradients:
            details.append(f"{module.unsharded.gradients:.0%} of gradients reduced once a step")
        return f"{ranks} x {self._device_name()}{strategy} | {', '.join(details)}"

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._trainer: Trainer = trainer
        self._device = trainer.strategy.root_device
        config, data, progress = self._config, self._config.datamodule, trainer.progress
        # A user's module counts no tokens, and a branch may have changed the size of a step.
        then = [*self._startup.earlier, config][0].datamodule
        so_far = progress.more.get("tokens_seen", progress.step * then.batch_size * then.seq_len)
        self._tokens_before = module.tokens if isinstance(module, GPTModule) else so_far
        self._shown_step = progress.step
        if (progress.step or config.branch.step) and trainer.is_global_zero:
            self._mention_other_hardware()
        trainer.attempt.record.hardware = self.hardware
        trainer.attempt.record.parameters = cost.parameters(config.model)
        log.info("%s parameters | %s", f"{cost.parameters(config.model):,}", self.hardware)
        if not data.node:
            log.info(
                "%s tokens a step: %d sequences of %d, %s at a time on a rank",
                f"{data.batch_size * data.seq_len:,}",
                data.batch_size,
                data.seq_len,
                data.micro_batch_size if isinstance(module, GPTModule) else "all",
            )
        is_new = not trainer.attempt.checkpoint or not (
            progress.logged_step or progress.event_sizes
        )
        if (is_new or self._startup.earlier) and not self._startup.last_step:
            for logger in trainer.loggers:
                logger.log_hyperparams(result_values(config))
            self._log_text("config", to_yaml(config), step=config.branch.step or 0)
        if trainer.is_global_zero and sys.stderr.isatty() and not trainer.progress_bar_callback:
            self._bar = _progress_bar()
            self._task = self._bar.add_task(
                "", total=config.trainer.max_steps, completed=progress.step
            )
            self._bar.start()

    def on_train_end(self, *args: Any) -> None:
        if self._bar:
            self._bar.stop()

    def on_exception(self, *args: Any) -> None:
        self.on_train_end()

    def on_train_batch_end(
        self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if trainer.fit_loop._should_accumulate():
            return
        step = trainer.progress.step
        row = module.last_step if isinstance(module, GPTModule) else self._row(outputs, batch)
        row = row | self._speed(row.get("tokens"), batch)
        if isinstance(batch, Batch) and batch.sources:
            counts, length = batch.position["sequences"], self._config.datamodule.seq_len
            row |= {f"tokens/{source}": count * length for source, count in counts.items()}
        is_wanted = trainer.metrics.is_logging_step or bool(row.get("skipped"))
        trainer.metrics.add(row, wanted=is_wanted)
        if row.get("skipped"):
            log.info("Step %d is skipped: its loss or gradient is not finite.", step)
        if self._bar:
            self._bar.update(self._task, completed=step, description=_summary(row))
        if is_wanted:
            self._show_step()
        if (
            count := getattr(module, "skipped_in_a_row", 0)
        ) >= self._config.trainer.max_skipped_steps:
            trainer.metrics.write_row()
            raise BatonError(
                f"The run diverged: the loss or gradient was not finite for the last {count} "
                "steps. Try a lower optimizer.lr."
            )

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        if trainer.sanity_checking or "val/loss" not in (trainer.progress.pending_metrics or {}):
            return
        loss = trainer.progress.pending_metrics["val/loss"]
        trainer.metrics.add({"val/perplexity": perplexity(loss)})
        self._show_step()
        row = trainer.progress.pending_metrics
        sources = [name for name in self._config.datamodule.mixture if f"val/loss/{name}" in row]
        each = "".join(f"  {name} {row[f'val/loss/{name}']:.4f}" for name in sources)
        label = self._step_label()
        log.info("%s  val loss %.4f  perplexity %.2f%s", label, loss, perplexity(loss), each)
        length = self._config.trainer.sample_tokens
        if length and math.isfinite(loss) and isinstance(module, GPTModule):
            with trainer.precision_plugin.forward_context():
                self.sample = printable(self._sample(module, length))
            self._log_text("sample", self.sample, trainer.progress.step)

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        """`baton prepare` reads the place in the data, without torch."""
        if isinstance(trainer.datamodule, TextDataModule):
            checkpoint.setdefault(PROGRESS, {})["position"] = trainer.datamodule.position
            if not isinstance(module, GPTModule) and trainer.progress.step:
                checkpoint[PROGRESS]["tokens_seen"] = self._tokens_before

    def _sample(self, module: GPTModule, length: int) -> str:
        # Sharded ranks must make the same number of passes, whatever tokens each draws.
        request = Request([""], length, 0.8, seed=self._config.seed, stop_at_end_of_text=False)
        if not self._config.datamodule.has_chat:
            return module.predict_step(request)[0].completion
        [reply] = module.predict_step(replace(request, prompts=[SAMPLE_QUESTION], chat=True))
        said = takewhile(lambda token: token not in module.settings.stop_ids, reply.tokens)
        return f"> {SAMPLE_QUESTION}\n\n{module.tokenizer.decode([*said])}"

    def _row(self, outputs: Any, batch: Any) -> dict[str, Any]:
        """What can be seen from outside of a user's LightningModule. The loss is this rank's."""
        trainer, data = self._trainer, self._config.datamodule
        row: dict[str, Any] = {}
        if isinstance(batch, Batch):
            tokens = self._tokens_before + data.batch_size * data.seq_len
            row |= {"tokens": tokens, "batch_digest": batch.digest}
        if (loss := outputs.get("loss") if isinstance(outputs, dict) else outputs) is not None:
            row["train/loss"] = float(loss) * trainer.accumulate_grad_batches
        return row

    def _speed(self, tokens: int | None, batch: Any) -> dict[str, float]:
        """Since the last logged row."""
        trainer, data = self._trainer, self._config.datamodule
        row = {"memory_gb": round(self._peak_memory() / 1e9, 3)}
        if tokens is None:
            return row
        self._tokens += tokens - self._tokens_before
        self._seconds += trainer.fit_loop.boundary.step_seconds
        self._tokens_before, rate = tokens, self._tokens / self._seconds
        row["tokens_per_s"] = round(rate, 1)
        is_known = self._config.model.is_stock and not data.node
        peak = peak_flops(self._device_name(), bf16=trainer.precision == "bf16-mixed")
        if is_known and peak:
            flops = rate * cost.flops_per_token(self._config.model, data.seq_len)
            row["mfu"] = round(flops / peak / trainer.world_size, 4)
        return row

    def _show_step(self) -> None:
        progress = self._trainer.progress
        if self._shown_step == progress.step:
            return
        self._shown_step, self._seconds, self._tokens = progress.step, 0.0, 0.0
        row = progress.pending_metrics or {}
        styles = {"train/loss": "loss {:.4f}", "lr": "lr {:.2e}", "tokens_per_s": "{:,.0f} tok/s"}
        words = [style.format(row[name]) for name, style in styles.items() if name in row]
        words.append(f"MFU {row['mfu']:.1%}" if "mfu" in row else "MFU n/a")
        has_bar = bool(self._bar or self._trainer.progress_bar_callback)
        log.info("%s", "  ".join([self._step_label(), *words]), extra={"file_only": has_bar})

    def _step_label(self) -> str:
        return f"step {self._trainer.progress.step}/{self._config.trainer.max_steps or '?'}"

    def _log_text(self, name: str, text: str, step: int) -> None:
        for logger in self._trainer.loggers:
            if isinstance(logger, TensorBoard):
                logger.log_text(name, text, step)

    def _mention_other_hardware(self) -> None:
        before, precision = self._run.last_hardware(), self._config.trainer.precision
        if not before and (self._startup.earlier or self._startup.last_step):
            before = getattr(lineage.read(self._run), "hardware", None)
        if not before or before == self.hardware:
            return
        log.info("The earlier steps ran on %s, so rounding will differ from here on.", before)
        if precision not in before and self._startup.config.trainer.precision == "auto":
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


def _progress_bar() -> bars.Progress:
    return bars.Progress(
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
    )


def _summary(row: dict[str, Any]) -> str:
    styles = {"train/loss": "loss {:.3f}  ", "tokens_per_s": "{:,.0f} tok/s "}
    return "".join(style.format(row[name]) for name, style in styles.items() if name in row)


def perplexity(loss: float) -> float:
    return math.exp(loss) if loss < 700 else math.inf
