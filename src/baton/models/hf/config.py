"""The config of a model of `transformers`: reading it, changing its keys, and checking it."""

import copy
from itertools import cycle
from typing import Any

import transformers
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING

from baton.config.schema import RopeScaling
from baton.errors import InputError
from baton.models.hf.files import ModelFiles
from baton.models.hf.llama import ORIGINAL_CONTEXT, ROPE_KEYS, write_rope_scaling


def read_config(name: str, changes: dict[str, Any]) -> Any:
    """Return the config of a Hub id or a folder, with `changes` in place of its keys."""
    # A kernel's name may be a repository on the Hub, whose code would then run.
    stored = {k: v for k, v in ModelFiles(name).config.items() if "_implementation" not in k}
    family = str(stored.get("model_type"))
    if family not in CONFIG_MAPPING or CONFIG_MAPPING[family] not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise InputError(f"model.name={name} is a `{family}`: no causal model of transformers.")
    if stored.get("quantization_config"):
        raise InputError(f"model.name={name} is quantised, and so cannot be trained.")
    config = CONFIG_MAPPING[family].from_dict(copy.deepcopy(stored))
    if changes:
        config = CONFIG_MAPPING[family].from_dict(_changed(stored, config, changes, "model"))
    if getattr(config, "is_decoder", True) is False and hasattr(config, "type_vocab_size"):
        raise InputError(f"model.name={name} sees later tokens. Add +model.is_decoder=true.")
    return config


def _changed(
    stored: dict[str, Any] | None, config: Any, changes: dict[str, Any], key: str
) -> dict[str, Any]:
    """Apply `changes` to the file's own keys, from which the library derives all the others."""
    stored, changes = dict(stored or {}), dict(changes)
    rope = getattr(config, "rope_parameters", None)
    if rope:  # older files have `rope_theta` and `rope_scaling` in its place
        stored.pop("rope_theta", None)
        stored.pop("rope_scaling", None)
        for name in ("rope_scaling", "rope_parameters"):
            rope = _rescaled(rope, changes.pop(name, None) or {}, config)
        if "rope_theta" in changes:
            rope = rope | {"rope_theta": changes.pop("rope_theta")}
        stored["rope_parameters"] = rope
    for name, value in changes.items():
        if not hasattr(config, name):
            raise InputError(f"{key}.{name} is not a key of {type(config).__name__}.")
        present = getattr(config, name)
        name = config.attribute_map.get(name, name)
        for alias, meant in config.attribute_map.items():
            if meant == name:  # the file's other spelling would win over the change
                stored.pop(alias, None)
        if isinstance(value, dict) and isinstance(present, transformers.PreTrainedConfig):
            value = _changed(stored.get(name), present, value, f"{key}.{name}")
        elif isinstance(value, dict) and isinstance(present, dict):
            value = present | value
        elif type(present) is float and type(value) is int:
            value = float(value)
        stored[name] = value
    if "num_hidden_layers" in changes and "layer_types" in stored.keys() - changes.keys():
        kinds = cycle(config.layer_types)
        stored["layer_types"] = [next(kinds) for _ in range(changes["num_hidden_layers"])]
    return stored


def _rescaled(rope: dict[str, Any], changes: dict[str, Any], config: Any) -> dict[str, Any]:
    """Change RoPE's scaling, by the library's names for its keys or by those of Baton's GPT."""
    names = {"type": "rope_type", "original_context": ORIGINAL_CONTEXT}
    changes = {names.get(key, key): value for key, value in changes.items()}
    kind = changes.get("rope_type", rope.get("rope_type"))
    if kind == "default" and "factor" in changes and "rope_type" not in changes:
        kind = RopeScaling.type
    if kind not in ROPE_KEYS or kind == rope.get("rope_type"):
        return rope | changes
    original = rope.get(ORIGINAL_CONTEXT) or config.max_position_embeddings
    defaults = write_rope_scaling(RopeScaling(type=kind, original_context=original)) or {}
    unscaled = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    return unscaled | defaults | changes


def check_sizes(name: str, config: Any, tokenizer_size: int, seq_len: int) -> None:
    """Refuse a tokenizer or a sequence length that the model has no room for. RoPE makes room."""
    if config.vocab_size < tokenizer_size:
        raise InputError(
            f"model.name={name} has {config.vocab_size:,} tokens, and datamodule.tokenizer has "
            f"{tokenizer_size:,}. Choose its own tokenizer, or add +model.vocab_size=."
        )
    context = getattr(config, "max_position_embeddings", None) or 0
    kind = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
    if kind in ("default", *ROPE_KEYS):  # these rotations do not depend on the stated length
        config.max_position_embeddings = max(context, seq_len)
    elif 0 < context < seq_len:
        raise InputError(
            f"datamodule.seq_len, which is {seq_len}, must be at most {context} for {name}."
        )
