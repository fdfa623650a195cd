"""A model that is to be scored: through Baton's network if it can be, or else `transformers`."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from baton.errors import InputError
from baton.inference import pretrained
from baton.models.hf.files import ModelFiles
from baton.models.hf.llama import UnsupportedModel
from baton.models.hf.settings import ModelSettings

if TYPE_CHECKING:
    import torch
    from torch import nn

    from baton.data.tokenizer import Tokenizer
    from baton.inference.scoring import SummedLoss

# Published models declare contexts of 100,000 tokens and more, which nobody means by default.
PUBLISHED_CONTEXT = 8192


@dataclass
class Loaded:
    network: nn.Module
    summed_loss: SummedLoss
    tokenizer: Tokenizer
    context: int  # for text
    task_context: int  # that of its export, which for a fine-tune is its base's
    stop_ids: list[int]


class ScoredModel:
    """Opening one imports no torch and reads no weights."""

    def __init__(self, name: str, trust_code: bool) -> None:
        self.name = name
        self._pretrained: pretrained.Pretrained | None
        try:
            self._pretrained = pretrained.open_pretrained(name, trust_code=trust_code)
            self._pretrained.require_trust()
        except UnsupportedModel:
            self._pretrained = None
        self.checkpoint = self._pretrained.checkpoint if self._pretrained else None
        self.path = str(
            self.checkpoint.path.absolute() if self.checkpoint else ModelFiles(name).name
        )
        self.step = self.checkpoint.progress().step if self.checkpoint else None

    def load(self, device: torch.device, dtype: torch.dtype, context: int | None) -> Loaded:
        from baton.models.network import summed_loss

        if not (ours := self._pretrained):
            return self._load_baseline(device, dtype, context)
        try:
            tokenizer, network = ours.load_tokenizer(), ours.load(dtype).to(device)
        except UnsupportedModel:  # only its weights showed it
            return self._load_baseline(device, dtype, context)
        # RoPE has positions beyond the context, and another network may not.
        settings, has_rope = ours.settings(tokenizer), not ours.model_config.node
        trained = ours.context if self.checkpoint else 0
        for_tasks = _context(context, settings.context, trained, has_rope)
        for_text = context or trained or for_tasks
        scorer = partial(summed_loss, network)
        return Loaded(network, scorer, tokenizer, for_text, for_tasks, settings.stop_ids)

    def _load_baseline(self, device: torch.device, dtype: torch.dtype, asked: int | None) -> Loaded:
        from baton.data.tokenizer import load_tokenizer
        from baton.inference.baseline import Baseline

        baseline, tokenizer = Baseline(self.path, device, dtype), load_tokenizer(self.path)
        if tokenizer.vocab_size > baseline.vocab_size:
            raise InputError(f"The tokenizer of {self.path} has more tokens than the model.")
        own = baseline.context or asked or PUBLISHED_CONTEXT
        context = _context(asked, own, 0, False)
        stop_ids = ModelSettings.of_files(ModelFiles(self.path), own).stop_ids
        return Loaded(baseline.model, baseline, tokenizer, context, context, stop_ids)


def _context(asked: int | None, own: int, trained: int, may_exceed: bool) -> int:
    context = asked or min(own, max(trained, PUBLISHED_CONTEXT))
    if context > own:
        excess = f"--context {context} is more than the model's {own}"
        if not may_exceed:
            raise InputError(f"{excess}.")
        print(f"{excess}: expect a higher loss.", file=sys.stderr)
    return context
