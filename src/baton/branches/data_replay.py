"""Following a run's data from a stored position to any step, with no model."""

from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from baton.branches import data_transition, lineage
from baton.branches.lineage import Stage
from baton.cancellation import CancelScope, heartbeat
from baton.config.schema import Config
from baton.data.corpus.manifest import CorpusManifest, pin_corpus
from baton.data.sampling import mixture
from baton.data.sampling.order import DataPosition
from baton.data.sampling.stream import open_streams
from baton.data.tokenizer import Tokenizer, load_tokenizer
from baton.errors import InputError
from baton.progress import progress
from baton.runs.checkers import BY_MANIFEST
from baton.runs.checkpoints import Checkpoint, saved_steps
from baton.runs.directory import Run
from baton.runs.stored_config import config_of_run
from baton.training.startup import pin_inputs


@dataclass(frozen=True)
class DataCursor:
    """A run's place in its data, after `step`."""

    config: Config
    tokenizer: Tokenizer
    pin: CorpusManifest
    position: DataPosition | None = None
    step: int = 0
    ends_epoch: bool = False

    @classmethod
    def at(cls, checkpoint: Checkpoint, config: Config, tokenizer: Tokenizer) -> "DataCursor":
        done = checkpoint.progress()
        place = done.more["position"], done.step, done.ends_epoch
        return cls(config, tokenizer, checkpoint.pin(), *place)

    def after(self, steps: int) -> "DataCursor":
        if not steps:
            return self
        data = self.config.datamodule
        with CancelScope():
            streams = open_streams(data, self.tokenizer, self.pin)
            batches = mixture.batches(
                data, lambda name, at: streams[name].sequences(self.config.seed, at), self.position
            )
            with progress("Passing over", steps, "batches") as advance:
                for batch in islice(batches, steps):  # noqa: B007
                    advance(1)
                    heartbeat()
        return replace(
            self, position=batch.position, step=self.step + steps, ends_epoch=batch.ends_epoch
        )

    def entering(self, stage: Stage, preparing: bool = False) -> "DataCursor":
        """The same place, as the stage that begins here sees it."""
        config, old, new = stage.config, self.config.datamodule, stage.config.datamodule
        pin = stage.pin or data_transition.repin(
            old, self.pin, new, self.tokenizer, preparing=preparing
        )
        is_new_branch = config.branch != self.config.branch
        position = self.after(is_new_branch and (config.branch.skip_batches or 0)).position
        if position and self.position and old.mixture:  # what was passed over counts as no tokens
            position = position | {"sequences": self.position["sequences"]}
        position = data_transition.carry_over(old, self.pin, new, pin, position, self.step)
        if position and self.position and bool(old.mixture) == bool(new.mixture):
            epoch: Any = self.position.get(mixture.COUNTED_EPOCH, self.position["epoch"])
            position[mixture.COUNTED_EPOCH] = epoch + self.ends_epoch
        return DataCursor(config, self.tokenizer, pin, position, self.step)


def reading_before(
    run: Run, step: int, config: Config | None = None, preparing: bool = False
) -> DataCursor:
    """From which the batch of `step` is the next. `config` stands in for the run's stored one."""
    config = config or config_of_run(run)
    if config.datamodule.node:
        raise InputError(
            f"{run} has its own datamodule, {config.datamodule.node['_target_']}, whose batches "
            "Baton cannot make again without training."
        )
    stages = relocated(lineage.stages_of(run, config))
    reading = _stored_reading(run, stages, step)
    first = next(number for number, stage in enumerate(stages) if stage.reaches(reading.step))
    for stage, following in zip(stages[first:], stages[first + 1 :], strict=False):
        if stage.reaches(step):
            break
        reading = reading.after((stage.last_step or 0) - reading.step)
        reading = reading.entering(following, preparing)
    return reading.after(step - 1 - reading.step)


def relocated(stages: list[Stage]) -> list[Stage]:
    """The earlier ones' files may have moved to where the last one reads."""

    def found(stage: Stage) -> Stage:
        data = data_transition.relocated(
            stage.config.datamodule, stage.pin, stages[-1].config.datamodule
        )
        return replace(stage, config=replace(stage.config, datamodule=data))

    return [*map(found, stages)]


def _stored_reading(run: Run, stages: list[Stage], before: int) -> DataCursor:
    """That of the nearest whole checkpoint, or of the start. A live run may prune one any time."""
    tokenizer = None
    for step, checkpoint in saved_steps(run.checkpoints).items():
        with suppress(OSError, ValueError, InputError):
            is_needed = step < before or not tokenizer
            if is_needed and not checkpoint.verify(BY_MANIFEST, weights_only=True):
                tokenizer = tokenizer or load_tokenizer(str(checkpoint.tokenizer_dir))
                if step < before:
                    stage = next(stage for stage in stages if stage.reaches(step))
                    return DataCursor.at(checkpoint, stage.config, tokenizer)
    config, pin = stages[0].config, stages[0].pin
    if tokenizer:
        return DataCursor(config, tokenizer, pin or pin_corpus(config.datamodule, tokenizer))
    startup = pin_inputs(config, None, pin=pin)
    return DataCursor(config, startup.tokenizer(), startup.pin)
