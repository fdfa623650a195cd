"""RoPE's settings in a fine-tune or a branch: the user's, over those that the weights came with."""

from dataclasses import fields, replace
from typing import Any

from baton.config.hydra.composition import stated_keys
from baton.config.schema import ModelConfig, RopeScaling
from baton.models.hf.settings import ModelSettings
from baton.runs.checkpoints import Checkpoint


def stated_rope(composed: ModelConfig, base: ModelConfig, context: int) -> dict[str, Any]:
    """Return the RoPE keys of `model` that the user has written, completed from `base`.

    `context` is the length that `base` was trained for.
    """
    stated = stated_keys()
    values: dict[str, Any] = {}
    if "model.rope_theta" in stated:
        values["rope_theta"] = composed.rope_theta
    names = [
        each.name for each in fields(RopeScaling) if f"model.rope_scaling.{each.name}" in stated
    ]
    if names and composed.rope_scaling:
        scaling = base.rope_scaling or RopeScaling(original_context=context)
        changes = {name: getattr(composed.rope_scaling, name) for name in names}
        values["rope_scaling"] = replace(scaling, **changes)
    elif "model.rope_scaling" in stated:
        values["rope_scaling"] = composed.rope_scaling
    return values


def full_context(checkpoint: Checkpoint | None, seq_len: int) -> int:
    """Return the longest context that a model has been trained for, by this run or by its base."""
    base = ModelSettings.of_base(checkpoint) if checkpoint else None
    return max(seq_len, base.context if base else 0)
