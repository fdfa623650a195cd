"""Writes the config and the weights of a Hugging Face model folder."""

import json
import shutil
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file

from baton.models.gpt import GPT
from baton.models.huggingface import parameter_name, write_config
from baton.models.pretrained_files import CONFIG, WEIGHTS
from baton.models.weights import real_shape


def write_model(folder: Path, model: GPT, context: int, eos_id: int) -> None:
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
