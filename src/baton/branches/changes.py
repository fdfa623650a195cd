"""What a branch's config may change of its parent's, and what follows from the changes."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from baton.config import identity
from baton.config.schema import Config, Phase, SchedulerConfig
from baton.errors import InputError

KEYS_OF_A_COOLDOWN = ("scheduler.", *identity.LENGTH_KEYS)
_CAN_CHANGE = re.compile(
    r"(branch|callbacks|datamodule|loss|optimizer|scheduler)\..*|model\.dropout"
    r"|trainer\.(max_steps|max_epochs|precision|gradient_clip_val)"
)
_REASONS = {
    r"model\..*": "the weights are the parent's",
    r"optimizer\.(name|_target_)": "another optimizer could not use this one's state",
    r"datamodule\.tokenizer": "the weights have learnt the parent's tokens",
    "seed": "it has set the weights and the order of the data. branch.skip_batches gives others",
    "init_from": "the weights are the parent's",
}
# The keys of `trainer` that say where a step runs, and for how long an attempt may.
_PLACEMENT = (
    *("accelerator", "devices", "num_nodes", "strategy", "compile", "activation_checkpointing"),
    *("deterministic", "max_time", "watchdog_minutes", "rendezvous_minutes"),
)


def differences(old: Config, new: Config) -> identity.Changes:
    """With the paths, which in a branch may lead to other text."""
    known = identity.changes_to_run(old, new).keys() | identity.movable_paths(new).keys()
    return {name: pair for name, pair in identity.changes(old, new).items() if name in known}


def obstacle(old: Config, new: Config) -> str | None:
    """Why `new` cannot take over from `old` in mid-run, if it cannot."""
    has_own_data = old.datamodule.node or new.datamodule.node
    if has_own_data and new.branch.skip_batches:
        return "branch.skip_batches needs Baton's datamodule, which knows where each batch lies."
    for name, change in identity.changes_to_run(old, new).items():
        reason = next((why for keys, why in _REASONS.items() if re.fullmatch(keys, name)), None)
        if name == "model.dropout" and not old.model.node:
            continue
        if _regroups(name, change) and not new.optimizer.node:
            reason = "the optimizer's groups of parameters are the parent's"
        if has_own_data and name.startswith("datamodule."):
            reason = "only Baton's datamodule can carry its place in the data over"
        if reason or not _CAN_CHANGE.fullmatch(name):
            what = identity.describe({name: change})
            return f"A branch cannot change {what}, since {reason or 'it sets what a step is'}."
    return None


def _regroups(name: str, change: tuple[Any, Any]) -> bool:
    is_own_rate = name in ("optimizer.embedding_lr", "optimizer.head_lr")
    return name == "optimizer.split_heads" or (is_own_rate and None in change)


def with_cooldown(base: Config, config: Config) -> Config:
    """`branch.cooldown`, spelt out as a schedule and a length."""
    step, share = config.branch.step, config.branch.cooldown
    if not (step and share):
        return config
    if stated := [k for k in identity.changes(base, config) if k.startswith(KEYS_OF_A_COOLDOWN)]:
        raise InputError(
            f"branch.cooldown sets the schedule and the length. Leave out {stated[0]}."
        )
    steps = max(1, round(share * step))
    schedule = SchedulerConfig("wsd", 0, min_lr_ratio=0.0, decay_fraction=steps / (step + steps))
    trainer = replace(config.trainer, max_steps=step + steps, max_epochs=None)
    return replace(config, scheduler=schedule, trainer=trainer)


def with_weights_as_a_phase(base: Config, config: Config, stated: set[str]) -> Config:
    """The first weights also weigh `val/loss`, which is to stay comparable with the parent's."""
    old, new, first = base.datamodule, config.datamodule, (config.branch.step or 0) + 1
    before = {
        name: old.mixture[name].weight if name in old.mixture else 0.0 for name in new.mixture
    }
    if not any(before.values()):  # there is no mixture, or nothing is left of the parent's
        return config
    changed = {
        name: source.weight
        for name, source in new.mixture.items()
        if name in stated or source.weight != before[name]
    }
    removed = old.mixture.keys() - new.mixture.keys()
    phases = {1: before} | {
        phase.from_step: {name: w for name, w in phase.weights.items() if name not in removed}
        for phase in new.phases
    }
    in_force = phases[max(step for step in phases if step <= first)]
    if any(in_force.get(name, 0) != weight for name, weight in changed.items()):
        phases[first] = in_force | changed
    for phase in new.phases:
        if phase.from_step > first and phase in old.phases:  # or it would undo the change
            phases[phase.from_step] |= changed
    sources = {name: replace(each, weight=before[name]) for name, each in new.mixture.items()}
    listed = [Phase(step, weights) for step, weights in sorted(phases.items()) if step > 1]
    return replace(config, datamodule=replace(new, mixture=sources, phases=listed))


def replaying(earlier: Config, own: Config) -> Config:
    """An ancestor's config, to be run in the folder and on the devices of the branch `own`."""
    data, theirs = own.datamodule, earlier.datamodule
    is_same_batch = (theirs.batch_size, theirs.seq_len) == (data.batch_size, data.seq_len)
    rows = (data if is_same_batch else theirs).micro_batch_size
    data = replace(theirs, cache_dir=data.cache_dir, retry_minutes=data.retry_minutes)
    callbacks = moved(earlier.callbacks, str(earlier.run_dir), str(own.run_dir))
    return replace(
        earlier,
        **{key: getattr(own, key) for key in ("log_dir", "run_dir", "checkpoint", "requeue")},
        logger=own.logger,
        callbacks=callbacks | {k: v for k, v in own.callbacks.items() if k == "hpc_checkpoint"},
        datamodule=replace(data, micro_batch_size=rows),
        trainer=replace(earlier.trainer, **{key: getattr(own.trainer, key) for key in _PLACEMENT}),
    )


def moved(node: Any, old: str, new: str) -> Any:
    """Paths in the folder `old`, where `${run_dir}` once led, become paths in `new`."""
    if isinstance(node, dict):
        return {name: moved(item, old, new) for name, item in node.items()}
    if isinstance(node, str) and Path(node).is_relative_to(old):
        return new + node.removeprefix(old)
    return node
