"""A trained model, ours or from Hugging Face. Opening one imports no torch and reads no weights."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from baton.config.schema import Config, DataConfig, ModelConfig
from baton.errors import InputError
from baton.models.huggingface import read_config
from baton.models.pretrained_files import CONFIG, ModelFiles
from baton.runs.checkpoints import Checkpoint, find_checkpoint
from baton.runs.directory import Run

if TYPE_CHECKING:
    import torch

    from baton.data.tokenizer import Tokenizer
    from baton.models.gpt import GPT


@dataclass
class Pretrained:
    model_config: ModelConfig
    tokenizer: str  # what `load_tokenizer` takes
    context: int
    source: Checkpoint | ModelFiles

    @property
    def checkpoint(self) -> Checkpoint | None:
        return self.source if isinstance(self.source, Checkpoint) else None

    def config(self) -> Config:
        """The run's config, or for a Hugging Face model the defaults around its shape."""
        if self.checkpoint:
            return self.checkpoint.config()
        data = DataConfig(tokenizer=self.tokenizer, seq_len=self.context)
        return Config(model=self.model_config, datamodule=data)

    def fetch(self) -> None:
        """Download the weights, unless they are here."""
        if isinstance(self.source, ModelFiles):
            self.source.weights()

    def load_into(self, model: GPT) -> None:
        """Fill an allocated model. If it is sharded, this rank reads only its own rows."""
        from baton.models.weights import read_weights
        from baton.runs.tensors import load_tensors
        from baton.training.sharding import local_rows

        if isinstance(self.source, Checkpoint):
            load_tensors(self.source.weights_dir, model.state_dict())
        else:
            read_weights(self.source.name, self.source.weights(), model, local_rows)

    def load(self, dtype: torch.dtype | None = None) -> GPT:
        """The whole model on the CPU, in eval mode, and in fp32 unless `dtype` says otherwise."""
        import torch

        from baton.models.gpt import GPT

        with torch.device("meta"):
            model = GPT(self.model_config)
        self.load_into(model.to_empty(device="cpu"))
        return model.to(dtype or torch.float32).eval()

    def load_tokenizer(self) -> Tokenizer:
        from baton.data.tokenizer import load_tokenizer

        tokenizer = load_tokenizer(self.tokenizer)
        if tokenizer.vocab_size > (self.model_config.vocab_size or 0):
            raise InputError(
                f"The tokenizer of {self.tokenizer} has {tokenizer.vocab_size:,} tokens, "
                f"but the model has only {self.model_config.vocab_size:,}."
            )
        return tokenizer


def open_pretrained(name: str | os.PathLike[str], *, trust_code: bool = False) -> Pretrained:
    """Open a run directory, a checkpoint, a link to one, a Hugging Face folder or a Hub id."""
    name = os.fspath(name)
    if not name:
        raise InputError("The model's name is empty.")
    if checkpoint := find_checkpoint(Path(name).expanduser()):
        config = checkpoint.config()
        tokenizer = str(checkpoint.tokenizer_dir)
        return Pretrained(config.model, tokenizer, config.datamodule.seq_len, checkpoint)
    runs = [Run(path.parent) for path in sorted(Path(name).glob("*/checkpoints"))]
    if runs and not Path(name, CONFIG).exists():
        raise InputError(f"{name} is a folder of runs. Give one of them, such as {runs[0]}.")
    files = ModelFiles(name)
    model_config, context = read_config(name, files.config)
    files.weights_entry()  # refuse pickled weights now, not once a job has started
    return Pretrained(model_config, files.name, context, files)
