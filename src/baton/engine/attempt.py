"""One attempt at a run, on one rank: from taking the lock to deciding on a requeue. No torch."""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict
from functools import partial

import psutil

from baton.cluster.slurm import client as slurm
from baton.cluster.slurm import requeue
from baton.cluster.slurm.client import refuse_if_taken
from baton.engine import failures, signals
from baton.engine.ranks import Ranks
from baton.engine.watchdog import Watchdog
from baton.errors import BatonError, ChainEnded, Interrupted, NodeFault
from baton.runs import attempts, checkpoint_store, metrics
from baton.runs import log as run_log
from baton.runs.attempts import Attempt, Failure, History
from baton.runs.checkpoints import Checkpoint, Progress
from baton.runs.directory import Run, as_typed
from baton.runs.migrations import release_1
from baton.runs.status import expected_job

log = logging.getLogger(__name__)

# When the work began: the process's start, or for a sweep's later members the last one's end.
_began = psutil.Process().create_time()


def record_failed_start(run: Run, failure: Failure, *, is_claimed: bool = False) -> None:
    """Nobody watches a batch job, so its run is told even of a failure before the attempt began.

    Any rank may, since srun kills the others. A run that is another job's is left alone.
    """
    job_id, history = slurm.batch_job_id(), run.history
    with suppress(OSError):
        is_ours = job_id and (is_claimed or expected_job(run) == job_id)
        if job_id and is_ours and not requeue.current_attempt(history, job_id):
            attempt = requeue.record_start_failure(history, job_id, time.time() - _began, failure)
            if requeue.final_failure(history, attempt):
                requeue.end_chain(history, job_id)


class RunAttempt:
    """A context that records how its body ended. All ranks call each method together.

    With `explain`, which words the failures that it knows, it also shows them.
    """

    def __init__(
        self,
        run: Run,
        ranks: Ranks,
        limits: requeue.Limits,
        watchdog_minutes: float | None,
        explain: Callable[[Exception], str | None] | None = None,
    ) -> None:
        self.run, self.ranks, self.limits, self._explain = run, ranks, limits, explain
        self.history = run.history
        self.checkpoint: Checkpoint | None = None  # the one to resume from
        self.progress = Progress()
        self.record: Attempt | None = None  # until this attempt holds the lock and has work to do
        self.requeue: Callable[[History, Attempt], bool] = partial(requeue.decide, limits=limits)
        self.how_to_continue = "run the same command again"
        self.exit_code = 0
        self.ranks_agree = True  # a `BatonError` is raised on all ranks; anything else seldom is
        self._job_id, self._reopened_chain, self._is_claimed = slurm.batch_job_id(), False, False
        self._cleanup, self._ended = ExitStack(), threading.Event()
        self.watchdog = Watchdog(
            watchdog_minutes, run.log_file, partial(self._record_failure, attempts.WATCHDOG)
        )
        self._cleanup.callback(self.watchdog.stop)
        self._cleanup.enter_context(signals.guarding())

    def __enter__(self) -> "RunAttempt":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        global _began
        with self._cleanup:
            self.watchdog.feed(starting=True)
            try:
                self._conclude(error)
            except ChainEnded:
                raise
            except Exception:  # logged here, because `run_attempt` suppresses every exception
                log.exception("Closing the attempt failed:")
                self.exit_code, self.ranks_agree = self.exit_code or 1, False
                raise
        _began = time.time()

    def claim(self, check: Callable[[], object]) -> None:
        """Lock the run, let `check` refuse it, and find the checkpoint to resume from."""

        def on_rank_zero() -> None:
            refuse_if_taken(self.run)
            self._cleanup.enter_context(self.run.claimed())
            self._cleanup.enter_context(run_log.to_file(self.run.log_file, rank=0))
            check()

        self.ranks.on_rank_zero(on_rank_zero)
        self._is_claimed = self.ranks.is_first
        self.checkpoint = checkpoint_store.recover(self.run.checkpoints, self.ranks.checkers)
        self.progress = self.checkpoint.progress() if self.checkpoint else Progress()
        self.watchdog.feed(starting=True)  # verifying a large checkpoint may have taken long
        if not self.ranks.is_first:
            self._cleanup.enter_context(run_log.to_file(self.run.log_file, self.ranks.layout.rank))

    def settle_as_finished(self) -> None:
        if self.ranks.is_first:
            log.info("Run %s is already finished, at step %d.", self.run, self.progress.step)
            self.history.settle_as_finished(self.progress.step, self.progress.val_loss)

    def begin(self, max_steps: int | None) -> None:
        """Start this attempt's record, which a thread keeps fresh."""
        step = self.progress.step
        self.record = record = Attempt(
            self.ranks.on_rank_zero(self.history.next_number),
            _began,
            **slurm.whereabouts(self._job_id),
            world_size=self.ranks.layout.world_size,
            start_step=step,
            step=step,
            saved_step=step,
            max_steps=max_steps,
            val_loss=self.progress.val_loss,
            limits=asdict(self.limits),
        )

        def on_rank_zero() -> None:
            if self._job_id:
                # SLURM requeues a job by itself when a node fails, so the bounds apply here too.
                requeue.check_budget(self.history, self._job_id, self.limits)
                self.run.record_place()
                if not (slurm.can_be_asked() or os.environ.get(slurm.SCRIPT_REQUEUES)):
                    log.warning(
                        "There is no scontrol or slurm.conf here, so the job comes back only if "
                        "its batch script ends in `baton retry`."
                    )
                self._reopened_chain = requeue.reopen_chain(self._job_id)
            self.history.write(record)
            threading.Thread(target=self._keep_fresh, args=[record], daemon=True).start()
            self._cleanup.callback(self._ended.set)

        self.ranks.on_rank_zero(on_rank_zero)

    def rewind_logs(self, metrics_file: metrics.MetricsFile) -> None:
        """On rank 0: make the curves match the checkpoint."""
        assert self.record
        step, sizes = self.progress.logged_step, self.progress.event_sizes
        if not self.checkpoint:
            self.run.set_aside_orphaned_curves()
        if self.record.number == 1 and not self.checkpoint:  # such as a validation before `fit`
            sizes = metrics.event_sizes(self.run.events)
        if sizes is None:
            sizes = release_1.event_sizes(self.run.events, self.progress) if self.checkpoint else {}
        metrics.rewind_events(self.run.events, sizes)
        logged_step = metrics_file.rewind(step)
        self.record.furthest_before = self.history.furthest_step(self.record.number, logged_step)

    def note_change(self, change: str) -> None:
        """Say and record what differs from the last attempt. Any one rank may."""
        log.warning("%s", change)
        if self.record:
            self.record.changes.append(change)

    def _keep_fresh(self, record: Attempt) -> None:
        """For `baton status`, and so that a killed attempt leaves a true record."""
        while not self._ended.wait(0.2):
            # A job that is being preempted may be killed before its step ends.
            terminated = signals.received() == signal.SIGTERM and not record.got_sigterm
            if terminated or time.time() - record.ended > attempts.HEARTBEAT_SECONDS:
                record.got_sigterm |= terminated
                record.ended = time.time()
                with suppress(OSError):
                    self.history.write(record)

    def _conclude(self, error: BaseException | None) -> None:
        if error is None:
            self._end(attempts.FINISHED)
        elif isinstance(error, Interrupted):
            self._stop(error)
        elif isinstance(error, BatonError):
            self._fail(error)
        else:
            self._crash(error)
        if not (self._job_id and self.ranks.is_first):
            return
        if error is None or (self.record and requeue.final_failure(self.history, self.record)):
            requeue.end_chain(self.history, self._job_id, self._reopened_chain)

    def _end(self, cause: str, message: str = "") -> None:
        self._ended.set()
        if self.record and self.ranks.is_first:
            self.record.cause, self.record.message, self.record.ended = cause, message, time.time()
            with suppress(OSError):
                self.history.write(self.record)

    def _stop(self, stop: Interrupted) -> None:
        def on_rank_zero() -> None:
            assert self.record
            self._end(stop.cause)
            step = self.record.saved_step
            path = self.run.checkpoints / f"step_{step}"
            saved = f" Emergency checkpoint: {as_typed(path)}" if path.exists() else ""
            log.info("Stopped by %s at step %d.%s", stop.cause, step, saved)
            self._come_back(self.record)

        self.exit_code = int(stop.code or 0)
        if self._job_id:
            self.watchdog.stop()  # SLURM may take any time to answer, and the job's limit bounds it
        try:
            self.ranks.on_rank_zero(on_rank_zero)
        except ChainEnded as error:
            self._say(error)
            raise

    def _come_back(self, record: Attempt) -> None:
        """Requeue the job, or say how to continue. What fails here is left to `baton retry`."""
        if not self._job_id:
            log.info("To continue, %s", self.how_to_continue)
            return
        try:
            if slurm.can_be_asked():
                if not self.requeue(self.history, record):
                    log.info("To continue, %s", self.how_to_continue)
                return
        except ChainEnded:
            raise
        except BatonError as error:
            log.error("%s", error)
        except Exception:
            log.exception("Requeueing failed:")
        log.info(
            "This task could not requeue the job, which is now up to `baton retry` in the batch "
            "script. If the job does not come back, %s",
            self.how_to_continue,
        )

    def _say(self, error: BatonError) -> None:
        self.exit_code = error.exit_code
        log.error("%s", error, extra={"file_only": not (self._explain and self.ranks.is_first)})

    def _fail(self, error: BatonError) -> None:
        self._say(error)
        cause = attempts.NODE_FAULT if isinstance(error, NodeFault) else attempts.ERROR
        self._record_failure(cause, str(error), error)
        self._end(cause, str(error))

    def _crash(self, error: BaseException) -> None:
        self.exit_code, self.ranks_agree, unseen = 1, False, {"file_only": True}
        if failures.is_lost_peer(error):
            words = failures.one_line(error)
            log.error("Rank %d lost contact with another rank: %s", self.ranks.layout.rank, words)
            log.warning("The collective's error:", exc_info=error, extra=unseen)
            self._end(attempts.LOST_RANK)
            return
        in_first_step = self.record and not self.record.steps_done
        if signals.received() and in_first_step and not failures.is_out_of_memory(error):
            log.warning("The error that followed the signal:", exc_info=error, extra=unseen)
            self._stop_unsaved(signal.Signals(signals.received()).name, error)
            return
        known = self._explain(error) if self._explain and isinstance(error, Exception) else None
        if known:
            log.error("%s", known)
        is_shown = self._explain and not known
        log.error("The run failed:", exc_info=error, extra={"file_only": not is_shown})
        message = known or f"{type(error).__name__}: {error}"
        self._record_failure(attempts.ERROR, message, error)
        self._end(attempts.ERROR, message)

    def _stop_unsaved(self, cause: str, error: BaseException) -> None:
        """The signal also killed a helper, such as a compiler. There is no new step to save."""
        if self.ranks.layout.world_size == 1:
            self._stop(Interrupted(cause))
        else:  # the ranks can no longer agree, so `baton retry` requeues
            self._record_failure(cause, f"Then {type(error).__name__}: {error}", error)
            self._end(cause)
            self.exit_code = 128 + signal.Signals[cause]

    def _record_failure(self, cause: str, message: str, error: BaseException | None = None) -> None:
        """Each rank records its own, since rank 0 may see no more than a lost peer."""
        if not self.record:
            failure = failures.describe(cause, message, error, step=None)
            record_failed_start(self.run, failure, is_claimed=self._is_claimed)
            return
        failure = failures.describe(cause, message, error, self.progress.step)
        with suppress(OSError):
            self.history.write_failure(self.record.number, self.ranks.layout.rank, failure)
