"""One attempt at a run, on one rank: from taking the lock to deciding on a requeue."""

import gc
import logging
import shutil
import signal
import threading
import time
from contextlib import ExitStack, suppress

import psutil

from baton.config.schema import Config
from baton.errors import BatonError, InputError, SourceOutage
from baton.hardware import rendezvous
from baton.resilience import requeue, signals, slurm
from baton.resilience.layout import Layout, share_cores
from baton.resilience.ranks import Ranks
from baton.resilience.watchdog import Watchdog
from baton.runs import attempts, checkpoint_store, lock
from baton.runs import log as run_log
from baton.runs.attempts import Attempt
from baton.runs.checkpoints import Checkpoint, Progress
from baton.runs.directory import Run
from baton.training import messages
from baton.training.startup import Startup, open_run, pin_inputs

log = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 10
# When the work began: the process's start, or for a sweep's later members the last one's end.
_began = psutil.Process().create_time()


def run_attempt(config: Config, layout: Layout) -> int:
    """Returns the exit code. Whatever went wrong has been logged and recorded."""
    global _began
    run_log.to_console(layout.rank)
    share_cores(layout)
    with ExitStack() as cleanup:
        gc.disable()  # the imports make millions of objects, and searching them for garbage is slow
        cleanup.callback(gc.enable)
        code = _Attempt(config, rendezvous.join(layout, config.trainer), cleanup).run_to_end()
    _began = time.time()
    return code


class _Attempt:
    def __init__(self, config: Config, ranks: Ranks, cleanup: ExitStack) -> None:
        self.config, self.ranks, self.cleanup = config, ranks, cleanup
        self.run = Run.of(config)
        self.history = self.run.history
        self.job_id = slurm.batch_job_id()
        self.record: Attempt | None = None  # until this attempt holds the lock and has work to do
        self.checkpoint: Checkpoint | None = None  # the one to resume from, on rank 0
        self._ended = threading.Event()

    def run_to_end(self) -> int:
        """A `BatonError` is almost always raised on all ranks; anything else seldom is."""
        try:
            code = self._train()
        except BatonError as error:
            code = self._fail(error)
        except Exception as error:
            return self._crash(error)
        self.ranks.leave()
        return code

    def _train(self) -> int:
        ranks = self.ranks
        watchdog = Watchdog(
            self.config.trainer.watchdog_minutes,
            self.run.log_file,
            lambda message: self._record_failure(attempts.WATCHDOG, message),
        )
        self.cleanup.callback(watchdog.stop)
        self.record = record = ranks.on_rank_zero(self._claim)
        if record is None:
            return 0
        watchdog.feed(starting=True)  # verifying a large checkpoint may have taken long
        if not ranks.is_first:
            self.cleanup.enter_context(run_log.to_file(self.run.log_file, ranks.layout.rank))
        startup = ranks.on_rank_zero(self._open)
        from baton.training.fit import assemble

        gc.enable()
        tokenizer = startup.tokenizer()
        training = assemble(startup.config, tokenizer, startup.pin, ranks, record, watchdog)
        training.fit(startup.checkpoint.path if startup.checkpoint else None, startup.source)
        watchdog.feed(starting=True)
        cause = training.conductor.cause
        if cause == attempts.FINISHED:
            self._end(cause)
            if ranks.is_first:
                with suppress(OSError):  # a closed pipe does not undo the run
                    messages.after_finish(self.run, record, training.conductor.sample)
            return 0
        ranks.on_rank_zero(lambda: self._stop(cause))
        return 128 + signal.Signals[cause] if cause.startswith("SIG") else SourceOutage.exit_code

    def _claim(self) -> Attempt | None:
        """Lock the run and begin a record; or None, if the run is finished."""
        run = self.run
        try:
            run.path.mkdir(parents=True, exist_ok=True)
            self.cleanup.enter_context(lock.acquire(run.path))
        except OSError as error:
            raise InputError(f"Cannot write to run_dir={run}: {error.strerror}.") from None
        self.cleanup.enter_context(run_log.to_file(run.log_file, rank=0))
        run.check(self.config)
        self.checkpoint = checkpoint_store.recover(run.checkpoints)
        progress = self.checkpoint.progress() if self.checkpoint else Progress()
        if self.checkpoint and progress.finished(self.config.trainer):
            messages.already_finished(self.config, self.checkpoint)
            self.history.settle_as_finished(progress.step, progress.val_loss)
            return None
        return Attempt(
            self.history.next_number(),
            _began,
            job_id=self.job_id,
            restart_count=slurm.restart_count(),
            world_size=self.ranks.layout.world_size,
            start_step=progress.step,
            step=progress.step,
            saved_step=progress.step,
            max_steps=self.config.trainer.max_steps,
            val_loss=progress.val_loss,
        )

    def _open(self) -> Startup:
        assert self.record
        if self.job_id:
            # SLURM requeues a job by itself when a node fails, so the bounds apply here too.
            requeue.check_budget(self.history, self.job_id, self.config.requeue)
            if not shutil.which("scontrol"):
                log.warning("There is no scontrol here, so this job cannot requeue itself.")
        self.history.write(self.record)
        threading.Thread(target=self._keep_record_fresh, daemon=True).start()
        self.cleanup.callback(self._ended.set)
        startup = pin_inputs(self.config, self.checkpoint)
        logged_step = open_run(self.run, startup)
        self.record.furthest_before = self.history.furthest_step(self.record.number, logged_step)
        return startup

    def _keep_record_fresh(self) -> None:
        """For `baton status`, and so that a killed attempt leaves a true record."""
        record = self.record
        assert record
        while not self._ended.wait(0.2):
            # A job that is being preempted may be killed before its step ends.
            terminated = signals.received() == signal.SIGTERM and not record.got_sigterm
            if terminated or time.time() - record.ended > _HEARTBEAT_SECONDS:
                record.got_sigterm |= terminated
                record.ended = time.time()
                with suppress(OSError):
                    self.history.write(record)

    def _end(self, cause: str, message: str = "") -> None:
        self._ended.set()
        if self.record and self.ranks.is_first:
            self.record.cause, self.record.message, self.record.ended = cause, message, time.time()
            with suppress(OSError):
                self.history.write(self.record)

    def _stop(self, cause: str) -> None:
        assert self.record
        self._end(cause)
        messages.after_stop(self.run, self.record)
        if self.job_id and shutil.which("scontrol"):
            requeue.decide(self.history, self.record, self.config.requeue)

    def _fail(self, error: BatonError) -> int:
        if self.ranks.is_first:
            log.error("%s", error)
            self._end(attempts.ERROR, str(error))
        else:  # if it is this rank's alone, rank 0 will see only a lost peer
            log.error("%s", error, extra={"file_only": True})
            self._record_failure(attempts.ERROR, str(error))
        return error.exit_code

    def _crash(self, error: Exception) -> int:
        if rendezvous.is_lost_peer(error):
            words = rendezvous.one_line(error)
            log.error("Rank %d lost contact with another rank: %s", self.ranks.layout.rank, words)
            log.warning("The collective's error:", exc_info=True, extra={"file_only": True})
            self._end(attempts.LOST_RANK)
            return 1
        in_first_step = self.record and not self.record.steps_done
        if signals.received() and in_first_step and not messages.is_out_of_memory(error):
            return self._stop_unsaved(signal.Signals(signals.received()), error)
        message = messages.known_cause(error)
        log.error("%s", message or "The run failed:", exc_info=not message)
        if message:
            log.warning("Where it was raised:", exc_info=True, extra={"file_only": True})
        message = message or f"{type(error).__name__}: {error}"
        # A fault of a GPU or of its network is worth a retry, which may land on another node.
        is_hardware = type(error).__name__ == "AcceleratorError" or rendezvous.is_nccl_error(error)
        retry = is_hardware and not messages.is_out_of_memory(error)
        cause = attempts.LOST_RANK if retry else attempts.ERROR
        self._record_failure(cause, message)
        self._end(cause, message)
        return 1

    def _stop_unsaved(self, received: signal.Signals, error: Exception) -> int:
        """The signal also killed a helper, such as a compiler. There is no new step to save."""
        log.warning("The error that followed the signal:", exc_info=True, extra={"file_only": True})
        if self.ranks.layout.world_size == 1:
            self._stop(received.name)
        else:  # the ranks can no longer agree, so `baton retry` requeues
            self._record_failure(received.name, f"Then {type(error).__name__}: {error}")
            self._end(received.name)
        return 128 + received

    def _record_failure(self, cause: str, message: str) -> None:
        if self.record:
            with suppress(OSError):
                self.history.write_failure(
                    self.record.number, self.ranks.layout.rank, cause, message
                )
