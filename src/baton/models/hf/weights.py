"""Reads the safetensors of a Hugging Face model into our network, a few rows at a time."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from baton.errors import InputError
from baton.models.gpt import GPT
from baton.models.hf.llama import UnsupportedModel, has_counterpart, parameter_name

EMBEDDING, HEAD = parameter_name("embedding"), parameter_name("head")
PLAIN_DTYPES = ("F64", "F32", "F16", "BF16")


def real_shape(model: GPT, name: str) -> list[int]:
    """A parameter's shape without the vocabulary's padding."""
    rows, *rest = model.get_parameter(name).shape
    return [model.vocab_size if name in ("embedding", "head") else rows, *rest]


def stock_parameters(model: GPT) -> dict[str, nn.Parameter]:
    """Without those that a user's part adds, which stay as its constructor left them."""
    return {name: value for name, value in model.named_parameters() if has_counterpart(name)}


@torch.no_grad()
def read_weights(
    source: str,
    files: list[Path],
    model: GPT,
    local_rows: Callable[[nn.Parameter], tuple[Tensor, range]],
) -> None:
    """Fill the part of each parameter that `local_rows` says this process holds."""
    with ExitStack() as stack:
        stored: dict[str, Any] = {}  # lazy slices: nothing is read until one is indexed
        for path in files:
            try:
                file = stack.enter_context(safe_open(path, framework="pt"))
            except (SafetensorError, OSError) as error:
                raise InputError(f"{path} is damaged or unreadable: {error}") from error
            stored |= {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
        if model.head is None and HEAD in stored:
            head = stored.pop(HEAD)
            # A head that was trained apart differs in every row, so a few are enough to tell.
            if not torch.equal(stored.setdefault(EMBEDDING, head)[:8], head[:8]):
                raise UnsupportedModel(source, f"tie_word_embeddings=True but its own {HEAD}")
        _check(source, stored, model)
        for name, parameter in stock_parameters(model).items():
            shard, rows = local_rows(parameter)
            real = range(rows.start, min(rows.stop, real_shape(model, name)[0]))
            shard[len(real) :] = 0
            if real:
                shard[: len(real)] = stored[parameter_name(name)][real.start : real.stop]


def _check(source: str, stored: dict[str, Any], model: GPT) -> None:
    shapes = {parameter_name(name): real_shape(model, name) for name in stock_parameters(model)}
    for key, shape in shapes.items():
        if key not in stored:
            raise InputError(f"The weights of {source} lack {key}.")
        if stored[key].get_dtype() not in PLAIN_DTYPES:
            raise UnsupportedModel(source, f"quantised weights ({stored[key].get_dtype()})")
        if (found := stored[key].get_shape()) != shape:
            raise InputError(f"{key} in {source} has shape {found}, but its config says {shape}.")
    for key in sorted(stored.keys() - shapes.keys()):
        if not key.endswith("rotary_emb.inv_freq"):  # old files store what the config implies
            raise UnsupportedModel(source, f"the extra tensor {key}")
