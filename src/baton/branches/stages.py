"""The start of one stage of a run. Only a branch has several: its ancestors', then its own."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from baton.branches import data_transition, lineage
from baton.branches.changes import KEYS_OF_A_COOLDOWN, differences
from baton.branches.data_replay import DataCursor, reading_before, relocated
from baton.branches.lineage import Stage
from baton.branches.parent import require_first_weights
from baton.branches.start import logged_by_parent
from baton.config import identity
from baton.config.schema import Config
from baton.runs.checkpoints import Checkpoint, DataRecord, Progress
from baton.runs.directory import Run
from baton.training.startup import Startup, pin_inputs

log = logging.getLogger(__name__)


def start_stage(
    config: Config, checkpoint: Checkpoint | None, verified: Checkpoint | None
) -> Startup:
    """For the steps that follow `checkpoint`, which may be an ancestor's."""
    ended, ahead = _divided(config, checkpoint)
    stage = ahead[0]
    if not (ended and checkpoint):
        startup = pin_inputs(stage.config, checkpoint, False, verified, stage.pin)
    elif config.datamodule.node:
        startup = pin_inputs(stage.config, checkpoint)
    else:
        tokenizer = Startup(stage.config, checkpoint, {}).tokenizer()
        before = reading = DataCursor.at(checkpoint, ended[0].config, tokenizer)
        for each in (*ended[1:], stage):
            reading = reading.entering(each)
        startup = _going_on_from(reading, checkpoint)
        _mention_data(before, reading)
        texts = (
            data_transition.validation_text(r.config.datamodule, r.pin) for r in (before, reading)
        )
        startup.validates_anew = next(texts) != next(texts)
    startup.earlier, startup.last_step = [each.config for each in ended], stage.last_step
    if stage.last_step:
        startup.logged_by_parent = logged_by_parent(Run.of(config))
        if startup.pin:  # wrong input is to be found before the replay, and not after it
            data = startup.config.datamodule, startup.pin, config.datamodule
            data_transition.repin(*data, startup.tokenizer())
    return startup


def to_prepare(config: Config, checkpoint: Checkpoint | None) -> Iterator[Startup]:
    """For each stage that a branch has yet to go through, where it will begin in its data."""
    step = checkpoint.progress().step if checkpoint else 0
    for stage in _divided(config, checkpoint)[1]:
        if stage.reaches(step + 1):
            limits = replace(
                stage.config.trainer, max_steps=stage.last_step or config.trainer.max_steps
            )
            reading = reading_before(Run.of(config), step + 1, config, preparing=True)
            reading = replace(reading, config=replace(stage.config, trainer=limits))
            yield _going_on_from(reading, checkpoint, preparing=True)
            step = stage.last_step or step


def first_weights(config: Config) -> str | None:
    """What `init_from` is to mean. For a replay that is the very checkpoint that it once did."""
    stages = lineage.inherited(Run.of(config), config) if config.init_from else []
    if stages:
        require_first_weights(stages[0])
    return (stages and stages[0].first_weights) or config.init_from


def has_stages_ahead(config: Config, checkpoint: Checkpoint | None) -> bool:
    step = config.branch.step
    return step is not None and (not checkpoint or checkpoint.progress().step <= step)


def _divided(config: Config, checkpoint: Checkpoint | None) -> tuple[list[Stage], list[Stage]]:
    """The stages that end just where the run stands, and those with steps to come."""
    if not has_stages_ahead(config, checkpoint):
        return [], [Stage(config)]
    stages = relocated([*lineage.inherited(Run.of(config), config), Stage(config)])
    progress = checkpoint.progress() if checkpoint else Progress()
    is_closed = progress.logged_step == progress.step
    ended = [stage for stage in stages if is_closed and stage.last_step == progress.step]
    return ended, [stage for stage in stages if stage.reaches(progress.logged_step + 1)]


def _going_on_from(
    reading: DataCursor,
    checkpoint: Checkpoint | None,
    preparing: bool = False,
) -> Startup:
    startup = pin_inputs(reading.config, checkpoint, preparing, pin=reading.pin)
    startup.moved_to = Progress(reading.step, data=DataRecord(reading.position))
    return startup


def _mention_data(before: DataCursor, after: DataCursor) -> None:
    old, new = before.config.datamodule, after.config.datamodule
    known = data_transition.origins(old, before.pin, new, after.pin)
    for name, source in new.sources().items():
        if name not in known and new.trains_on(name):
            log.info(
                "%s is new to this run, and is read from its start.", source.path or source.source
            )
    if known and old.seq_len != new.seq_len:
        log.info("With another seq_len, the rest of the current shuffle window is passed over.")


def say_what_follows(config: Config, startup: Startup) -> None:
    step, branch = startup.progress.step, config.branch
    parent = Run(Path(str(branch.parent)))
    if startup.last_step:
        log.info("Replaying steps %d to %d of %s.", step + 1, startup.last_step, parent)
    elif startup.earlier:
        implied = ("branch.", *(KEYS_OF_A_COOLDOWN if branch.cooldown else ()))
        changed = differences(startup.earlier[0], config).items()
        words = [identity.describe({k: v for k, v in changed if not k.startswith(implied)})]
        if branch.skip_batches:
            words.append(f"{branch.skip_batches} batch(es) are skipped")
        if branch.cooldown:
            words.append(f"the rate decays linearly until step {config.trainer.max_steps}")
        said = "; ".join(filter(None, words)) or "nothing changes"
        log.info("Branching from %s after step %d: %s.", parent, step, said)
