"""Lightning's Trainer, made to stop on a signal, save, requeue, and resume exactly."""

import logging
import math
import os
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning.pytorch.loops.utilities import _parse_loop_limits
from lightning.pytorch.trainer.states import TrainerFn

from baton.cluster.slurm import time_limit
from baton.cluster.slurm.requeue import Limits
from baton.engine import exactness, signals
from baton.engine.arguments import fitted, refuse_foreign_files, with_defaults
from baton.engine.attempt import RunAttempt
from baton.engine.checkpoint import rank_state
from baton.engine.checkpoint.hpc_checkpoint import HpcCheckpoint
from baton.engine.checkpoint.writer import CheckpointWriter
from baton.engine.environment import RequeueEnvironment
from baton.engine.layout import RankLayout, layout_from_launcher
from baton.engine.lightning import strategies
from baton.engine.lightning.loop import ResumableLoop
from baton.engine.lightning.restoring import Restorer
from baton.engine.logs import StepMetrics
from baton.engine.ranks import Ranks
from baton.errors import InputError, Interrupted
from baton.runs import log as run_log
from baton.runs.checkpoints import Progress
from baton.runs.directory import Run
from baton.runs.metrics import MetricsFile
from baton.runs.versions import record_versions
from baton.seeds import derive_seed, reseed

log = logging.getLogger(__name__)


class Trainer(pl.Trainer):
    """Takes Lightning's arguments. The same `fit` again resumes from `default_root_dir`.

    Args:
        seed: Seeds every step. By default it is the one that the script gave torch.
        watchdog_minutes: Give up when no step ends in this time.
        attempt_seconds: Save and stop after this much training, to go on in another attempt.
        validate_at_end: Validate after the last step, whether or not that is due.
        attempt: One that the caller has begun and will end, where its own start-up is part of it.
    """

    fit_loop: ResumableLoop
    attempt: RunAttempt
    writer: CheckpointWriter

    def __init__(
        self,
        *,
        seed: int | None = None,
        watchdog_minutes: float | None = None,
        attempt_seconds: float = math.inf,
        validate_at_end: bool = False,
        attempt: RunAttempt | None = None,
        **arguments: Any,
    ) -> None:
        super().__init__(**with_defaults(arguments))
        self._stated_seed, self.seed = seed, seed or 0
        self._watchdog_minutes, self._callers_attempt = watchdog_minutes, attempt
        self.attempt_seconds, self.validate_at_end = attempt_seconds, validate_at_end
        self.allows_varying_kernels = attempt is not None  # the caller has its own key for that
        self.progress = Progress()
        self.restored: dict[str, Any] | None = None  # this rank's state, until the loop loads it
        self.first_columns: tuple[str, ...] = ()  # of `metrics.csv`
        self.pause_after: int | None = None  # a step at which `fit` saves and returns, unfinished
        if self.fast_dev_run:  # type: ignore[attr-defined]
            return  # it saves and logs nothing, so Lightning's loop serves
        strategies.adapt(self.strategy)
        if isinstance(environment := self._environment, RequeueEnvironment):
            environment.listen()
        callbacks = self.callbacks  # type: ignore[attr-defined]
        if not any(isinstance(callback, HpcCheckpoint) for callback in callbacks):
            # With `enable_checkpointing=False` a run is still saved at a stop and at its end.
            callbacks.append(HpcCheckpoint(every_n_epochs=None, every_n_minutes=None))
        self.fit_loop = ResumableLoop(self)
        self._logger_connector = self.metrics = StepMetrics(self)
        self._checkpoint_connector = self.restorer = Restorer(self)
        # Lightning's handlers run collectives, which deadlocks ranks that are inside another.
        self._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]

    @property
    def hpc_checkpoint(self) -> HpcCheckpoint:
        return [each for each in self.checkpoint_callbacks if isinstance(each, HpcCheckpoint)][-1]

    def reseed(self, *place: object) -> None:
        reseed(derive_seed(self.seed, *place), self.strategy.root_device)

    def dump(self) -> dict[str, Any]:
        """All that Lightning saves, and what it leaves out."""
        checkpoint = self._checkpoint_connector.dump_checkpoint(weights_only=False)
        rank_state.add_to(checkpoint, self)
        return checkpoint

    def fit(self, model: pl.LightningModule, *args: Any, **kwargs: Any) -> None:
        """On a stop it saves, requeues a batch job, and raises `SystemExit`."""
        if any(kind.__module__.startswith("pytorch_lightning") for kind in type(model).__mro__):
            raise InputError(
                "This Trainer extends that of `lightning.pytorch`, whose classes are not those of "
                "`pytorch_lightning`. Write `import lightning.pytorch as pl`."
            )
        with ExitStack() as self._fitting:
            if not self._callers_attempt:
                self._fitting.push(self._leave)
                self._fitting.enter_context(signals.listening())
            super().fit(model, *args, **kwargs)
        fitted.add(self.default_root_dir)

    def _run(
        self, model: pl.LightningModule, ckpt_path: Any = None, weights_only: bool | None = None
    ) -> Any:
        if self.state.fn == TrainerFn.FITTING and not self.fast_dev_run:  # type: ignore[attr-defined]
            self._open_run(model)
            if self.attempt.checkpoint:  # it wins, or a fine-tune would restart at each requeue
                ckpt_path = str(self.attempt.checkpoint.entry)
        return super()._run(model, ckpt_path, weights_only)

    def _run_stage(self) -> Any:
        if self.state.fn == TrainerFn.FITTING and not self.fast_dev_run:  # type: ignore[attr-defined]
            exactness.refuse_callbacks(self.callbacks)  # type: ignore[attr-defined]
        return super()._run_stage()

    def _run_sanity_check(self) -> None:
        if self.restored is None:
            super()._run_sanity_check()

    def _open_run(self, model: pl.LightningModule) -> None:
        exactness.refuse_callbacks(self.callbacks)  # type: ignore[attr-defined]
        self.attempt = attempt = self._callers_attempt or self._begin_attempt(model)
        # Drawn from the script's own stream, so that its next model is another one.
        drawn = attempt.ranks.on_rank_zero(lambda: int(torch.randint(2**31, ())))
        self.seed_afterwards = derive_seed(self.seed, drawn) % 2**32
        self.frozen_by_script = {k for k, p in model.named_parameters() if not p.requires_grad}
        self.restorer.note_unplaced_checkpoints()
        self.progress, self.restored, saver = attempt.progress, None, self.hpc_checkpoint
        if isinstance(environment := self._environment, RequeueEnvironment):
            attempt.requeue = environment.requeue
        self.writer = CheckpointWriter(attempt.ranks, model, saver.sharded, saver.describe)
        self._fitting.callback(self._finish_saving)
        self.metrics.file = MetricsFile(attempt.run.metrics, self.first_columns)
        if attempt.checkpoint:
            saver.point_at(attempt.checkpoint, self.progress)
        if attempt.record:
            attempt.ranks.on_rank_zero(lambda: attempt.rewind_logs(self.metrics.file))

    def _begin_attempt(self, model: pl.LightningModule) -> RunAttempt:
        script_seed = torch.initial_seed()
        run, environment = Run(Path(self.default_root_dir).absolute()), self._environment
        limits = environment.limits if isinstance(environment, RequeueEnvironment) else Limits()
        requeues = isinstance(environment, RequeueEnvironment) and environment.auto_requeue
        if requeues and self.is_global_zero:
            self._fitting.enter_context(time_limit.watching(run.path, limits))
        self.strategy.connect(model)
        self.strategy.setup_environment()  # the ranks meet sooner than under Lightning
        run_log.to_console(self.global_rank)
        layout = RankLayout(self.num_nodes, self.num_devices, self.global_rank, self.local_rank)
        ranks = Ranks(layout, timeout=getattr(self.strategy, "_timeout", None))
        attempt = RunAttempt(run, ranks.for_another_thread(), limits, self._watchdog_minutes)
        self._fitting.enter_context(attempt)
        attempt.claim(lambda: refuse_foreign_files(run, self.loggers))
        if self.default_root_dir in fitted and self.is_global_zero:
            log.warning(
                "This script has already fitted in %s. That run is loaded, over any change made "
                "since: give each stage or model a default_root_dir of its own.",
                run,
            )
        seed = script_seed if self._stated_seed is None else self._stated_seed
        self.seed = attempt.ranks.on_rank_zero(lambda: seed)
        _, max_epochs = _parse_loop_limits(
            self.min_steps, self.max_steps, self.min_epochs, self.max_epochs, self
        )
        if attempt.checkpoint and attempt.progress.finished(self.max_steps, max_epochs):
            attempt.settle_as_finished()
            return attempt
        attempt.begin(max_steps=None)
        if step := attempt.progress.step:
            log.info("Run %s: resuming from step %d.", run, step)
        else:
            log.info("Run %s: starting from step 0.", run)
        # torch's own seed has 64 bits, and those that people choose are small.
        if script_seed >= 2**32 and "PL_GLOBAL_SEED" not in os.environ and self.is_global_zero:
            log.warning(
                "The script sets no seed, so whatever it draws before `fit`, such as a random "
                "split, will differ on resume. Call lightning.seed_everything first."
            )
        return attempt

    def warn_if_not_reproducible(self) -> None:
        """Once all is built, and before this attempt's first step."""
        record = self.attempt.record
        assert record
        steps = self.estimated_stepping_batches
        if record.max_steps is None and 0 < steps < math.inf:
            record.max_steps = int(steps)
        if self.is_global_zero:
            for caveat in exactness.caveats(self):
                log.warning("A resumed run may differ. %s", caveat)
            changes = record_versions(self.attempt.run.path)
            for change in changes if self.attempt.checkpoint else ():
                self.attempt.note_change(change)
        with suppress(AttributeError, KeyError):  # a hook may need what only training makes
            self.writer.rehearse(self.dump())

    @property
    def _environment(self) -> ClusterEnvironment | None:
        return self._accelerator_connector.cluster_environment

    def _finish_saving(self) -> None:
        with suppress(Exception):  # after a failure, a save in flight is still worth having
            self.writer.wait()

    def _leave(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Interrupted):
            self.attempt.ranks.leave()
            # Lightning's launcher kills rank 0 if a rank that it started exits with an error.
            if self.global_rank and not layout_from_launcher():
                raise SystemExit(0)
