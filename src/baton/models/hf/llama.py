"""Translates the GPT's config and parameter names to and from those of Llama and Qwen3.

These are the two families of `transformers` that the GPT reproduces exactly. This module imports no
torch, so that a model can be checked before a job is submitted.
"""

import re
from typing import Any

from baton.config.schema import ModelConfig, RopeScaling
from baton.errors import InputError

ARCHITECTURES = {"llama": "LlamaForCausalLM", "qwen3": "Qwen3ForCausalLM"}

# The values that `transformers` assumes for keys that a config.json leaves out.
DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "qwen3": {"max_position_embeddings": 32768, "head_dim": 128, "num_key_value_heads": 32},
}

# Options that the GPT does not have, each with the value that turns it off.
FIXED_OPTIONS = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "attention_dropout": 0.0,
    "use_sliding_window": False,
    "rope_interleaved": False,
    "partial_rotary_factor": 1.0,
    "is_causal": True,
    "quantization_config": None,
    "auto_map": None,  # A model with this key brings its own code.
}

# Each size in Baton's `ModelConfig`, with its key in config.json.
SIZES = {
    "vocab_size": "vocab_size",
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "mlp_dim": "intermediate_size",
}

# The keys of each kind of RoPE scaling besides its factor. Baton's have the same names.
ROPE_KEYS = {
    "linear": (),
    "llama3": ("low_freq_factor", "high_freq_factor"),
    "yarn": ("beta_fast", "beta_slow", "attention_factor"),
}
ORIGINAL_CONTEXT = "original_max_position_embeddings"

# The GPT's modules, with their names in `transformers`. All but three belong to a block.
PARAMETERS = {
    "embedding": "model.embed_tokens",
    "head": "lm_head",
    "norm": "model.norm",
    "attention_norm": "input_layernorm",
    "attention.q": "self_attn.q_proj",
    "attention.k": "self_attn.k_proj",
    "attention.v": "self_attn.v_proj",
    "attention.out": "self_attn.o_proj",
    "attention.q_norm": "self_attn.q_norm",
    "attention.k_norm": "self_attn.k_norm",
    "mlp_norm": "post_attention_layernorm",
    "mlp.gate": "mlp.gate_proj",
    "mlp.up": "mlp.up_proj",
    "mlp.out": "mlp.down_proj",
}


class UnsupportedModel(InputError):
    """A valid model that the GPT cannot reproduce exactly. `transformers` may still run it."""

    def __init__(self, name: str, feature: str) -> None:
        super().__init__(
            f"{name} has {feature}, which Baton cannot reproduce exactly. It loads plain Llama and "
            "Qwen3 models from safetensors; model=transformers trains other causal models, and "
            "`baton eval` scores them."
        )


def parameter_name(ours: str) -> str:
    """Return the name that `transformers` gives to the GPT's parameter `ours`."""
    module = ours.removesuffix(".weight")
    in_block = re.fullmatch(r"blocks\.(\d+)\.(.+)", module)
    if in_block:
        layer, part = in_block.groups()
        return f"model.layers.{layer}.{PARAMETERS[part]}.weight"
    return f"{PARAMETERS[module]}.weight"


def has_counterpart(ours: str) -> bool:
    """Return whether `transformers` has the parameter `ours`. It lacks those of users' parts."""
    module = re.sub(r"^blocks\.\d+\.", "", ours).removesuffix(".weight")
    return module in PARAMETERS


def read_config(name: str, theirs: dict[str, Any]) -> tuple[ModelConfig, int]:
    """Return the GPT's config and the context length that the config.json `theirs` describes.

    Raises `UnsupportedModel` if the GPT cannot reproduce the model, and `InputError` if the file is
    faulty. `name` is the model's name, for those messages.
    """
    family = str(theirs.get("model_type"))
    if family not in ARCHITECTURES:
        raise UnsupportedModel(name, f"model_type={family}")
    theirs = DEFAULTS[family] | theirs
    try:
        # Version 5 keeps RoPE's settings in `rope_parameters`. Version 4 has the scaling in
        # `rope_scaling` and the rest at the top level. Version 5 reads both, in this order.
        rope = theirs.get("rope_scaling") or theirs.get("rope_parameters") or {}
        _refuse_options(name, theirs | rope)
        if not theirs.get("num_key_value_heads"):
            theirs["num_key_value_heads"] = theirs["num_attention_heads"]
        if not theirs.get("head_dim"):
            theirs["head_dim"] = theirs["hidden_size"] // theirs["num_attention_heads"]
        for key in (*SIZES.values(), "max_position_embeddings"):
            if not isinstance(theirs[key], int) or theirs[key] < 1:
                raise ValueError(f"{key} is {theirs[key]!r}")
        context = theirs["max_position_embeddings"]
        config = ModelConfig(
            **{ours: theirs[key] for ours, key in SIZES.items()},
            tie_embeddings=bool(theirs.get("tie_word_embeddings")),
            qk_norm=family == "qwen3",
            rope_theta=float((theirs | rope).get("rope_theta", 10_000)),
            rope_scaling=_read_rope_scaling(name, rope, context),
            norm_eps=float(theirs.get("rms_norm_eps", 1e-6)),
        )
    except KeyError as error:
        raise InputError(f"The config.json of {name} lacks {error}.") from error
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise InputError(f"The config.json of {name} has a wrong value: {error}.") from error
    return config, context


def _refuse_options(name: str, theirs: dict[str, Any]) -> None:
    for option, off in FIXED_OPTIONS.items():
        if theirs.get(option) not in (None, off):
            raise UnsupportedModel(name, f"{option}={theirs[option]}")
    for layer_type in theirs.get("layer_types") or []:
        if layer_type != "full_attention":
            raise UnsupportedModel(name, f"layer_types={layer_type}")
    expected = ARCHITECTURES[theirs["model_type"]]
    for architecture in theirs.get("architectures") or []:
        if architecture.lower() != expected.lower():  # Early models write "LLaMA".
            raise UnsupportedModel(name, f"architectures={architecture}")


def _read_rope_scaling(name: str, rope: dict[str, Any], context: int) -> RopeScaling | None:
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return None
    if kind not in ROPE_KEYS:
        raise UnsupportedModel(name, f"rope_type={kind}")
    for option, off in (("mscale", None), ("truncate", True)):  # variants of YaRN
        if rope.get(option, off) != off:
            raise UnsupportedModel(name, f"{option}={rope[option]}")
    if kind == "llama3":
        values = {key: float(rope[key]) for key in ROPE_KEYS[kind]}
    else:
        values = {key: float(rope[key]) for key in ROPE_KEYS[kind] if rope.get(key)}
    original = int(rope.get(ORIGINAL_CONTEXT, context))
    return RopeScaling(float(rope["factor"]), original_context=original, type=kind, **values)


def write_config(config: ModelConfig, context: int) -> dict[str, Any]:
    """Return the keys of a config.json that describe the GPT, as `transformers` 4 and 5 read them.

    The family is Qwen3 if the GPT has `qk_norm`, and otherwise Llama.
    """
    family = "qwen3" if config.qk_norm else "llama"
    if family == "llama" and config.dim % config.n_heads:
        raise InputError(
            f"transformers' Llama needs model.dim ({config.dim}) to be a multiple of "
            f"model.n_heads ({config.n_heads}), so this model cannot be exported."
        )
    return {
        "architectures": [ARCHITECTURES[family]],
        "model_type": family,
        **{key: getattr(config, ours) for ours, key in SIZES.items()},
        "head_dim": config.head_width,
        "hidden_act": "silu",
        "max_position_embeddings": context,
        "rms_norm_eps": config.norm_eps,
        "rope_theta": config.rope_theta,
        "rope_scaling": write_rope_scaling(config.rope_scaling),
        "tie_word_embeddings": config.tie_embeddings,
    }


def write_rope_scaling(scaling: RopeScaling | None) -> dict[str, Any] | None:
    if scaling is None:
        return None
    written: dict[str, Any] = {"rope_type": scaling.type, "factor": scaling.factor}
    written |= {key: getattr(scaling, key) for key in ROPE_KEYS[scaling.type]}
    if scaling.type != "linear":
        written[ORIGINAL_CONTEXT] = scaling.original_context
    return {key: value for key, value in written.items() if value is not None}
