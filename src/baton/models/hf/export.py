"""Writes the configs and the weights of a Hugging Face model folder."""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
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
    if type(model) is GPT and model.config.is_stock:
        return write_gpt(folder, model, settings, untouched)
    from baton.models.transformers_model import CausalModel

    theirs: Any = model.model if isinstance(model, CausalModel) else model
    if not type(theirs).__module__.startswith("transformers.models."):
        raise cannot_export(f"model={type(model).__module__}.{type(model).__qualname__}")
    return write_transformers(folder, theirs, settings)


def write_gpt(
    folder: Path, gpt: GPT, settings: ModelSettings, untouched: Sequence[Path] = ()
) -> str:
    """Write Baton's GPT into `folder` as a Llama or a Qwen3, and return the family's name.

    `untouched` are the files that the GPT was read from, if their tensors are to stay as they are.
    """
    ids = {key: settings.generation.get(key) for key in ("bos_token_id", "eos_token_id")}
    config = settings.config or write_config(gpt.config, settings.context) | ids
    tensors: dict[str, Tensor]
    if untouched:
        tensors = {name: value for path in untouched for name, value in load_file(path).items()}
    else:
        tensors = {
            parameter_name(name): tensor[: real_shape(gpt, name)[0]].cpu()
            for name, tensor in gpt.state_dict().items()
        }
        keys = config.keys() & {"dtype", "torch_dtype"} or {"torch_dtype"}
        config = config | dict.fromkeys(keys, str(gpt.embedding.dtype).removeprefix("torch."))
    write_json(folder / CONFIG, config)
    write_json(folder / GENERATION_CONFIG, settings.generation)
    with writing_weights(folder):
        save_file(tensors, folder / WEIGHTS, metadata={"format": "pt"})
    return "Qwen3" if gpt.config.qk_norm else "Llama"


def write_transformers(folder: Path, model: Any, settings: ModelSettings) -> str:
    """Write a `transformers` model into `folder`, and return the name of its family."""
    # The model's config already has the other settings, with any key that the run changed.
    stated = settings.config or settings.generation
    model.config.update({k: stated[k] for k in ("bos_token_id", "eos_token_id") if k in stated})
    with writing_weights(folder):
        model.save_pretrained(folder)
    derived = {} if settings.config else read_json(folder / GENERATION_CONFIG)
    write_json(folder / GENERATION_CONFIG, derived | settings.generation)
    return type(model.config).__name__.removesuffix("Config")


@contextmanager
def writing_weights(folder: Path) -> Iterator[None]:
    """Surround code that writes safetensors files into `folder`.

    `folder` must hold its config.json by the end of the block, because the files take its mode.
    """
    try:
        yield
    except SafetensorError as error:  # This is how safetensors reports a full disk.
        raise OSError(error) from error
    for path in folder.glob("*.safetensors"):
        shutil.copymode(folder / CONFIG, path)  # safetensors ignores the umask.


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
