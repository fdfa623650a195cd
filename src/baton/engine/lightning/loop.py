"""Lightning's batches and hooks, in a loop that can be left and entered between any two steps.

The stock loop, on resume, replays its loader, skips a validation that was due and can repeat an
epoch's number.
"""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch.loops.evaluation_loop import _EvaluationLoop
from lightning.pytorch.loops.fetchers import _DataLoaderIterDataFetcher
from lightning.pytorch.loops.fit_loop import _FitLoop
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.states import RunningStage, TrainerFn

from baton.engine import exactness, garbage
from baton.engine.boundary import StepBoundary
from baton.engine.checkpoint import rank_state
from baton.engine.loaders.feed import Feed
from baton.engine.unsaved import UnsavedAttributes
from baton.errors import InputError, Interrupted
from baton.seeds import derive_seed, reseed, seeded

if TYPE_CHECKING:
    from baton.engine.trainer import Trainer


class ResumableLoop(_FitLoop):
    trainer: "Trainer"
    boundary: StepBoundary

    def __init__(self, trainer: "Trainer") -> None:
        stock = trainer.fit_loop
        self.feed = Feed(trainer)
        super().__init__(trainer, stock.min_epochs, stock.max_epochs)
        self.epoch_loop = stock.epoch_loop
        self.epoch_loop.val_loop = _ValidationLoop(
            trainer, TrainerFn.FITTING, RunningStage.VALIDATING, verbose=False, inference_mode=False
        )
        # It is a collective in every batch, for a handler that is never installed.
        self.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]

    @property
    def _data_fetcher(self) -> Feed:
        return self.feed

    @_data_fetcher.setter
    def _data_fetcher(self, stock: Any) -> None:
        if isinstance(stock, _DataLoaderIterDataFetcher):
            raise InputError(
                "training_step(dataloader_iter) takes batches where the Trainer cannot count "
                "them, so it could not resume. Take `batch`, or use Lightning's Trainer."
            )

    def run(self) -> None:
        trainer, progress = self.trainer, self.trainer.progress
        self._set_counters(epoch_is_open=False)
        self.setup_data()
        if self._combined_loader is None or self.max_batches == 0:
            return
        self._start()
        if trainer.attempt.record:  # or else the run was finished already
            self.boundary = StepBoundary(trainer, self.feed.stream)
            try:
                self._train()
            except Interrupted:
                self.boundary.save(background=False)
                if progress.pending_metrics is not None:  # to be seen; a resume writes it anew
                    trainer.metrics.write_row()
                raise
            self.boundary.save(background=False)
            if not self._at_end():  # it is paused
                return
        reseed(trainer.seed_afterwards, trainer.strategy.root_device)
        self.on_run_end()

    def _train(self) -> None:
        trainer, progress = self.trainer, self.trainer.progress
        if progress.pending_metrics is not None:
            self._close_step()
        while not self._at_end() and progress.step != trainer.pause_after:
            self.boundary.between_steps()
            begins_epoch = not self._in_epoch()
            progress.step += 1
            progress.pending_metrics = {}
            # Lightning's callbacks log at this, so here it counts the step under way.
            self.epoch_loop._batches_that_stepped = progress.step
            if begins_epoch:
                self._begin_epoch()
                self.epoch_loop.reset()
            progress.epoch = trainer.current_epoch
            with garbage.collected_after(progress.step, trainer.world_size):
                took_a_batch = self._take_step()
            progress.global_step = trainer.global_step
            self.boundary.after_step()
            self._close_step(took_a_batch)
            # Looking takes time, so it is done ever more seldom.
            counts = self.boundary.record.steps_done, progress.epochs_done * progress.ends_epoch
            if trainer.is_global_zero and any(count.bit_count() == 1 for count in counts):
                self.unsaved.report()

    def _take_step(self) -> bool:
        """All the batches whose gradients are accumulated, so that no save falls among them."""
        steps, progress = self.epoch_loop, self.trainer.progress
        while True:
            try:
                steps.advance(self.feed)
            except StopIteration:  # the epoch was empty, or a hook has ended it
                progress.ends_epoch = True
                return False
            progress.ends_epoch = steps._num_ready_batches_reached()
            if not steps._should_accumulate():
                return True
            self.boundary.feed_watchdog()
            if steps._should_check_val_fx(self.feed):
                self._validate(may_stop=False)

    def _close_step(self, took_a_batch: bool = True) -> None:
        """Validate, end the epoch, and log. If that is cut short, the next attempt does it."""
        trainer, progress = self.trainer, self.trainer.progress
        is_due = self._agree_on_early_stop(self.epoch_loop._should_check_val_fx(self.feed))
        if progress.stopped_early:  # which is a reason to validate, that only now all ranks know
            is_due = self.epoch_loop._should_check_val_fx(self.feed)
        is_due |= trainer.validate_at_end and self._at_end() and trainer.enable_validation
        # Not at an epoch's end, whose hooks may need outputs that the module has gathered.
        is_clean = getattr(trainer.lightning_module, "validation_can_restart", False)
        may_stop = is_clean or not (progress.ends_epoch or self._at_end())
        # Before the validation, whose hooks must not run twice if one of these is cut short.
        for callback in trainer.callbacks if took_a_batch else ():  # type: ignore[attr-defined]
            if hasattr(callback, "measure_step"):
                callback.measure_step(trainer, is_last=self._at_end(), may_stop=may_stop)
        if is_due := is_due and took_a_batch:
            if self.feed.stream and not self.boundary.record.steps_done:
                self.boundary.between_steps(
                    may_save=False
                )  # the validation set is still being read
            if may_stop:
                self.boundary.agree()
            self._validate(may_stop=exactness.validation_can_restart(trainer))
            self._agree_on_early_stop()
        self.epoch_loop.update_lr_schedulers("step", update_plateau_schedulers=True)
        if progress.ends_epoch or self._at_end():
            trainer.reseed("epoch end", progress.epoch, trainer.global_rank)
            self.on_advance_end()
            self._agree_on_early_stop()
        self._note_scores(progress.pending_metrics or {})
        if trainer.is_global_zero and ((is_due and progress.ends_epoch) or self._at_end()):
            trainer.hpc_checkpoint.check_monitor(progress)
        trainer.metrics.close_row()

    def _validate(self, may_stop: bool) -> None:
        trainer, loop = self.trainer, self.epoch_loop.val_loop
        assert isinstance(loop, _ValidationLoop)
        first_iteration = trainer._logger_connector._first_loop_iter
        trainer.validating, loop.boundary, loop.may_stop = True, self.boundary, may_stop
        trainer.reseed("validation", self.total_batch_idx, trainer.global_rank)
        try:
            if not self._should_accumulate():
                call._call_lightning_module_hook(trainer, "on_validation_model_zero_grad")
            with self.boundary.timing("seconds_validating"):
                loop.run()
        except Interrupted:
            loop._on_evaluation_model_train()
            raise
        finally:
            trainer.training = True
            trainer._logger_connector._first_loop_iter = first_iteration

    def _agree_on_early_stop(self, flag: bool = False) -> bool:
        """A callback may have set `should_stop` on one rank alone. Returns any rank's `flag`."""
        trainer = self.trainer
        should_stop, anywhere = self.boundary.look_ahead(trainer.should_stop, flag)
        trainer.should_stop = bool(should_stop)
        trainer.progress.stopped_early = trainer.should_stop and self._can_stop_early
        return bool(anywhere)

    def _note_scores(self, row: dict[str, Any]) -> None:
        progress, record = self.trainer.progress, self.boundary.record
        self.trainer.hpc_checkpoint.note_score(progress, row)
        for name in ("train/loss", "train_loss", "train_loss_step", "loss"):
            if math.isfinite(row.get(name, math.nan)):
                record.train_loss = row[name]
        for name in ("val/loss", "val_loss"):
            if math.isfinite(row.get(name, math.nan)):
                progress.val_loss = record.val_loss = row[name]

    def _start(self) -> None:
        """Give the hooks their start, and then put back whatever of the run's state they reset."""
        trainer, attempt = self.trainer, self.trainer.attempt
        torch.set_grad_enabled(True)
        trainer.should_stop |= trainer.progress.stopped_early
        trainer.reseed("start", trainer.global_rank)
        self.unsaved = UnsavedAttributes(trainer)
        self.on_run_start()
        in_epoch = self._in_epoch() and attempt.record is not None
        if in_epoch:
            with trainer.metrics.muted():
                self._begin_epoch()
        if trainer.restored is not None:
            if exactness.start_may_reset_state(trainer) or trainer.restorer.is_incomplete:
                trainer.restorer.restore_again()
                self._set_counters(epoch_is_open=in_epoch)
            rank_state.load(trainer, trainer.restored)
            trainer.restored = None
        self.unsaved.forgive_numbers()
        if attempt.record:
            trainer.warn_if_not_reproducible()

    def setup_data(self) -> None:
        with _seeded_if_reloading(self.trainer):
            super().setup_data()

    def on_run_start(self) -> None:
        if not self.feed.stream:
            super().on_run_start()
            return
        # The stock one would also wait for the validation set, where no signal is answered.
        call._call_callback_hooks(self.trainer, "on_train_start")
        call._call_lightning_module_hook(self.trainer, "on_train_start")
        call._call_strategy_hook(self.trainer, "on_train_start")

    def _begin_epoch(self) -> None:
        self.trainer.reseed("epoch start", self.trainer.current_epoch, self.trainer.global_rank)
        self.on_advance_start()
        self.feed.begin_epoch()

    def _set_counters(self, *, epoch_is_open: bool) -> None:
        """Lightning's follow from the run's progress, and none of its restart logic applies."""
        progress, steps = self.trainer.progress, self.epoch_loop
        for loop in (self, steps, steps.val_loop):
            loop.on_iteration_done()
        goes_on = self._in_epoch() and self.trainer.attempt.record is not None
        self.epoch_progress.reset()
        self.epoch_progress.increment_by(progress.epoch + (progress.step > 0 and not goes_on))
        if epoch_is_open:
            self.epoch_progress.increment_ready()
            self.epoch_progress.increment_started()
        steps._batches_that_stepped = progress.step

    def _in_epoch(self) -> bool:
        progress = self.trainer.progress
        is_closed = progress.ends_epoch and progress.pending_metrics is None
        return progress.step > 0 and not is_closed

    def _at_end(self) -> bool:
        return self.trainer.progress.at_end(self.max_steps, self.max_epochs)

    def on_save_checkpoint(self) -> dict[str, Any]:
        """Not the loaders' states, as the stock loop's has: `rank_state` holds each rank's own."""
        return {}


class _ValidationLoop(_EvaluationLoop):
    boundary: StepBoundary | None = None  # until the first validation that is no sanity check
    may_stop = False

    def setup_data(self) -> None:
        with _seeded_if_reloading(self.trainer):
            super().setup_data()

    def _evaluation_step(self, *args: Any, **kwargs: Any) -> None:
        if self.boundary and not self.trainer.sanity_checking:
            self.boundary.feed_watchdog()
            if self.may_stop:
                self.boundary.agree()
        super()._evaluation_step(*args, **kwargs)


def _seeded_if_reloading(trainer: Any) -> AbstractContextManager[None]:
    """A loader that is built for each epoch must come out the same whenever that happens."""
    if not trainer.reload_dataloaders_every_n_epochs:
        return nullcontext()
    return seeded(derive_seed(trainer.seed, "loaders", trainer.current_epoch))
