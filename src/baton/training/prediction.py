"""Text in, text out: what `predict_step` does. A request can be checked without importing torch."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from baton.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

    from baton.data.tokenizer import Tokenizer
    from baton.model.gpt import GPT

# C0 and C1 controls but tab and newline, and the marks that reorder a line.
CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
# What a tokenizer decodes the first bytes of a character to.
UNFINISHED = "\N{REPLACEMENT CHARACTER}"


@dataclass
class Request:
    """A batch for `Trainer.predict`: prompts, and how to continue them."""

    prompts: list[str]
    max_tokens: int = 128
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    seed: int = 0
    context: int | None = None  # None is the model's own
    batch_size: int = 16
    stop_at_end_of_text: bool = True
    fused: bool = False  # faster, but it bypasses the modules: not for a sharded model
    # Called with (prompt's index, new text), prompt after prompt, at least once for each.
    on_text: Callable[[int, str], None] | None = None

    def __post_init__(self) -> None:
        for name, allowed, rule in (
            ("max_tokens", self.max_tokens >= 0, "0 or more"),
            ("temperature", 0 <= self.temperature < math.inf, "a finite number, 0 or more"),
            ("top_k", self.top_k >= 0, "0 or more"),
            ("top_p", 0 < self.top_p <= 1, "above 0 and at most 1"),
            ("context", self.context is None or self.context >= 1, "1 or more"),
            ("batch_size", self.batch_size >= 1, "1 or more"),
        ):
            if not allowed:
                raise InputError(f"{name} must be {rule}, not {getattr(self, name)}.")
        if isinstance(self.prompts, str):
            self.prompts = [self.prompts]
        for prompt in self.prompts:
            if not isinstance(prompt, str):
                raise InputError(f"A prompt must be text, not {type(prompt).__name__}.")
            if re.search("[\ud800-\udfff]", prompt):  # how Python keeps undecodable arguments
                raise InputError(f"The prompt {prompt[:60]!a} is not valid UTF-8.")


@dataclass
class Completion:
    prompt: str
    completion: str = ""
    tokens: list[int] = field(default_factory=list)  # the new ids, without end-of-text


class TextStream:
    """Turns tokens into text as they come, holding back a character that is not yet whole."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int]) -> None:
        self.tokenizer = tokenizer
        self.shown = prompt  # some tokenizers drop a leading space, so decode after earlier text
        self.held: list[int] = []

    def add(self, token: int) -> str:
        self.held.append(token)
        text = self.rest()
        if not text or text.endswith(UNFINISHED):
            return ""
        self.shown, self.held = self.held, []
        return text

    def rest(self) -> str:
        decode = self.tokenizer.decode
        return decode(self.shown + self.held)[len(decode(self.shown)) :]


def printable(text: str) -> str:
    """`text` with the characters that a terminal would obey written as escapes."""
    return CONTROL_CHARACTERS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def predict(
    model: GPT, tokenizer: Tokenizer, batch: Request | str | Sequence[str], context: int
) -> list[Completion]:
    """Continue each prompt. `context` applies unless the request has its own."""
    if not isinstance(batch, Request):
        batch = Request([batch] if isinstance(batch, str) else list(batch))
    indices = range(len(batch.prompts))
    completions = []
    was_training = model.training
    model.eval()
    try:
        for start in indices[:: batch.batch_size]:
            together = indices[start : start + batch.batch_size]
            completions += _complete(model, tokenizer, batch, together, batch.context or context)
    finally:
        model.train(was_training)
    return completions


def _complete(
    model: GPT, tokenizer: Tokenizer, request: Request, indices: range, context: int
) -> list[Completion]:
    import torch

    from baton.model.init import derive_seed
    from baton.model.sampling import continue_texts, pick

    results = [Completion(request.prompts[index]) for index in indices]
    # In training, end-of-text is what comes before a document.
    prompts = [list(tokenizer.encode(result.prompt)) or [tokenizer.eos_id] for result in results]
    streams = [TextStream(tokenizer, prompt) for prompt in prompts]
    # A generator for each prompt, so that its sample does not depend on the batching.
    generators = [torch.Generator().manual_seed(derive_seed(request.seed, i)) for i in indices]
    show = request.on_text or (lambda index, text: None)

    def choose(logits: Tensor) -> Tensor:
        draws = torch.stack([torch.rand(1, generator=g, dtype=torch.float64) for g in generators])
        known = logits[:, : tokenizer.vocab_size]  # published models pad their vocabulary too
        if torch.are_deterministic_algorithms_enabled():  # which refuses CUDA's cumsum
            known = known.cpu()
        return pick(known, draws, request.temperature, request.top_k, request.top_p)

    show(indices[0], "")
    for row, token in continue_texts(
        model,
        prompts,
        choose,
        max_tokens=request.max_tokens,
        context=context,
        eos_id=tokenizer.eos_id if request.stop_at_end_of_text else -1,
        fused=request.fused,
    ):
        results[row].tokens.append(token)
        results[row].completion += (text := streams[row].add(token))
        if row == 0 and text:  # the other rows wait for their turn
            show(indices[0], text)
    for index, result, stream in zip(indices, results, streams, strict=True):
        if index != indices[0]:
            show(index, result.completion)
        result.completion += (rest := stream.rest())
        show(index, rest.removesuffix(UNFINISHED))  # `max_tokens` may cut a character in two
    return results
