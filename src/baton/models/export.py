"""Writes the config and the weights of a Hugging Face model folder."""

import json
import shutil
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import nn

from baton.models.gpt import GPT
from baton.models.huggingface import cannot_export, parameter_name, write_config
from baton.models.pretrained_files import CONFIG, WEIGHTS
from baton.models.weights import real_shape


def write_model(folder: Path, model: nn.Module, context: int, eos_id: int) -> str:
    """Returns the name of its family."""
    if type(model) is GPT and model.config.is_stock:
        _write_gpt(folder, model, context, eos_id)
        return "Qwen3" if model.config.qk_norm else "Llama"
    from baton.models.transformers_model import CausalModel

    theirs: Any = model.model if isinstance(model, CausalModel) else model
    if not type(theirs).__module__.startswith("transformers.models."):
        raise cannot_export(f"model={type(model).__module__}.{type(model).__qualname__}")
    for settings in (theirs.config, theirs.generation_config):
        settings.eos_token_id = eos_id  # what ended each document that it was trained on
    try:
        theirs.save_pretrained(folder)
    except SafetensorError as error:
        raise OSError(error) from error
    for path in folder.glob("*.safetensors"):
        shutil.copymode(folder / CONFIG, path)
    return type(theirs.config).__name__.removesuffix("Config")


def _write_gpt(folder: Path, model: GPT, context: int, eos_id: int) -> None:
    dtype = str(model.embedding.dtype).removeprefix("torch.")
    for filename, content in (
        (CONFIG, write_config(model.config, context, eos_id, dtype)),
        ("generation_config.json", {f"{use}_token_id": eos_id for use in ("bos", "eos", "pad")}),
    ):
        (folder / filename).write_text(json.dumps(content, indent=2) + "\n")
    tensors = {
        parameter_name(name): tensor[: real_shape(model, name)[0]].cpu()
        for name, tensor in model.state_dict().items()
    }
    try:
        save_file(tensors, folder / WEIGHTS, metadata={"format": "pt"})
    except SafetensorError as error:  # how it reports a full disk
        raise OSError(error) from error
    shutil.copymode(folder / CONFIG, folder / WEIGHTS)  # safetensors ignores the umask
