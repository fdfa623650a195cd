"""Configs that an earlier release stored, brought up to date as they are read."""

from typing import Any

from baton.config.identity import Changes
from baton.config.parse import own_nodes
from baton.config.schema import Config
from baton.config.secrets import hide_typed_secrets

# Each `_target_` that a stored config may hold, and where that class is now. Add a line here
# before you move a class that a config can name.
MOVED_TARGETS = {
    "baton.training.task_scores.TaskScores": "baton.training.callbacks.task_scores.TaskScores",
    "baton.resilience.environment.RequeueEnvironment": (
        "baton.engine.environment.RequeueEnvironment"
    ),
    "baton.resilience.hpc_checkpoint.HpcCheckpoint": (
        "baton.engine.checkpoint.hpc_checkpoint.HpcCheckpoint"
    ),
    "baton.resilience.logs.RunTensorBoard": "baton.engine.logs.RunTensorBoard",
}


def upgrade(config: Config, *, has_trained: bool = True) -> Config:
    """Change a stored config in place to today's spelling of the same run, and return it.

    Until a run has trained, its data order is not yet chosen.
    """
    for node in own_nodes(config).values():
        _move_targets(node)
    _move_targets(config.trainer.more)
    hide_typed_secrets(config, keeps_newer=True)  # which earlier releases stored as they were
    data = config.datamodule
    if has_trained and data.order is None and not data.node:
        data.order = 1  # release 1 had no other order, and so no key for it
    return config


def as_first_spelt(changed: Changes) -> Changes:
    """Give each moved class its first path back, so that a run's name outlives the move."""
    first_paths = {new: old for old, new in MOVED_TARGETS.items()}
    spelt = dict(changed)
    for key, (before, after) in changed.items():
        if key.endswith("._target_"):
            spelt[key] = before, first_paths.get(after, after)
    return spelt


def _move_targets(node: Any) -> None:
    if isinstance(node, list):
        for item in node:
            _move_targets(item)
    elif isinstance(node, dict):
        if str(node.get("_target_")) in MOVED_TARGETS:
            node["_target_"] = MOVED_TARGETS[node["_target_"]]
        _move_targets(list(node.values()))
