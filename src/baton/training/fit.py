"""One rank's attempt at the run that a config describes. No torch until there is work to do."""

import gc
from contextlib import suppress
from dataclasses import asdict
from functools import partial

from baton.branches.stages import first_weights, say_what_follows, start_stage
from baton.branches.start import start_branch
from baton.cluster.slurm.requeue import Limits
from baton.config.schema import Config
from baton.data.corpus.manifest import CorpusManifest, open_splits, pins_by_source
from baton.engine.attempt import RunAttempt
from baton.engine.layout import RankLayout
from baton.errors import BatonError, Interrupted
from baton.parallel import rendezvous
from baton.parallel.devices import share_cores
from baton.runs import log as run_log
from baton.runs.checkers import ALONE
from baton.runs.checkpoints import Checkpoint
from baton.runs.directory import Run
from baton.runs.stored_config import check_run
from baton.training import messages
from baton.training.long_work import on_some_ranks
from baton.training.startup import Startup, changed_callbacks, open_run, verified_source


def run_attempt(config: Config, layout: RankLayout) -> int:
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

    def open_folder() -> None:
        check_run(config)
        start_branch(config, ALONE)

    attempt.claim(open_folder)
    if attempt.checkpoint and attempt.progress.finished(settings.max_steps, settings.max_epochs):
        attempt.settle_as_finished()
        if ranks.is_first:
            messages.mention_new_inputs(config, attempt.checkpoint, attempt.watchdog)
        return
    attempt.begin(settings.max_steps)
    sample, is_replay = _train_stage(config, attempt, is_first=True)
    while is_replay and not attempt.progress.finished(settings.max_steps, settings.max_epochs):
        # A branch has replayed a stage of its parent's, and resumes from there like any run.
        attempt.checkpoint = Checkpoint(attempt.run.checkpoints / f"step_{attempt.progress.step}")
        attempt.progress = attempt.checkpoint.progress()
        sample, is_replay = _train_stage(config, attempt, is_first=False)
    if ranks.is_first and attempt.record:
        with suppress(OSError):  # a closed pipe does not undo the run
            messages.after_finish(config, attempt.record, sample)


def _train_stage(config: Config, attempt: RunAttempt, is_first: bool) -> tuple[str, bool]:
    """Returns the last sample of text, and whether the stage was a replay."""
    ranks = attempt.ranks
    source = None if attempt.checkpoint else verified_source(first_weights(config), ranks.checkers)
    if source and attempt.record:
        attempt.record.first_weights = str(source.path)

    def start_up() -> Startup:
        startup = start_stage(config, attempt.checkpoint, source)
        if is_first:
            if change := changed_callbacks(config):
                attempt.note_change(change)
            open_run(attempt.run, config if startup.last_step else startup.config, startup)
        say_what_follows(config, startup)
        return startup

    startup = on_some_ranks(attempt, ranks.is_first, start_up)[0]
    assert startup
    attempt.how_to_continue = messages.how_to_continue(config)  # now that the config is stored
    if startup.pin and ranks.layout.nodes > 1:  # each may have a copy of the corpus to hash
        hashes = ranks.layout.local_rank == 0 and not ranks.is_first
        on_some_ranks(attempt, hashes, partial(_hash_sources, startup.config, startup.pin))
    from baton.training.assembly import assemble

    gc.freeze()  # with the next line, makes the imports' objects old without searching them
    gc.unfreeze()
    gc.enable()
    training = assemble(startup, attempt)
    training.fit()
    if attempt.progress.step < (startup.last_step or 0):
        raise BatonError(
            f"The replay was stopped at step {attempt.progress.step}, where the parent went on."
        )
    return training.reporter.sample, bool(startup.last_step)


def _hash_sources(config: Config, pin: CorpusManifest) -> bool:
    pins, sources = pins_by_source(pin), config.datamodule.sources()
    return all(open_splits(source, pins[name]) for name, source in sources.items())
