"""Any causal model of `transformers`, scored the way that ours are."""

import inspect
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from baton.errors import InputError
from baton.model.loss import IGNORE

# The most logits to hold. A longer window goes through the model's own cache in pieces.
MOST_LOGITS = 2**27


def _load(auto_class: Any, name: str, **options: Any) -> Any:
    options["trust_remote_code"] = False
    with suppress(OSError):  # what is cached needs no network
        return auto_class.from_pretrained(name, local_files_only=True, **options)
    return auto_class.from_pretrained(name, **options)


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
        takes_cache = "past_key_values" in inspect.signature(model.forward).parameters
        self.piecewise = takes_cache and not getattr(model, "_is_stateful", False)
        # BERT loads as a causal model, and would score well by reading the answer.
        with torch.inference_mode():
            one, other = (model(torch.tensor([[5, i]], device=device)).logits[0, 0] for i in (6, 7))
        if not torch.allclose(one, other, atol=10 * torch.finfo(dtype).resolution, rtol=1e-3):
            raise InputError(f"{name} sees later tokens, so it is not a causal language model.")

    def __call__(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """The summed loss of the targets that are not IGNORE."""
        length = inputs.shape[1]
        size = max(1, MOST_LOGITS // self.vocab_size) if self.piecewise else length
        loss = torch.zeros((), device=inputs.device)
        for row, row_targets in zip(inputs, targets, strict=True):
            past: dict[str, Any] = {}
            for piece, piece_targets in zip(row.split(size), row_targets.split(size), strict=True):
                output = self.model(piece[None], use_cache=size < length, **past)
                if size < length:
                    past = {"past_key_values": output.past_key_values}
                logits = output.logits[0].float()
                loss += F.cross_entropy(logits, piece_targets, ignore_index=IGNORE, reduction="sum")
        return loss
