"""For one who tried to change a run: the `baton branch` command that does what they meant."""

import json
import math
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from baton.branches.changes import differences, obstacle
from baton.branches.lineage import furthest_step
from baton.config import identity
from baton.config.parse import to_dict
from baton.config.schema import Config
from baton.runs.checkpoints import saved_steps
from baton.runs.directory import Run


def offer_for(run: Run, stored: Config, config: Config) -> str:
    """For a command whose `config` is not that of its run."""
    changed = identity.changes_to_run(stored, config)
    if replace(config.branch, parent=None) != replace(stored.branch, parent=None):
        return ""  # the command is a branch already
    if problem := obstacle(stored, config):
        is_same_model = not any(key.startswith(("model.", "datamodule.tok")) for key in changed)
        return f"{other_offers(run, stored, is_same_model)}\n{problem}"
    is_behind = (config.trainer.max_steps or math.inf) <= furthest_step(run)
    if is_behind and "trainer.max_steps" in changed:
        return ""
    return branch_offer(run, stored, _overrides_between(stored, config))


def other_offers(run: Run, stored: Config, is_same_model: bool) -> str:
    """For a change that no branch can make."""
    weights = f"  To start from its weights:   give another run_dir= and init_from={run}\n"
    branch = branch_offer(run, stored, ["KEY=VALUE"], "To change its rate or data:")
    return weights * is_same_model + branch


def branch_offer(
    run: Run, stored: Config, overrides: list[str], purpose: str = "To go on with the changes:"
) -> str:
    step, limits = max(1, furthest_step(run)), stored.trainer
    step = min(step, max(saved_steps(run.checkpoints), default=step))  # which needs no replay
    words = {word.split("=")[0]: word for word in (f"branch.step={step}", *overrides)}
    with suppress(OSError, ValueError, KeyError):
        done = saved_steps(run.checkpoints)[step].progress()
        is_open = words.keys() & {"branch.cooldown", *identity.LENGTH_KEYS}
        if done.stopped_early:  # as a branch from that step would be
            words["branch.step"] = f"branch.step={step - 1}"
        elif done.at_end(limits.max_steps, limits.max_epochs) and not is_open:  # it needs steps
            longer = zip(identity.LENGTH_KEYS, (limits.max_steps, limits.max_epochs), strict=True)
            words |= {key: f"{key}={2 * limit}" for key, limit in longer if limit}
    return f"  {purpose:29}baton branch {run} {' '.join(words.values())}"


def _overrides_between(old: Config, new: Config) -> list[str]:
    """What a user would type, in a shell, to make the result of `old` that of `new`."""
    changed = differences(old, new)

    def compare(before: dict[str, Any], after: dict[str, Any], prefix: str) -> Iterator[str]:
        for key in before | after:
            name = prefix + key
            if not any(f"{each}.".startswith(f"{name}.") for each in changed):
                continue
            if key not in after:
                yield f"~{name}"
            elif isinstance(after[key], dict) and after[key]:
                yield from compare(before.get(key) or {}, after[key], f"{name}.")
            else:
                yield f"{'' if key in before else '++'}{name}={_in_hydras_words(after[key])}"

    words = [*compare(to_dict(old), to_dict(new), "")]
    if "~scheduler._target_" in words:
        kept = (word.lstrip("+") for word in words if not word.startswith("~scheduler."))
        words = [f"scheduler={new.scheduler.name}", *kept]
    return [*map(shlex.quote, words)]


def _in_hydras_words(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{k}:{_in_hydras_words(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_in_hydras_words, value)) + "]"
    is_plain = isinstance(value, str) and re.fullmatch(r"[A-Za-z_/][\w./-]*", value, re.ASCII)
    return str(value) if is_plain else json.dumps(value, ensure_ascii=False)
