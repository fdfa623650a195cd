"""Writes the configs and the weights of a Hugging Face model folder."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from baton.models.gpt import GPT
from baton.models.hf.files import CONFIG, GENERATION_CONFIG, WEIGHTS, read_json
from baton.models.hf.llama import cannot_export, parameter_name, write_config
from baton.models.hf.settings import ModelSettings
from baton.models.hf.weights import real_shape


def write_model(
    folder: Path, model: nn.Module, settings: ModelSettings, untouched: Sequence[Path] = ()
) -> str:
    """Returns the name of its family.

    `untouched` are the files that a GPT was read from, if their tensors are to stay as they are.
    """
    try:
        if type(model) is GPT and model.config.is_stock:
            family = _write_gpt(folder, model, settings, untouched)
        else:
            family = _write_theirs(folder, model, settings)
    except SafetensorError as error:  # how it reports a full disk
        raise OSError(error) from error
    for path in folder.glob("*.safetensors"):
        shutil.copymode(folder / CONFIG, path)  # safetensors ignores the umask
    return family


def _write_gpt(folder: Path, model: GPT, settings: ModelSettings, untouched: Sequence[Path]) -> str:
    ids = {key: settings.generation.get(key) for key in ("bos_token_id", "eos_token_id")}
    config = settings.config or write_config(model.config, settings.context) | ids
    tensors: dict[str, Tensor]
    if untouched:
        tensors = {name: value for path in untouched for name, value in load_file(path).items()}
    else:
        tensors = {
            parameter_name(name): tensor[: real_shape(model, name)[0]].cpu()
            for name, tensor in model.state_dict().items()
        }
        keys = config.keys() & {"dtype", "torch_dtype"} or {"torch_dtype"}
        config = config | dict.fromkeys(keys, str(model.embedding.dtype).removeprefix("torch."))
    _write_json(folder / CONFIG, config)
    _write_json(folder / GENERATION_CONFIG, settings.generation)
    save_file(tensors, folder / WEIGHTS, metadata={"format": "pt"})
    return "Qwen3" if model.config.qk_norm else "Llama"


def _write_theirs(folder: Path, model: nn.Module, settings: ModelSettings) -> str:
    from baton.models.transformers_model import CausalModel

    theirs: Any = model.model if isinstance(model, CausalModel) else model
    if not type(theirs).__module__.startswith("transformers.models."):
        raise cannot_export(f"model={type(model).__module__}.{type(model).__qualname__}")
    # Its own config already has the rest, with any key that the run changed.
    stated = settings.config or settings.generation
    theirs.config.update({k: stated[k] for k in ("bos_token_id", "eos_token_id") if k in stated})
    theirs.save_pretrained(folder)
    derived = {} if settings.config else read_json(folder / GENERATION_CONFIG)
    _write_json(folder / GENERATION_CONFIG, derived | settings.generation)
    return type(theirs.config).__name__.removesuffix("Config")


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
