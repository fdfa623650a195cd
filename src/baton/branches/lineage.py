"""The configs under which a run's steps were made. A branch keeps those of its ancestors."""

import json
import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from baton.branches.changes import replaying
from baton.config.parse import from_dict, to_dict
from baton.config.schema import Config
from baton.errors import InputError
from baton.runs.checkpoints import saved_steps
from baton.runs.directory import Run
from baton.runs.metrics import read_rows
from baton.runs.migrations.configs import upgrade
from baton.storage.atomic import write_text

FILE, FORMAT_VERSION = "lineage.json", 1


@dataclass(frozen=True)
class Stage:
    """The steps after the stage before, up to `last_step`. There may be none."""

    config: Config
    last_step: int | None = None  # None: to the run's end
    pin: dict[str, Any] | None = None  # the corpus, if a checkpoint has recorded it
    first_weights: str = ""  # the checkpoint that `init_from` stood for, if that is known

    def reaches(self, step: int) -> bool:
        return self.last_step is None or step <= self.last_step


@dataclass(frozen=True)
class Lineage:
    stages: list[Stage]  # before the branch's own config applies
    parent: Config  # as it was when the branch was made
    base: Config  # that to which the branch's overrides were applied
    hardware: str | None = None  # the parent's


def read(run: Run) -> Lineage | None:
    """None for a run that is no branch."""
    path = run.path / FILE
    if not path.exists():
        return None
    try:
        stored = json.loads(path.read_bytes())
        if stored["format_version"] > FORMAT_VERSION:
            raise InputError(f"{path} was written by a newer Baton. Upgrade Baton to open it.")
        stages = [
            Stage(**each | {"config": upgrade(from_dict(each["config"]))})
            for each in stored["stages"]
        ]
        configs = upgrade(from_dict(stored["parent"])), upgrade(from_dict(stored["base"]))
        return Lineage(stages, *configs, stored["hardware"])
    except (ValueError, KeyError, TypeError):
        raise InputError(
            f"{path} is damaged. Restore it, or delete it: `baton resume` can do without."
        ) from None


def write(run: Run, lineage: Lineage) -> None:
    stored = {
        "format_version": FORMAT_VERSION,
        "stages": [vars(each) | {"config": to_dict(each.config)} for each in lineage.stages],
        "parent": to_dict(lineage.parent),
        "base": to_dict(lineage.base),
        "hardware": lineage.hardware,
    }
    write_text(run.path / FILE, json.dumps(stored, indent=1))


def inherited(run: Run, config: Config) -> list[Stage]:
    """A branch's stages before its own, as it would replay them. Another run has none."""
    if config.branch.step is None:
        return []
    if (lineage := read(run)) is None:
        raise InputError(f"{run} has lost {FILE}, which says how its first steps were made.")
    return [replace(each, config=replaying(each.config, config)) for each in lineage.stages]


def stages_of(run: Run, config: Config) -> list[Stage]:
    """All that `run` has been through, of which `config` is the last."""
    stages, first = [], 1
    for stage in [*inherited(run, config), Stage(config)]:
        stages.append(replace(stage, pin=stage.pin or _pin_in(run, stage, first)))
        first = (stage.last_step or 0) + 1
    own = stages.pop()
    for last_step, max_steps in _extensions(run, config):
        shorter = replace(config, trainer=replace(config.trainer, max_steps=max_steps))
        stages.append(Stage(shorter, last_step, own.pin))
    stages.append(own)
    for attempt in run.history.read():
        if attempt.first_weights:
            stages[0] = replace(stages[0], first_weights=attempt.first_weights)
    return stages


def furthest_step(run: Run) -> int:
    """The last step that it is known to have made."""
    logged = [int(row["step"]) for row in read_rows(run.metrics)[-1:]]
    recorded = [attempt.step for attempt in run.history.read()[-1:]]
    return max([0, *logged, *recorded, *saved_steps(run.checkpoints)])


def _pin_in(run: Run, stage: Stage, first_step: int) -> dict[str, Any] | None:
    for step, checkpoint in saved_steps(run.checkpoints).items():
        if first_step <= step and stage.reaches(step):
            with suppress(OSError, ValueError):  # damaged, or pruned just now
                return checkpoint.pin()
    return None


def _extensions(run: Run, config: Config) -> list[tuple[int, int]]:
    """Each step after which the run was made longer, and its `max_steps` until then."""
    found: list[tuple[int, int]] = []
    max_steps, kept_through = config.trainer.max_steps, math.inf
    for attempt in reversed(run.history.read()):
        last = int(min(kept_through, max(attempt.step, attempt.saved_step)))
        if last <= max(attempt.start_step, config.branch.step or 0):
            continue  # none of its own steps was kept
        if attempt.max_steps and max_steps and attempt.max_steps != max_steps:
            found.insert(0, (last, max_steps := attempt.max_steps))
        kept_through = attempt.start_step
    return found
