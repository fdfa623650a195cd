"""From the overrides of `baton branch` to the branch's config and name."""

import logging
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from itertools import groupby
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from baton.branches import changes as branching
from baton.branches import lineage
from baton.branches.lineage import Lineage, Stage
from baton.branches.parent import Parent, check_step, refuse_a_checkpoint
from baton.config import identity
from baton.config.checks import check
from baton.config.parse import absolute, literal
from baton.config.schema import BranchConfig, Config, CorpusConfig
from baton.data.corpus.manifest import NEWEST_ORDER
from baton.errors import InputError
from baton.launch import stored
from baton.runs import log_dirs
from baton.runs.directory import Run
from baton.runs.stored_config import stored_config

log = logging.getLogger(__name__)

_WEIGHT = re.compile(r"datamodule\.mixture\.([\w-]+)\.weight")

Typed = Callable[[DictConfig, str | None], Config]


def open_parent(run: Run, overrides: Sequence[str]) -> Parent:
    """If it has been deleted, what its branches recorded of it serves to resume them."""
    refuse_a_checkpoint(run)
    if stored_config(run):
        return Parent.of(run)
    typed = [Path(absolute(o.partition("=")[2])) for o in overrides if o.startswith("run_dir=")]
    patterns = [(run.path.parent, "*/"), *((folder, "") for folder in typed)]
    patterns += [(folder, "*/*/") for folder in log_dirs.known_log_dirs()]
    found = []
    for folder, pattern in patterns:
        for branch in (Run(path.parent) for path in folder.glob(pattern + lineage.FILE)):
            with suppress(InputError):  # another run's damage is not this one's
                config, record = stored_config(branch), lineage.read(branch)
                if config and record and _is_its_parent(run, branch, config):
                    found.append(record)
    if not found:
        return Parent.of(run)  # which says what is wrong
    record = max(found, key=lambda record: record.stages[-1].last_step or 0)
    return Parent(run, record.parent, [*record.stages, Stage(record.base)])


def _is_its_parent(run: Run, branch: Run, config: Config) -> bool:
    """By its path, or by its name if the folder of both has been moved."""
    then = Path(str(config.branch.parent))
    is_beside = branch.path.parent == run.path.parent and then.name == run.path.name
    return then == run.path or (is_beside and then.parent == Run.of(config).path.parent)


def store_base(parent: Parent, base: Config, overrides: Sequence[str]) -> None:
    """Make `base` what Hydra applies the overrides to. A group's option replaces its old one."""
    values, groups = stored.values_of(base, overrides), stored.keys_of(overrides)
    values |= {"run_dir": None, "branch": {"parent": literal(str(parent.run.path))}}
    if "loss" in groups:
        values["loss"] = {}
    for group in groups & {"optimizer", "scheduler", "datamodule"}:
        if getattr(base, group).node:
            del values[group]
    if "datamodule" in groups and not base.datamodule.node:
        for key in (*(declared.name for declared in fields(CorpusConfig)), "mixture", "phases"):
            del values["datamodule"][key]
        values["datamodule"]["order"] = NEWEST_ORDER
    stored.store(values)


def resolve_branch(composed: DictConfig, typed: Typed) -> Config:
    """`composed` has the overrides on the parent's last config, and `typed` gives a `Config`."""
    overrides, first = [*HydraConfig.get().overrides.task], typed(composed, None)
    parent = open_parent(Run(Path(str(first.branch.parent))), overrides)
    check(replace(parent.config, branch=first.branch))
    if not (step := first.branch.step):
        raise InputError(
            f"Give branch.step=N, the last step that the branch shares with {parent.run}, which "
            f"has made {lineage.furthest_step(parent.run)}."
        )

    def applied_to(base: Config, run_dir: str | None) -> Config:
        if base == parent.config:
            return typed(composed, run_dir)
        store_base(parent, base, overrides)
        try:
            return typed(hydra.compose("branch", overrides), run_dir)
        finally:
            store_base(parent, parent.config, overrides)

    base = parent.config_after(step)
    # In the parent's folder, so that a callback's paths do not count as changes.
    on_base, on_last = (applied_to(each, each.run_dir) for each in (base, parent.config))
    changed = _changes(base, on_base, overrides) or _changes(parent.config, on_last, [])
    run = Run(Path(absolute(first.run_dir or str(_place(parent, first, changed)))))
    if run.path != parent.run.path and run.path.is_relative_to(parent.run.path):
        raise InputError(f"run_dir={run} lies inside its parent, which is to stay as it is.")
    if repeats := not (changed or identity.callback_changes(parent.config, on_last)):
        base = parent.config
    if begun := lineage.read(run):  # whose parent may have been made longer since
        _require_same_parent(run, begun, parent)
        base = begun.base
    config = applied_to(base, str(run.path))
    if repeats:  # which takes every change that the parent made later
        changes_at = [stage.last_step or 0 for stage in parent.stages]
        shared = (begun.stages[-1].last_step or 0) if begun else max(changes_at)
        if shared > step and shared in changes_at:
            log.info(
                "%s changed its settings after step %d, so the branch shares all steps to there.",
                parent.run,
                shared,
            )
            config.branch.step = shared
    if problem := branching.obstacle(base, config):
        raise InputError(problem)
    weighted = {found[1] for key in stored.keys_of(overrides) if (found := _WEIGHT.fullmatch(key))}
    config = branching.with_weights_as_a_phase(
        base, branching.with_cooldown(base, config), weighted
    )
    check(config)
    if not begun:
        _require_our_optimizer(base, config)
        check_step(Parent.of(parent.run), config)
    return config


def _changes(base: Config, config: Config, overrides: Sequence[str]) -> identity.Changes:
    """What names a branch. A stated length or weight does, whatever the parent's has become."""
    changed = identity.changes(replace(base, branch=BranchConfig(step=config.branch.step)), config)
    values = identity.result_values(config)
    for key in stored.keys_of(overrides) & values.keys():
        if key in identity.LENGTH_KEYS or _WEIGHT.fullmatch(key):
            changed.setdefault(key, (None, values[key]))
    return dict(sorted(changed.items()))


def _place(parent: Parent, config: Config, changed: identity.Changes) -> Path:
    """Beside its parent, unless another `log_dir` is given."""
    folder = parent.run.path.parent
    if config.log_dir and config.log_dir != parent.config.log_dir:
        folder = Path(config.log_dir, config.experiment_name.removesuffix(".yaml"))
    own = identity.run_name({"branch.step": (None, config.branch.step)} | changed)
    return folder / f"{identity.shortened(parent.run.path.name, 120)}__{own}"


def _require_our_optimizer(base: Config, config: Config) -> None:
    changed = [k for k in identity.changes(base, config) if k.startswith(("optim", "scheduler"))]
    if changed and config.model.node and not config.model.is_transformers:
        from baton.training.classes import is_lightning_module

        if is_lightning_module(config):
            raise InputError(
                f"{'branch.cooldown' if config.branch.cooldown else changed[0]} cannot apply, "
                "since `model` is a LightningModule with its own optimizer and schedule."
            )


def _require_same_parent(run: Run, begun: Lineage, parent: Parent) -> None:
    """Another run may have the same name. This one may have been made longer, or moved its data."""
    thens, nows = (  # a stage of each branch, without its extensions
        [next(alike) for _, alike in groupby(stages, lambda stage: stage.config.branch)]
        for stages in (begun.stages, parent.stages)
    )
    pairs = zip(thens, nows, strict=False)
    for then, stage in [*pairs, (Stage(begun.parent), Stage(parent.config))]:
        changed = identity.changes_to_run(then.config, stage.config)
        words = identity.describe(
            {k: v for k, v in changed.items() if k not in identity.LENGTH_KEYS}
        )
        if words or (then.pin and stage.pin and then.pin != stage.pin):
            raise InputError(
                f"{run} is a branch of another run than {parent.run} is now "
                f"({words or 'their data differs'}). Give another run_dir=, or `baton resume` it."
            )
