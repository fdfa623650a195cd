"""Training: check the layout, then be one of the ranks or start them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict

from baton.cluster.slurm import time_limit
from baton.cluster.slurm.requeue import Limits
from baton.config.checks import check_batch
from baton.config.parse import to_yaml
from baton.config.schema import Config
from baton.engine import failures, signals
from baton.engine.attempt import record_failed_start
from baton.engine.layout import RankLayout
from baton.errors import BatonError, InputError, RanksNotMet, Reported, SourceOutage
from baton.launch import streams
from baton.launch.preflight import check_classes
from baton.launch.spawn import spawn
from baton.parallel.devices import launched_layout, requested_layout, share_cores
from baton.runs import log_dirs
from baton.runs.attempts import ERROR, NO_MEETING
from baton.runs.directory import Run
from baton.runs.stored_config import check_run
from baton.training.quick_import import defer_torchmetrics


def train(config: Config) -> float | None:
    """Train until the run ends or is stopped. Returns its validation loss, for sweepers."""
    streams.forgive_stdout()
    with _recording_failures(run := Run.of(config)):
        launched = launched_layout(config.trainer)
        if launched and launched.rank:
            return _train(config, launched)
        with time_limit.watching(run.path, Limits(**asdict(config.requeue))):
            return _train(config, launched)


@contextmanager
def _recording_failures(run: Run) -> Iterator[None]:
    """Those that come before there is an attempt to record them."""
    try:
        yield
    except Exception as error:
        # `baton retry` brings the job back after an outage or a signal.
        if not (isinstance(error, Reported | SourceOutage) or signals.received()):
            kind = "" if isinstance(error, BatonError) else f"{type(error).__name__}: "
            cause = NO_MEETING if isinstance(error, RanksNotMet) else ERROR
            record_failed_start(run, failures.describe(cause, f"{kind}{error}", error, step=None))
        raise


def _train(config: Config, launched: RankLayout | None) -> float | None:
    layout = launched or requested_layout(config.trainer)
    check_batch(config, layout.world_size)
    run = Run.of(config)
    check_run(config)
    if launched:
        share_cores(layout)  # before the check imports torch
    defer_torchmetrics()
    check_classes(config)
    if not layout.rank:
        log_dirs.remember(config.log_dir)
    is_new = not run.path.exists()
    if launched or layout.world_size == 1:
        from baton.training.fit import run_attempt

        code = run_attempt(config, layout)
    else:
        code = spawn("baton.launch.rank", to_yaml(config), layout.devices)
    if code == InputError.exit_code and is_new and not launched:
        run.discard_if_unused(has_inherited=bool(config.branch.step))
    if code > 128:
        raise SystemExit(code)  # a signal is meant for the whole sweep, not just this member
    if code:
        raise Reported(code)
    return run.val_loss()
