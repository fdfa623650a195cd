"""What happens between two steps: validate, log, agree on whether to stop, save."""

import logging
import math
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Callback, Trainer

from baton.config.checks import max_seconds
from baton.data.datamodule import TextDataModule
from baton.errors import BatonError, SourceOutage
from baton.inference.request import Request, printable
from baton.resilience import signals
from baton.resilience.loop import validate_now
from baton.resilience.ranks import Ranks
from baton.resilience.watchdog import Watchdog
from baton.resilience.writer import CheckpointWriter
from baton.runs import checkpoint_store
from baton.runs.atomic import sync
from baton.runs.attempts import FINISHED, MAX_TIME, OUTAGE, Attempt
from baton.runs.checkpoints import Checkpoint
from baton.runs.directory import Run
from baton.training.module import GPTModule
from baton.training.report import Reporter, perplexity

log = logging.getLogger(__name__)


class _Stop(Exception):
    """The ranks agreed to end this attempt. Its argument is the cause."""


class StepBoundary(Callback):
    """Every rank takes each decision here alike, from its own counters or from `_agree`."""

    def __init__(
        self,
        module: GPTModule,
        data: TextDataModule,
        writer: CheckpointWriter,
        ranks: Ranks,
        attempt: Attempt,
        watchdog: Watchdog,
    ) -> None:
        self.module, self.data, self.writer = module, data, writer
        self.ranks, self.attempt, self.watchdog = ranks, attempt, watchdog
        self.config, self.run = module.config, Run.of(module.config)
        self.cause = FINISHED
        self.sample = ""

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.trainer, self.progress = trainer, self.module.progress
        self.data.position = self.progress.position
        self.report = Reporter(self.config, trainer)
        self.report.open(self.progress.step)
        self.attempt.hardware = self.report.hardware
        if self.progress.logged_step == 0:
            self.report.log_settings()
        self._saved_at = self._step_began = time.monotonic()
        self._deadline = time.monotonic() + max_seconds(self.config.trainer.max_time)
        self._saved = self._state() if trainer.ckpt_path else None
        self.attempt.seconds_starting = time.time() - self.attempt.started

    def on_train_end(self, *args: Any) -> None:
        self.report.close()

    def on_exception(self, *args: Any) -> None:
        if hasattr(self, "report"):
            self.report.close()

    def on_train_batch_end(self, *args: Any) -> None:
        self.watchdog.feed()
        seconds, row = time.monotonic() - self._step_began, self.progress.open_row
        assert row
        self.report.note_step(row, seconds)
        self.attempt.step = self.progress.step
        self.attempt.seconds_training += seconds
        if row["skipped"]:
            log.info("Step %d is skipped: its loss or gradient is not finite.", row["step"])
        else:
            self.attempt.train_loss = row["train/loss"]

    def on_validation_batch_start(self, *args: Any) -> None:
        self._feed_watchdog()
        self._agree()

    def between_steps(self) -> bool:
        """Returns whether there is another step to take."""
        try:
            self._close_step()
            if not self.progress.at_end(self.config.trainer):
                self._await_data(save_due=self._save_is_due())
                return True
        except _Stop as stop:
            self.cause = stop.args[0]
        self._save(background=False)
        return False

    def _close_step(self) -> None:
        """Validate and log the last step. If that is cut short, the next attempt does it."""
        progress, settings, row = self.progress, self.config.trainer, self.progress.open_row
        if row is None:
            return
        self._note_early_stop()
        validate = progress.step % settings.val_check_interval == 0 or progress.at_end(settings)
        diverged = progress.skipped_in_a_row >= settings.max_skipped_steps
        try:
            if validate and not diverged:
                row = row | self._validate()
        finally:
            if validate or row["skipped"] or progress.step % settings.log_every_n_steps == 0:
                self.report.log_row(row)
        if diverged:
            raise BatonError(
                f"The run diverged: the loss or gradient was not finite for the last "
                f"{progress.skipped_in_a_row} steps. Try a lower optimizer.lr."
            )
        progress.open_row = None

    def _validate(self) -> dict[str, float]:
        progress = self.progress
        if self.attempt.steps_done == 0:
            self._await_data(save_due=False)  # the validation set is still being read
        with self._timing("seconds_validating"):
            validate_now(self.trainer)
            loss = float(self.trainer.callback_metrics["val/loss"])
            if math.isfinite(loss):
                self._sample()
        self._note_early_stop()
        if math.isfinite(loss):
            progress.val_loss = self.attempt.val_loss = loss
            if progress.best_val_loss is None or loss < progress.best_val_loss:
                progress.best_val_loss, progress.best_step = loss, progress.step
        return {"val/loss": loss, "val/perplexity": perplexity(loss)}

    def _note_early_stop(self) -> None:
        """A callback may have set `should_stop`, perhaps on one rank alone."""
        self.progress.stopped_early |= bool(self.ranks.all_reduce_max(self.trainer.should_stop)[0])

    def _sample(self) -> None:
        if length := self.config.trainer.sample_tokens:
            # Sharded ranks must make the same number of passes, whatever tokens each draws.
            request = Request([""], length, 0.8, seed=self.config.seed, stop_at_end_of_text=False)
            with self.trainer.precision_plugin.forward_context():
                self.sample = printable(self.module.predict_step(request)[0].completion)
            self.report.log_text("sample", self.sample, self.progress.step)

    def _await_data(self, save_due: bool) -> None:
        """Wait until every rank has its next batch, and go on answering signals meanwhile."""
        self._step_began = time.monotonic()
        patience = time.monotonic() + 60 * self.config.datamodule.retry_minutes
        self._feed_watchdog()
        while True:
            if time.monotonic() < patience:  # a longer wait is no outage, but a hang
                self._feed_watchdog()
            ready, failure = False, None
            try:
                ready = self.data.wait(0.25)
            except BatonError as error:
                failure = error
            minutes = self.config.checkpoint.every_n_minutes or math.inf
            overdue = time.monotonic() - self._saved_at > 60 * minutes
            waiting, failed, overdue_anywhere = self._agree(not ready, bool(failure), overdue)
            if failed:
                self._give_up_on_data(failure)
            if (save_due or overdue_anywhere) and self.attempt.steps_done:
                self._save(background=self.config.checkpoint.asynchronous)
            if not waiting:
                return

    def _give_up_on_data(self, failure: BatonError | None) -> None:
        error = next(filter(None, self.ranks.on_each(lambda: [failure] if failure else [])))[0]
        if isinstance(error, SourceOutage):
            log.info("%s", error)
            raise _Stop(OUTAGE)
        if self.progress.step:
            self._save(background=False)
        raise error

    def _agree(self, *flags: bool) -> list[int]:
        """Which of `flags` any rank has set. Raises on all ranks if any has a reason to stop."""
        late = self.attempt.steps_done > 0 and time.monotonic() > self._deadline
        stop_signal, out_of_time, save_failed, *agreed = self.ranks.all_reduce_max(
            signals.received(), late, self.writer.failed, *flags
        )
        if save_failed:
            self.writer.wait()
        if stop_signal or out_of_time:
            raise _Stop(signal.Signals(stop_signal).name if stop_signal else MAX_TIME)
        return agreed

    def _feed_watchdog(self) -> None:
        self.watchdog.feed(starting=self.attempt.steps_done == 0)

    def _save_is_due(self) -> bool:
        settings, progress = self.config.checkpoint, self.progress
        intervals = settings.every_n_steps, settings.keep_every_n_steps
        return (
            any(interval and progress.step % interval == 0 for interval in intervals)
            or (settings.keep_epochs and progress.ends_epoch)
            or (settings.keep_best and progress.best_step == progress.step)
        )

    def _state(self) -> tuple[int, bool]:
        return self.progress.step, self.progress.open_row is None

    def _save(self, background: bool) -> None:
        with self._timing("seconds_saving"):
            if self._saved != self._state():
                self.writer.wait()
                self.report.flush()  # a checkpoint must not be ahead of the logs
                self._saved, self._saved_at = self._state(), time.monotonic()
                self.trainer.save_checkpoint(
                    self.run.checkpoints / f"step_{self.progress.step}",
                    weights_only=False,
                    storage_options={"background": background, "then": self._publish},
                )
            if not background:
                self.writer.wait()

    def _publish(self, checkpoint: Checkpoint) -> None:
        """On rank 0, perhaps in the writer's thread."""
        for path in (
            *self.run.path.glob("metrics.csv"),
            *self.run.path.glob("tensorboard/events.*"),
        ):
            sync(path)
        checkpoint_store.publish(checkpoint, self.config.checkpoint)
        self.attempt.saved_step = checkpoint.progress().step
        self.run.history.write(self.attempt)
        seconds = time.monotonic() - self._saved_at
        log.info("Saved %s in %.1f s.", checkpoint.path.name, seconds)
        step_seconds = self.attempt.seconds_training / max(1, self.attempt.steps_done)
        if seconds + step_seconds > (warning := self.config.requeue.warning_seconds or math.inf):
            log.warning(
                "A step and a save take %.0f s, but the job is warned only %g s before its limit. "
                "Raise hydra.launcher.signal_delay_s, or sbatch's --signal.",
                math.ceil(seconds + step_seconds),
                warning,
            )

    @contextmanager
    def _timing(self, account: str) -> Iterator[None]:
        """Charge the time to one of the attempt's accounts, and not to the step."""
        began = time.monotonic()
        try:
            yield
        finally:
            seconds = time.monotonic() - began
            setattr(self.attempt, account, getattr(self.attempt, account) + seconds)
            self._step_began += seconds
