"""What happens between two steps: wait for data, agree on whether to stop, save."""

import logging
import math
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING
from weakref import proxy

from baton.engine import signals
from baton.engine.loaders.common import ResumableStream
from baton.errors import BatonError, Interrupted, SourceOutage
from baton.runs import metrics
from baton.runs.attempts import MAX_TIME, OUTAGE
from baton.runs.checkpoints import Checkpoint, Progress
from baton.storage.atomic import sync

if TYPE_CHECKING:
    from baton.engine.trainer import Trainer

log = logging.getLogger(__name__)


class StepBoundary:
    """Every rank takes each decision here alike, from its own counters or from `agree`."""

    def __init__(self, trainer: "Trainer", stream: ResumableStream | None) -> None:
        attempt = trainer.attempt
        assert attempt.record
        self.trainer, self.stream, self.progress = trainer, stream, trainer.progress
        self.ranks, self.record, self.watchdog = attempt.ranks, attempt.record, attempt.watchdog
        self.saver, self.writer, self.run = trainer.hpc_checkpoint, trainer.writer, attempt.run
        self._now = self.watchdog.now
        self._saved_at = self._step_began = self._now()
        record = self.record  # which may hold the steps of a `fit` that was paused
        spent = record.seconds_training + record.seconds_validating + record.seconds_saving
        self._deadline, self._steps_before = (
            self._now() + trainer.attempt_seconds - spent,
            record.step,
        )
        self._saved = self._state() if attempt.checkpoint else None
        self._is_clear = (
            False  # whether the ranks have agreed that `between_steps` has nothing to do
        )
        self.record.seconds_starting = time.time() - record.started - spent

    @property
    def step_seconds(self) -> float:
        """Of the step under way, without validation and saving."""
        return self._now() - self._step_began

    def after_step(self) -> None:
        self.watchdog.feed()
        self.record.step, self.record.step_ended = self.progress.step, time.time()
        self.record.seconds_training += self.step_seconds

    def between_steps(self, *, may_save: bool = True) -> None:
        """Wait until every rank has its next batch, and go on answering signals meanwhile."""
        self._step_began = self._now()
        patience = self._now() + (self.stream.patience_seconds if self.stream else 0)
        self.feed_watchdog()
        is_clear, self._is_clear = self._is_clear, False
        if is_clear:
            return
        while True:
            if self._now() < patience:  # a longer wait is no outage, but a hang
                self.feed_watchdog()
            ready, failure = False, None
            try:
                ready = self.stream.wait(0.25) if self.stream else True
            except BatonError as error:
                failure = error
            waiting, failed, is_due = self.agree(not ready, bool(failure), self._is_save_due())
            if failed:
                self._give_up_on_data(failure)
            if may_save and is_due and self.record.steps_done:
                self.save(background=self.saver.asynchronous)
            if not waiting:
                return

    def agree(self, *flags: bool) -> list[int]:
        """Which of `flags` any rank has set. Raises on all ranks if any has a reason to stop."""
        self._is_clear = False
        stop_signal, out_of_time, save_failed, *agreed = self.ranks.all_reduce_max(
            *self._reasons_to_stop(), *flags
        )
        if save_failed:
            self.writer.wait()
        if stop_signal or out_of_time:
            raise Interrupted(signal.Signals(stop_signal).name if stop_signal else MAX_TIME)
        return agreed

    def look_ahead(self, *flags: bool) -> list[int]:
        """Which of `flags` any rank has set. It acts on nothing, so it may come inside a step.

        The same collective asks whether any rank needs `between_steps`, which most steps then skip.
        """
        needed, *agreed = self.ranks.all_reduce_max(self._may_need_crossing(), *flags)
        self._is_clear = not needed
        return agreed

    def feed_watchdog(self) -> None:
        self.watchdog.feed(starting=self.record.step == self._steps_before)

    def save(self, background: bool) -> None:
        path = self.run.checkpoints / f"step_{self.progress.step}"
        with self.timing("seconds_saving"):
            if self._saved != self._state():
                self.writer.wait()
                self._saved, self._saved_at = self._state(), self._now()
                for logger in self.trainer.loggers:
                    logger.save()  # a checkpoint must not be ahead of the logs
                sizes = metrics.event_sizes(self.run.events) if self.ranks.is_first else {}
                self.writer.save(
                    path,
                    self.trainer.dump(),
                    replace(self.progress, event_sizes=sizes),
                    background=background,
                    then=self._publish,
                )
            if not background:
                self.writer.wait()

    @contextmanager
    def timing(self, account: str) -> Iterator[None]:
        """Charge the time to one of the attempt's accounts, and not to the step."""
        began = self._now()
        try:
            yield
        finally:
            seconds = self._now() - began
            setattr(self.record, account, getattr(self.record, account) + seconds)
            self._step_began += seconds

    def _may_need_crossing(self) -> bool:
        # A lone process crosses for free, and a score that is not yet noted may be a new best.
        is_scored = self.saver.monitor in (self.progress.pending_metrics or {})
        if self.ranks.group is None or is_scored or not self.record.steps_done:
            return True
        try:
            is_ready = self.stream.wait(0) if self.stream else True
        except Exception:  # `between_steps` meets it again, once the step is closed
            return True
        return not is_ready or any(self._reasons_to_stop()) or self._is_save_due()

    def _reasons_to_stop(self) -> tuple[int, bool, bool]:
        is_late = self.record.steps_done > 0 and self._now() > self._deadline
        return signals.received(), is_late, self.writer.failed

    def _is_save_due(self) -> bool:
        minutes = self.saver.every_n_minutes or math.inf
        return self._now() - self._saved_at > 60 * minutes or self.saver.is_due(self.progress)

    def _state(self) -> tuple[int, bool]:
        return self.progress.step, self.progress.pending_metrics is None

    def _give_up_on_data(self, failure: BatonError | None) -> None:
        error = next(filter(None, self.ranks.on_each(lambda: [failure] if failure else [])))[0]
        if isinstance(error, SourceOutage):
            log.info("%s", error)
            raise Interrupted(OUTAGE)
        if self.progress.step:
            self.save(background=False)
        raise error

    def _publish(self, checkpoint: Checkpoint, progress: Progress) -> None:
        """On every rank, perhaps in the writer's thread."""

        def on_rank_zero() -> None:
            for path in (*self.run.path.glob("metrics.csv"), *self.run.events.glob("events.*")):
                sync(path)
            self.saver.publish(checkpoint)
            self.record.saved_step, self.record.ended = progress.step, time.time()
            self.trainer.attempt.history.write(self.record)
            self._say_saved(checkpoint)

        self.writer.ranks.on_rank_zero(on_rank_zero)
        self.saver.point_at(checkpoint, progress)
        if self.ranks.is_first:
            for logger in self.trainer.loggers:
                logger.after_save_checkpoint(proxy(self.saver))

    def _say_saved(self, checkpoint: Checkpoint) -> None:
        seconds = self._now() - self._saved_at
        log.info("Saved %s in %.1f s.", checkpoint.path.name, seconds)
        step_seconds = self.record.seconds_training / max(1, self.record.steps_done)
        warning = self.trainer.attempt.limits.warning_seconds or math.inf
        if seconds + step_seconds > warning:
            log.warning(
                "A step and a save take %.0f s, but the job is warned only %g s before its limit. "
                "Raise hydra.launcher.signal_delay_s, or sbatch's --signal.",
                math.ceil(seconds + step_seconds),
                warning,
            )
