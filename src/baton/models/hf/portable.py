"""Spells an export's config.json so that every program that loads it builds the same network.

`transformers` 5 renamed several keys. Version 4 ignores the new names without a word and takes its
defaults instead, and so do the releases of vLLM and of llama.cpp's converter that are built on it.
Version 5 still reads the old names, so an export states both.
"""

import logging
from typing import Any

log = logging.getLogger(__name__)

Json = dict[str, Any]

# By family: version 5's name of a key, and the name that version 4 or llama.cpp reads.
_OLD_NAMES = {
    "gpt2": {"n_positions": "n_ctx"},
    "qwen3_moe": {"num_local_experts": "num_experts"},
    "gpt_neox": {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"},
    "gpt_neox_japanese": {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"},
}

# Families with one RoPE for full attention and another for sliding windows, each with version 4's
# keys for those two thetas.
_THETA_KEYS = {
    "gemma3_text": ("rope_theta", "rope_local_base_freq"),
    "gemma3n_text": ("rope_theta", "rope_local_base_freq"),
    "olmo3": ("rope_theta", "rope_theta"),
}

# In these families version 4 counts the keys of `rope_scaling`, and knows `rope_type` as `type`.
_STRICT_ABOUT_SCALING = ("olmo", "olmo2", "phi3")

# Hybrids of Mamba and attention, each with the key that lists its layers.
_LAYER_LISTS = {
    "granitemoehybrid": "layer_types",
    "zamba": "layers_block_type",
    "zamba2": "layers_block_type",
}
_OLD_LAYER_NAMES = {"linear_attention": "mamba", "full_attention": "attention"}


def portable_config(config: Json) -> Json:
    """Return the content of a config.json, with its settings also under their older names."""
    config = {key: _portable_value(value) for key, value in config.items()}
    family = str(config.get("model_type"))

    if family in _THETA_KEYS:
        config |= _rope_by_layer_type(family, config)
    else:
        config |= _rope_of_all_layers(family, config)

    for new_name, old_name in _OLD_NAMES.get(family, {}).items():
        if new_name in config:
            config[old_name] = config[new_name]
    if config.get("dtype"):
        config["torch_dtype"] = config["dtype"]

    layers_key = _LAYER_LISTS.get(family)
    if layers_key and config.get(layers_key):
        config[layers_key] = [_OLD_LAYER_NAMES.get(kind, kind) for kind in config[layers_key]]

    # Only eager attention applies the soft cap. Version 5 chooses it, and version 4 must be told.
    if family in ("gemma2", "vaultgemma") and config.get("attn_logit_softcapping"):
        config["_attn_implementation"] = "eager"

    # In a model of text and images, version 4 looks for this key in the text's config.
    if config.get("text_config") and "tie_word_embeddings" in config:
        config["text_config"]["tie_word_embeddings"] = config["tie_word_embeddings"]
    return config


def _portable_value(value: Any) -> Any:
    if isinstance(value, list):
        return [_portable_value(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"__float__"}:  # Version 5 writes infinity as {"__float__": "Infinity"}.
        return float(value["__float__"])
    if "model_type" in value:  # The config of a part, such as `text_config`.
        return portable_config(value)
    return value


def _rope_of_all_layers(family: str, config: Json) -> Json:
    """Return version 4's keys for a RoPE that all layers share."""
    # Where a config has both keys, version 5 reads `rope_scaling`.
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    is_by_layer_type = any(isinstance(value, dict) for value in rope.values())
    if not rope or is_by_layer_type:  # Version 4 has no keys for the second case.
        return {}
    old_keys = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    return old_keys | {"rope_scaling": _scaling(family, rope)}


def _rope_by_layer_type(family: str, config: Json) -> Json:
    """Return version 4's keys for a family whose sliding windows have a RoPE of their own."""
    full = config["rope_parameters"]["full_attention"]
    sliding = config["rope_parameters"]["sliding_attention"]
    full_key, sliding_key = _THETA_KEYS[family]
    old_keys = {sliding_key: sliding["rope_theta"]} | {full_key: full["rope_theta"]}
    if old_keys[sliding_key] != sliding["rope_theta"] or _scaling(family, sliding):
        log.warning(
            "transformers 4 has no keys for this model's rope_parameters.sliding_attention, and "
            "would give other results. Load the export with transformers 5."
        )
    return old_keys | {"rope_scaling": _scaling(family, full)}


def _scaling(family: str, rope: Json) -> Json | None:
    """Return the part of `rope` that version 4 calls `rope_scaling`, or None if it is unscaled."""
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    scaling = _without(rope, "rope_theta", "partial_rotary_factor")
    if rope_type == "default" and not _without(scaling, "rope_type", "type"):
        return None
    if family == "phi3":  # It has this key at the top level, where both versions look first.
        scaling = _without(scaling, "original_max_position_embeddings")
    if family in _STRICT_ABOUT_SCALING:
        scaling = _without(scaling, "rope_type") | {"type": rope_type}
    return scaling


def _without(content: Json, *keys: str) -> Json:
    return {key: value for key, value in content.items() if key not in keys}
