"""One rank's attempt at the run that a config describes. No torch until there is work to do."""

import gc
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import partial

from baton.config.schema import Config
from baton.data.corpus import Pin, open_splits, pins_by_source
from baton.errors import Interrupted
from baton.hardware import rendezvous
from baton.hardware.layout import share_cores
from baton.resilience.attempt import RunAttempt
from baton.resilience.layout import Layout
from baton.resilience.requeue import Limits
from baton.runs import log as run_log
from baton.runs.directory import Run
from baton.runs.stored_config import check_run
from baton.training import messages
from baton.training.long_work import on_some_ranks
from baton.training.startup import Startup, changed_callbacks, open_run, pin_inputs, verified_source


def run_attempt(config: Config, layout: Layout) -> int:
    """Returns the exit code. Whatever went wrong has been logged and recorded."""
    run_log.all_to_console(layout.rank)
    share_cores(layout)
    gc.disable()  # the imports make millions of objects, and searching them for garbage is slow
    try:
        ranks, run = rendezvous.join(layout, config.trainer), Run.of(config)
        limits, minutes = Limits(**asdict(config.requeue)), config.trainer.watchdog_minutes
        attempt = RunAttempt(run, ranks, limits, minutes, messages.known_cause)
        attempt.how_to_continue = messages.how_to_continue(config)
        with suppress(Exception, Interrupted), attempt:
            _train(config, attempt)
    finally:
        gc.enable()
    if attempt.ranks_agree:
        ranks.leave()
    return attempt.exit_code


def _train(config: Config, attempt: RunAttempt) -> None:
    settings, ranks = config.trainer, attempt.ranks
    attempt.claim(lambda: check_run(config))
    if attempt.checkpoint and attempt.progress.finished(settings.max_steps, settings.max_epochs):
        attempt.settle_as_finished()
        if ranks.is_first:
            messages.mention_new_inputs(config, attempt.checkpoint, attempt.watchdog)
        return
    attempt.begin(settings.max_steps)
    source = None if attempt.checkpoint else verified_source(config, ranks.checkers)

    def start_up(pulse: Callable[[], None]) -> Startup:
        startup = pin_inputs(config, attempt.checkpoint, pulse=pulse, verified=source)
        if change := changed_callbacks(config):
            attempt.note_change(change)
        open_run(attempt.run, startup)
        return startup

    startup = on_some_ranks(attempt, ranks.is_first, start_up)[0]
    assert startup
    attempt.how_to_continue = messages.how_to_continue(config)  # now that the config is stored
    if startup.pin and ranks.layout.nodes > 1:  # each may have a copy of the corpus to hash
        hashes = ranks.layout.local_rank == 0 and not ranks.is_first
        on_some_ranks(attempt, hashes, partial(_hash_sources, config, startup.pin))
    from baton.training.assembly import assemble

    gc.enable()
    training = assemble(startup, attempt)
    training.fit()
    if ranks.is_first and attempt.record:
        with suppress(OSError):  # a closed pipe does not undo the run
            messages.after_finish(config, attempt.record, training.reporter.sample)


def _hash_sources(config: Config, pin: Pin, pulse: Callable[[], None]) -> bool:
    pins, sources = pins_by_source(pin), config.datamodule.sources()
    return all(open_splits(source, pins[name], pulse) for name, source in sources.items())
