"""`model=transformers`: any causal model of that library, as a network from tokens to logits."""

import copy
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

from baton.errors import InputError
from baton.models.hf.files import ModelFiles


class CausalModel(nn.Module):
    def __init__(
        self,
        name: str | None,
        tokenizer_size: int,
        seq_len: int,
        pretrained: bool = False,
        **changes: Any,
    ) -> None:
        """`changes` replace keys of its config, or like `attn_implementation` choose a kernel."""
        super().__init__()
        if not name:
            raise InputError("model=transformers needs model.name=ID_OR_FOLDER, or init_from=.")
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        options = {k: changes.pop(k) for k in list(changes) if k.endswith("_implementation")}
        config = _read_config(name, changes)
        _check_sizes(name, config.get_text_config(), tokenizer_size, seq_len)
        options |= {"dtype": torch.float32, "trust_remote_code": False}
        self.model: Any
        if pretrained:
            options["use_kernels"] = False  # or a GPU run fetches code from the Hub as it trains
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                name, config=config, output_loading_info=True, use_safetensors=True, **options
            )
            self.model, report = loaded
            if missing := sorted(report["missing_keys"]):
                raise InputError(f"The weights of {name} lack {missing[0]}.")
        else:
            self.model = AutoModelForCausalLM.from_config(config, **options)
        if self.model.device.type != "meta" and _sees_later_tokens(self.model.eval()):
            raise InputError(f"model.name={name} sees later tokens, so it would learn nothing.")
        self.train()
        self._has_router = hasattr(config.get_text_config(), "output_router_logits")

    def forward(
        self, tokens: Tensor, positions: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The logits, and in training a mixture of experts' weighted balancing loss."""
        options: dict[str, Any] = {"use_cache": False}
        if positions is not None:  # with no cache, the library masks wherever these restart
            options["position_ids"] = positions
        if not (self._has_router and self.training):
            return self.model(tokens, **options).logits, None
        # Each family weights that loss by a key of its own, as it adds it to the one made here.
        made: list[Tensor] = []

        def no_loss(*args: Any, **kwargs: Any) -> Tensor:
            made.append(torch.zeros((), device=tokens.device))
            return made[0].clone()

        self.model.loss_function = no_loss
        output = self.model(tokens, labels=tokens, output_router_logits=True, **options)
        del self.model._loss_function
        if not made:
            raise InputError(f"{type(self.model).__name__} does not give its balancing loss apart.")
        return output.logits, output.loss

    def describe(self, folder: Path) -> None:
        """What a checkpoint needs to build this again with no network."""
        self.model.config.save_pretrained(folder)


def _read_config(name: str, changes: dict[str, Any]) -> Any:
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
    """`stored` is the file's part, from which the library derives whatever it leaves out."""
    stored, changes = dict(stored or {}), dict(changes)
    if rope := getattr(config, "rope_parameters", None):  # older files have these two in its place
        stored = {k: v for k, v in stored.items() if k not in ("rope_theta", "rope_scaling")}
        theta = {"rope_theta": changes.pop("rope_theta")} if "rope_theta" in changes else {}
        asked = (changes.pop(name, None) or {} for name in ("rope_scaling", "rope_parameters"))
        stored["rope_parameters"] = rope | next(asked) | next(asked) | theta
    for name, value in changes.items():
        if not hasattr(config, name):
            raise InputError(f"{key}.{name} is not a key of {type(config).__name__}.")
        name, now = config.attribute_map.get(name, name), getattr(config, name)
        if isinstance(value, dict) and isinstance(now, transformers.PreTrainedConfig):
            value = _changed(stored.get(name), now, value, f"{key}.{name}")
        elif isinstance(value, dict) and isinstance(now, dict):
            value = now | value
        stored[name] = float(value) if (type(now), type(value)) == (float, int) else value
    if "num_hidden_layers" in changes and "layer_types" in stored.keys() - changes.keys():
        kinds = cycle(config.layer_types)
        stored["layer_types"] = [next(kinds) for _ in range(changes["num_hidden_layers"])]
    return stored


@torch.no_grad()
def _sees_later_tokens(model: Any) -> bool:
    tokens = torch.tensor([[5, 6, 7, 8], [5, 6, 7, 9]])
    first, second = (model(row[None], use_cache=False).logits[0, :-1] for row in tokens)
    return bool((first - second).abs().max() > 1e-4 * first.abs().max())


def _check_sizes(name: str, config: Any, tokenizer_size: int, seq_len: int) -> None:
    if config.vocab_size < tokenizer_size:
        raise InputError(
            f"model.name={name} has {config.vocab_size:,} tokens, and datamodule.tokenizer has "
            f"{tokenizer_size:,}. Choose its own tokenizer, or add +model.vocab_size=."
        )
    if seq_len > (context := getattr(config, "max_position_embeddings", None) or seq_len) > 0:
        raise InputError(
            f"datamodule.seq_len, which is {seq_len}, must be at most {context} for {name}."
        )
