"""A trained model, ours or from Hugging Face. Opening one imports no torch and reads no weights."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from baton.config.schema import TRANSFORMERS, Config, DataConfig, ModelConfig
from baton.config.targets import targets_in
from baton.errors import InputError
from baton.inference.run_settings import run_settings
from baton.models.hf.files import CONFIG, ModelFiles
from baton.models.hf.llama import read_config
from baton.models.hf.settings import ModelSettings
from baton.runs.checkers import ALONE, Checkers
from baton.runs.checkpoints import Checkpoint, find_checkpoint
from baton.runs.directory import Run
from baton.runs.stored_config import config_of

if TYPE_CHECKING:
    import torch
    from torch import nn

    from baton.data.tokenizer import Tokenizer


@dataclass
class Pretrained:
    model_config: ModelConfig
    tokenizer: str  # what `load_tokenizer` takes
    context: int  # a run's seq_len. Its `settings` may allow more, as its base did.
    source: Checkpoint | ModelFiles
    trust_code: bool = False

    @property
    def checkpoint(self) -> Checkpoint | None:
        return self.source if isinstance(self.source, Checkpoint) else None

    @property
    def own_classes(self) -> dict[str, str]:
        """By key: what the network needs that is neither Baton's nor `transformers`'."""
        model = self.model_config
        nodes = model.parts if model.is_transformers or not model.node else model.node
        return dict(targets_in(nodes, "model"))

    @property
    def loads_when_built(self) -> bool:
        """`transformers` reads its own files, whose names and layout differ by family."""
        return self.model_config.is_transformers and not self.checkpoint

    def transformers_folder(self) -> Path | None:
        if not self.model_config.is_transformers:
            return None
        if isinstance(self.source, Checkpoint):
            return self.source.path / "transformers"
        return self.source.weights()[0].parent

    def config(self) -> Config:
        """The run's config, or for a Hugging Face model the defaults around its shape."""
        if self.checkpoint:
            return config_of(self.checkpoint)
        data = DataConfig(tokenizer=self.tokenizer, seq_len=self.context)
        return Config(model=self.model_config, datamodule=data)

    def settings(self, tokenizer: Tokenizer) -> ModelSettings:
        """Its context, stop tokens and sampling defaults. `tokenizer` is its own."""
        if isinstance(self.source, ModelFiles):
            return ModelSettings.of_files(self.source, self.context)
        return run_settings(self.config(), tokenizer, ModelSettings.of_base(self.source))

    def fetch(self) -> None:
        """Download the weights, unless they are here."""
        if isinstance(self.source, ModelFiles):
            self.source.weights()

    def require_trust(self) -> None:
        if self.own_classes and not self.trust_code:
            named = ", ".join(f"{key}={target}" for key, target in self.own_classes.items())
            raise InputError(
                f"This model was trained with {named}. Building that runs its code: if you trust "
                "it, add --trust_code, or in Python trust_code=True."
            )

    def load_into(self, model: nn.Module, local_rows: Callable[[Any], Any]) -> None:
        """Fill an allocated model. If it is sharded, this rank reads only its own rows."""
        from baton.inference.stored_weights import read_checkpoint
        from baton.models.hf.weights import read_weights

        if isinstance(self.source, Checkpoint):
            read_checkpoint(self.source, model)
        else:
            read_weights(self.source.name, self.source.weights(), model, local_rows)  # type: ignore[arg-type]

    def load(self, dtype: torch.dtype | None = None) -> nn.Module:
        """The whole model on the CPU, in eval mode, and in fp32 unless `dtype` says otherwise."""
        self.require_trust()
        import torch

        from baton.inference.stored_weights import weights_not_in
        from baton.models.network import build_network, with_late_layers

        config, stored = self.model_config, self.transformers_folder()
        if config.vocab_size is None:
            config = replace(config, vocab_size=self.load_tokenizer().vocab_size)
        if config.is_transformers:  # its stored config says all, and the node's keys are not read
            config = replace(config, node={"_target_": TRANSFORMERS})
        seed = self.config().seed
        with torch.device("meta" if config.is_stock else "cpu"):
            model = build_network(config, self.context, seed, stored, self.loads_when_built)
            with_late_layers(model)
        if config.is_stock:
            model.to_empty(device="cpu")
        if not self.loads_when_built:
            self.load_into(model, lambda parameter: (parameter.detach(), range(len(parameter))))
        if self.checkpoint and (new := weights_not_in(self.checkpoint, model)):
            raise InputError(f"The network now has {new[0]}, which the checkpoint lacks.")
        return (model if dtype in (None, torch.float32) else model.to(dtype)).eval()

    def load_tokenizer(self) -> Tokenizer:
        from baton.data.tokenizer import load_tokenizer

        tokenizer = load_tokenizer(self.tokenizer)
        if tokenizer.vocab_size > (self.model_config.vocab_size or tokenizer.vocab_size):
            raise InputError(
                f"The tokenizer of {self.tokenizer} has {tokenizer.vocab_size:,} tokens, "
                f"but the model has only {self.model_config.vocab_size:,}."
            )
        corpora = self.config().datamodule.corpora().values()
        return tokenizer.finding_specials(any(corpus.special_tokens for corpus in corpora))


def open_pretrained(
    name: str | os.PathLike[str],
    trust_code: bool = False,
    *,
    any_family: bool = False,
    checkers: Checkers = ALONE,
) -> Pretrained:
    """Open a run directory, a checkpoint, a link to one, a Hugging Face folder or a Hub id.

    With `any_family`, a Hugging Face model stays one of `transformers`, and becomes no `GPT`.
    """
    name = os.fspath(name)
    if not name:
        raise InputError("The model's name is empty.")
    if checkpoint := find_checkpoint(Path(name).expanduser(), checkers):
        config = config_of(checkpoint)
        tokenizer = str(checkpoint.tokenizer_dir)
        return Pretrained(
            config.model, tokenizer, config.datamodule.seq_len, checkpoint, trust_code
        )
    runs = [Run(path.parent) for path in sorted(Path(name).glob("*/checkpoints"))]
    if runs and not Path(name, CONFIG).exists():
        raise InputError(f"{name} is a folder of runs. Give one of them, such as {runs[0]}.")
    files = ModelFiles(name)
    if any_family:
        model_config, context = ModelConfig(node={"_target_": TRANSFORMERS}), 1
    else:
        model_config, context = read_config(name, files.config)
    files.weights_entry()  # refuse pickled weights now, not once a job has started
    return Pretrained(model_config, files.name, context, files)
