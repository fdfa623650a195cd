"""Lightning's way of restoring, taught to read Baton's checkpoints."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning.pytorch.callbacks import WeightAveraging
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.trainer.states import TrainerFn

from baton.engine.checkpoint import pickling, rank_state, shards
from baton.engine.checkpoint.writer import LEFT_OUT
from baton.engine.loaders.common import digest
from baton.errors import InputError
from baton.runs.checkpoints import MANIFEST, STATE, Progress

if TYPE_CHECKING:
    from baton.engine.trainer import Trainer


class Restorer(_CheckpointConnector):
    trainer: "Trainer"

    is_incomplete = False  # until the start hooks have added what the checkpoint also has
    is_inherited = False  # the checkpoint may be another run's, which this one has branched from
    _is_second = False

    def restore_again(self) -> None:
        self._is_second = True
        try:
            self.restore(self._ckpt_path)
        finally:
            self._is_second = self.is_incomplete = False

    def note_unplaced_checkpoints(self) -> None:
        """Those that will take their folder from a logger, which may begin another each time."""
        savers = self.trainer.checkpoint_callbacks
        self._unplaced = [each for each in savers if getattr(each, "dirpath", "") is None]

    def _parse_ckpt_path(self, state_fn: TrainerFn, ckpt_path: Any, **given: bool) -> Any:  # type: ignore[override]
        """Under SLURM Lightning would load any `hpc_ckpt_` that it finds, even to predict."""
        if ckpt_path is None and given["model_provided"]:
            return None
        return super()._parse_ckpt_path(state_fn, ckpt_path or "best", **given)

    def resume_start(self, checkpoint_path: Any = None, weights_only: bool | None = None) -> None:
        trainer, is_fitting = self.trainer, self.trainer.state.fn == TrainerFn.FITTING
        if folder := checkpoint_path and _folder_of(Path(checkpoint_path)):
            self._ckpt_path = checkpoint_path
            self._loaded_checkpoint = self._read(folder, is_fitting)
        else:
            super().resume_start(checkpoint_path, weights_only)
        if is_fitting and self._loaded_checkpoint:
            if trainer.restored is None and trainer.attempt.checkpoint and trainer.is_global_zero:
                self._mention_other_settings(self._loaded_checkpoint.get("hyper_parameters", {}))
            trainer.restored = self._loaded_checkpoint.get(rank_state.KEY, {})
            trainer.seed = trainer.restored.get("seed", trainer.seed)
            if not trainer.attempt.checkpoint:
                trainer.progress = _progress_in(self._loaded_checkpoint)
                if record := trainer.attempt.record:
                    record.start_step = record.step = trainer.progress.step

    def resume_end(self) -> None:
        path = self._ckpt_path
        if self._is_second:
            self._ckpt_path = None  # or Lightning would announce it again
        super().resume_end()
        self._ckpt_path = path

    def restore_model(self) -> None:
        self._undo_dropped_averaging()
        module, saved = self.trainer.lightning_module, self._loaded_checkpoint.get("state_dict", {})
        may_wait = self.trainer.state.fn == TrainerFn.FITTING and not self._is_second
        strict = module._strict_loading
        if may_wait and saved.keys() - module.state_dict().keys():
            module._strict_loading, self.is_incomplete = False, True
        try:
            super().restore_model()
        finally:
            module._strict_loading = strict

    def restore_callbacks(self) -> None:
        states = self._loaded_checkpoint.get("callbacks", {})
        for saver in self.trainer.checkpoint_callbacks if self.is_inherited else ():
            states.pop(saver.state_key, None)  # or it would delete the other run's files
        is_own = self.trainer.state.fn == TrainerFn.FITTING and self.trainer.attempt.checkpoint
        for saver in self._unplaced if is_own else ():
            if (folder := states.get(saver.state_key, {}).get("dirpath")) and Path(folder).exists():
                saver.dirpath = folder  # type: ignore[attr-defined]
        super().restore_callbacks()

    def restore_optimizers(self) -> None:
        trainer, saved = self.trainer, self._loaded_checkpoint["optimizer_states"]
        groups = self._loaded_checkpoint.get(rank_state.KEY, {}).get("groups", [])
        for optimizer, names in zip(trainer.optimizers, groups, strict=False):
            for added in names[len(optimizer.param_groups) :]:  # by a hook, in some earlier epoch
                if not self._is_second:
                    self.is_incomplete = True
                    return
                weights = [*map(trainer.lightning_module.get_parameter, added)]
                optimizer.add_param_group({"params": weights})
        super().restore_optimizers()
        for optimizer, state in zip(trainer.optimizers, saved, strict=True):
            rank_state.keep_dtypes(optimizer, state)

    def _undo_dropped_averaging(self) -> None:
        """`WeightAveraging` saves its average as the weights, and only it would swap them back."""
        checkpoint, callbacks = self._loaded_checkpoint, self.trainer.callbacks  # type: ignore[attr-defined]
        is_fitting = self.trainer.state.fn == TrainerFn.FITTING and self.trainer.attempt.checkpoint
        is_dropped = not any(isinstance(each, WeightAveraging) for each in callbacks)
        if (
            is_fitting
            and is_dropped
            and {"current_model_state", "averaging_state"} <= {*checkpoint}
        ):
            checkpoint["state_dict"] = checkpoint["current_model_state"]

    def _mention_other_settings(self, saved: dict[str, Any]) -> None:
        now = self.trainer.lightning_module.hparams
        if changed := [k for k in saved if k in now and digest(saved[k]) != digest(now[k])]:
            self.trainer.attempt.note_change(
                f"The module's {', '.join(changed)} differs from the checkpoint's, whose weights "
                "and optimizer are loaded all the same. A new run needs another default_root_dir."
            )

    def _read(self, folder: Path, is_fitting: bool) -> dict[str, Any]:
        trainer = self.trainer
        checkpoint: dict[str, Any] = pickling.load(folder / STATE)
        state = checkpoint.get(rank_state.KEY, {})
        if state.get("world_size") == trainer.world_size and trainer.global_rank:
            checkpoint |= pickling.load(folder / f"rank_{trainer.global_rank}.ckpt")
        if not is_fitting:
            checkpoint.pop("optimizer_states", None)
        elif checkpoint.get(LEFT_OUT):
            raise InputError(
                f"{folder} lacks the state of {checkpoint[LEFT_OUT][0]}, which could not be "
                "pickled, so the run cannot go on from it. Its weights still load."
            )
        elif state and state["world_size"] != trainer.world_size and "loader" in state:
            state["loader"] = {}
            if trainer.is_global_zero and trainer.restored is None:
                trainer.attempt.note_change(
                    f"The run had {state['world_size']} rank(s) and now has {trainer.world_size}. "
                    "Its loader divides the data by rank, so the batches differ from here on."
                )
        if not (folder / "model").exists():
            return checkpoint
        for optimizer in trainer.optimizers if is_fitting else ():
            optimizer.state.clear()  # or there would be two of each moment for a while
        return shards.join(checkpoint, folder, trainer.lightning_module)


def _folder_of(path: Path) -> Path | None:
    """The checkpoint that a folder, its file or a link to either stands for, if it is Baton's."""
    path = path.resolve()
    folder = path.parent if path.name == STATE else path
    return folder if (folder / MANIFEST).exists() and (folder / STATE).exists() else None


def _progress_in(checkpoint: dict[str, Any]) -> Progress:
    """For a `ckpt_path` from outside the run, from Lightning's own counters."""
    loop = checkpoint["loops"]["fit_loop"]
    epochs, batches = loop["epoch_progress"]["current"], loop["epoch_loop.batch_progress"]
    steps = loop["epoch_loop.state_dict"].get("_batches_that_stepped", 0)
    return Progress(
        step=steps,
        global_step=checkpoint["global_step"],
        epoch=max(0, epochs["started"] - 1),
        ends_epoch=steps > 0 and batches["is_last_batch"],
    )
