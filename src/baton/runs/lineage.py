"""The configs under which a run's steps were made. A branch keeps those of its ancestors."""

import json
from dataclasses import dataclass
from typing import Any

from baton.config.parse import from_dict, to_dict
from baton.config.schema import Config
from baton.errors import InputError
from baton.runs.atomic import write_text
from baton.runs.directory import Run

FILE, FORMAT_VERSION = "lineage.json", 1


@dataclass(frozen=True)
class Stage:
    """The steps after the stage before, up to `last_step`. There may be none."""

    config: Config
    last_step: int | None = None  # None: to the run's end
    pin: dict[str, Any] | None = None  # the corpus, if a checkpoint has recorded it


@dataclass(frozen=True)
class Lineage:
    stages: list[Stage]  # before the branch's own config applies
    parent: Config  # as it was when the branch was made
    base: Config  # that to which the branch's overrides were applied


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
            Stage(**each | {"config": from_dict(each["config"])}) for each in stored["stages"]
        ]
        return Lineage(stages, from_dict(stored["parent"]), from_dict(stored["base"]))
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged. Restore it, or make the branch anew.") from None


def write(run: Run, lineage: Lineage) -> None:
    stored = {
        "format_version": FORMAT_VERSION,
        "stages": [vars(each) | {"config": to_dict(each.config)} for each in lineage.stages],
        "parent": to_dict(lineage.parent),
        "base": to_dict(lineage.base),
    }
    write_text(run.path / FILE, json.dumps(stored, indent=1))
