"""Any causal model of `transformers`, scored the way that ours are."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from baton.errors import InputError
from baton.inference.scoring import MOST_LOGITS
from baton.models.loss import IGNORE

# How far rounding may move a logit, as a share of the largest.
ROUNDING = {torch.float32: 1e-4, torch.bfloat16: 5e-2}


def _load(auto_class: Any, name: str, **options: Any) -> Any:
    options["trust_remote_code"] = False
    with suppress(OSError):  # what is cached needs no network
        return auto_class.from_pretrained(name, local_files_only=True, **options)
    return auto_class.from_pretrained(name, **options)


def published_tokenizer(name: str) -> Any:
    try:
        return _load(transformers.AutoTokenizer, name)
    except Exception as error:
        reason = (str(error) or repr(error)).splitlines()[0]
        raise InputError(f"transformers cannot load the tokenizer of {name}: {reason}") from error


class Baseline:
    def __init__(self, name: str, device: torch.device, dtype: torch.dtype) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            model, report = _load(
                transformers.AutoModelForCausalLM, name, dtype=dtype, output_loading_info=True
            )
        except Exception as error:  # each family and weight format fails in its own way
            reason = (str(error) or repr(error)).splitlines()[0]
            raise InputError(
                f"transformers cannot load {name} as a causal model: {reason}"
            ) from error
        if missing := sorted(report["missing_keys"]):
            raise InputError(f"The weights of {name} lack {missing[0]}.")
        self.model = model.to(device).eval()
        config = model.config.get_text_config()
        self.vocab_size: int = config.vocab_size
        self.context: int | None = getattr(config, "max_position_embeddings", None)
        self.piecewise = False
        with torch.inference_mode():
            probe = torch.arange(5, 11, device=device)
            [whole], [start] = self._logits(probe, 6), self._logits(probe[:3], 6)
            tolerance = ROUNDING[dtype] * whole.abs().max()
            # BERT loads as a causal model, and would score well by reading the answer.
            if (whole[:3] - start).abs().max() > tolerance:
                raise InputError(f"{name} sees later tokens, so it is not a causal language model.")
            with suppress(Exception):  # not every family can go on from its cache
                pieces = torch.cat([*self._logits(probe, 3)])
                self.piecewise = bool((whole - pieces).abs().max() <= tolerance)

    def __call__(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """The summed loss of the targets that are not IGNORE."""
        # A long window goes through the model's own cache in pieces.
        size = max(1, MOST_LOGITS // self.vocab_size) if self.piecewise else inputs.shape[1]
        loss = torch.zeros((), device=inputs.device)
        for row, row_targets in zip(inputs, targets, strict=True):
            for logits, wanted in zip(
                self._logits(row, size), row_targets.split(size), strict=True
            ):
                loss += F.cross_entropy(logits, wanted, ignore_index=IGNORE, reduction="sum")
        return loss

    def _logits(self, tokens: Tensor, size: int) -> Iterator[Tensor]:
        """The logits of `size` tokens at a time."""
        past: dict[str, Any] = {}
        for piece in tokens.split(size):
            output = self.model(piece[None], use_cache=size < len(tokens), **past)
            # The cache's name depends on the version of transformers.
            key = "cache" if "cache" in output else "past_key_values"
            past = {key: output[key]} if size < len(tokens) else {}
            yield output.logits[0].float()
