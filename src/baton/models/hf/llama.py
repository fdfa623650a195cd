"""Our config and parameter names, to and from those of `transformers`. Imports no torch."""

import re
from typing import Any

from baton.config.schema import ModelConfig, RopeScaling
from baton.errors import InputError

ARCHITECTURES = {"llama": "LlamaForCausalLM", "qwen3": "Qwen3ForCausalLM"}

# What `transformers` assumes when config.json is silent.
DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "qwen3": {"max_position_embeddings": 32768, "head_dim": 128, "num_key_value_heads": 32},
}

# Options that our network does not have, each with the value that turns it off.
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
    "auto_map": None,  # the model brings its own code
}

SIZES = {
    "vocab_size": "vocab_size",
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "mlp_dim": "intermediate_size",
}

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
    """A sound model that our network cannot reproduce exactly. It can still be a baseline."""

    def __init__(self, name: str, feature: str) -> None:
        super().__init__(
            f"{name} has {feature}, which Baton cannot reproduce exactly. It loads plain Llama and "
            "Qwen3 models from safetensors; model=transformers trains other causal models, and "
            "`baton eval` scores them."
        )


def cannot_export(what: str) -> InputError:
    return InputError(
        f"{what} cannot be exported: no family of transformers has it, and another network would "
        "give other results. `baton generate`, `baton eval` and api.load take it, with trust_code."
    )


def parameter_name(ours: str) -> str:
    """What `transformers` calls one of `GPT`'s parameters."""
    ours = ours.removesuffix(".weight")
    if match := re.fullmatch(r"blocks\.(\d+)\.(.+)", ours):
        return f"model.layers.{match[1]}.{PARAMETERS[match[2]]}.weight"
    return f"{PARAMETERS[ours]}.weight"


def has_counterpart(ours: str) -> bool:
    return re.sub(r"^blocks\.\d+\.|\.weight$", "", ours) in PARAMETERS


def read_config(name: str, theirs: dict[str, Any]) -> tuple[ModelConfig, int]:
    """The shape and the context length that the config.json of the model `name` describes."""
    family = str(theirs.get("model_type"))
    if family not in ARCHITECTURES:
        raise UnsupportedModel(name, f"model_type={family}")
    theirs = DEFAULTS[family] | theirs
    try:
        rope = theirs.get("rope_scaling") or theirs.get("rope_parameters") or {}
        _refuse_options(name, theirs | rope)
        theirs["num_key_value_heads"] = (
            theirs.get("num_key_value_heads") or theirs["num_attention_heads"]
        )
        theirs["head_dim"] = (
            theirs.get("head_dim") or theirs["hidden_size"] // theirs["num_attention_heads"]
        )
        for key in (*SIZES.values(), "max_position_embeddings"):
            if not isinstance(theirs[key], int) or theirs[key] < 1:
                raise ValueError(f"{key} is {theirs[key]!r}")
        config = ModelConfig(
            **{ours: theirs[key] for ours, key in SIZES.items()},
            tie_embeddings=bool(theirs.get("tie_word_embeddings")),
            qk_norm=family == "qwen3",
            rope_theta=float((theirs | rope).get("rope_theta", 10_000)),
            rope_scaling=_read_rope_scaling(name, rope, theirs["max_position_embeddings"]),
            norm_eps=float(theirs.get("rms_norm_eps", 1e-6)),
        )
    except KeyError as error:
        raise InputError(f"The config.json of {name} lacks {error}.") from error
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise InputError(f"The config.json of {name} has a wrong value: {error}.") from error
    return config, theirs["max_position_embeddings"]


def _refuse_options(name: str, theirs: dict[str, Any]) -> None:
    for option, off in FIXED_OPTIONS.items():
        if theirs.get(option) not in (None, off):
            raise UnsupportedModel(name, f"{option}={theirs[option]}")
    for option, only in (
        ("layer_types", "full_attention"),
        ("architectures", ARCHITECTURES[theirs["model_type"]]),
    ):
        for value in theirs.get(option) or []:
            if value.lower() != only.lower():  # early models say "LLaMA"
                raise UnsupportedModel(name, f"{option}={value}")


def _read_rope_scaling(name: str, rope: dict[str, Any], context: int) -> RopeScaling | None:
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return None
    if kind != "llama3":
        raise UnsupportedModel(name, f"rope_type={kind}")
    return RopeScaling(
        factor=float(rope["factor"]),
        low_freq_factor=float(rope["low_freq_factor"]),
        high_freq_factor=float(rope["high_freq_factor"]),
        original_context=int(rope.get("original_max_position_embeddings", context)),
    )


def write_config(config: ModelConfig, context: int) -> dict[str, Any]:
    """The shape's part of a config.json, in the spelling that both `transformers` 4 and 5 read."""
    family = "qwen3" if config.qk_norm else "llama"
    if family == "llama" and config.dim % config.n_heads:
        raise InputError(
            f"transformers' Llama needs model.dim ({config.dim}) to be a multiple of "
            f"model.n_heads ({config.n_heads}), so this model cannot be exported."
        )
    scaling = config.rope_scaling
    return {
        "architectures": [ARCHITECTURES[family]],
        "model_type": family,
        **{key: getattr(config, ours) for ours, key in SIZES.items()},
        "head_dim": config.head_width,
        "hidden_act": "silu",
        "max_position_embeddings": context,
        "rms_norm_eps": config.norm_eps,
        "rope_theta": config.rope_theta,
        "rope_scaling": scaling
        and {
            "rope_type": "llama3",
            "factor": scaling.factor,
            "low_freq_factor": scaling.low_freq_factor,
            "high_freq_factor": scaling.high_freq_factor,
            "original_max_position_embeddings": scaling.original_context,
        },
        "tie_word_embeddings": config.tie_embeddings,
    }
