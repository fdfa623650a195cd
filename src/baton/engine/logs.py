"""Whatever a step logs becomes one row, which goes to `metrics.csv` and to each logger once."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning.fabric.utilities.apply_func import convert_tensors_to_scalars
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.trainer.connectors.logger_connector.logger_connector import _LoggerConnector
from lightning.pytorch.utilities import rank_zero_only

from baton.runs.metrics import MetricsFile

if TYPE_CHECKING:
    from baton.engine.trainer import Trainer

OURS = ".baton"  # ends the names of the event files that a run may rewind


class StepMetrics(_LoggerConnector):
    trainer: "Trainer"
    file: MetricsFile

    def __init__(self, trainer: "Trainer") -> None:
        super().__init__(trainer)
        self._row_is_wanted = False

    @property
    def is_logging_step(self) -> bool:
        every = self.trainer.log_every_n_steps  # type: ignore[attr-defined]
        return bool(every) and self.trainer.progress.step % every == 0

    @property
    def should_update_logs(self) -> bool:
        if self.trainer._active_loop is not self.trainer.fit_loop:
            return super().should_update_logs
        return self.is_logging_step or self.trainer.should_stop

    def add(self, values: dict[str, Any], *, wanted: bool = False) -> None:
        """Add to the step's row, which is written if anything in it is `wanted`."""
        row = self.trainer.progress.pending_metrics
        assert row is not None
        row.update(values)
        self._row_is_wanted |= wanted

    def log_metrics(self, metrics: dict[str, Any], step: int | None = None) -> None:
        if step is not None or self.trainer.progress.pending_metrics is None:
            super().log_metrics(metrics, step)  # on an axis of its own, or outside `fit`
        elif metrics:
            self._logged_metrics.update(metrics)
            self.add(convert_tensors_to_scalars(metrics), wanted=True)

    def write_row(self) -> None:
        progress = self.trainer.progress
        own_axis = (progress.pending_metrics or {}).get("step")  # as Lightning lets a module log
        row = (progress.pending_metrics or {}) | {"step": progress.step, "epoch": progress.epoch}
        if self.trainer.is_global_zero:
            self.file.append(row)
        scalars = {k: v for k, v in row.items() if k != "step" and not isinstance(v, str)}
        for logger in self.trainer.loggers:
            logger.log_metrics(scalars, progress.step if own_axis is None else int(own_axis))

    def close_row(self) -> None:
        if self._row_is_wanted:
            self.write_row()
        self.trainer.progress.pending_metrics, self._row_is_wanted = None, False

    @contextmanager
    def muted(self) -> Iterator[None]:
        """For hooks that an earlier attempt has already called once."""
        progress, loggers = self.trainer.progress, self.trainer.loggers
        row, progress.pending_metrics = progress.pending_metrics, {}
        for logger in loggers:
            vars(logger)["log_metrics"] = lambda *args, **kwargs: None
        try:
            yield
        finally:
            progress.pending_metrics, self._row_is_wanted = row, row is not None
            for logger in loggers:
                del vars(logger)["log_metrics"]


class RunTensorBoard(TensorBoardLogger):
    """Always `<run>/tensorboard`, where the stock logger would begin a new `version_N`."""

    def __init__(self, run_dir: str, **options: Any) -> None:
        options = {"flush_secs": 10, "default_hp_metric": False, "filename_suffix": OURS, **options}
        super().__init__(run_dir, name="", version="tensorboard", **options)

    @property
    def log_dir(self) -> str:
        """The stock one would expand a `$` in the path."""
        return str(Path(self.save_dir, "tensorboard"))

    @rank_zero_only
    def save(self) -> None:
        self.experiment.flush()
