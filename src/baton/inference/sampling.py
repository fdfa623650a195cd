"""Sampling: choosing each next token, and sliding the context over a text that outgrows it."""

import math
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from baton.errors import BatonError
from baton.models.network import Network


@contextmanager
def for_varying_lengths() -> Iterator[None]:
    """Keep cuDNN out of attention. An H100 prefers it, and it builds a plan for each new length."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def window_start(length: int, context: int) -> int:
    """Return the first token that the model sees of a text of `length` tokens.

    Each move of the window refills the cache, so it moves a quarter of the context at a time.
    """
    hop = max(1, context // 4)
    return max(0, math.ceil((length - context) / hop)) * hop


def _window(text: list[int], context: int, bos_id: int | None) -> list[int]:
    """Return what the model sees of a text. A BOS stays first, as attention comes to rest on it."""
    seen = text[window_start(len(text), context) :]
    if text[0] == bos_id and len(seen) > 1:
        seen[0] = text[0]
    return seen


def pick(logits: Tensor, draws: Tensor, temperature: float, top_k: int, top_p: float) -> Tensor:
    """Choose a token for each row of `logits` (B, V), given `draws` (B, 1), uniform in [0, 1)."""
    if temperature == 0:
        return logits.argmax(dim=1)
    ids = None
    if top_k or top_p < 1:
        logits, ids = logits.topk(min(top_k or logits.shape[1], logits.shape[1]))
    weights = ((logits.double() - logits.amax(dim=1, keepdim=True)) / temperature).exp()
    cumulative = weights.cumsum(dim=1)
    total = cumulative[:, -1:]
    if top_p < 1:  # keep the fewest tokens that reach top_p
        total = cumulative.gather(1, torch.searchsorted(cumulative, top_p * total))
    chosen = torch.searchsorted(cumulative, (1 - draws.to(total.device)) * total)
    if ids is not None:
        chosen = ids.gather(1, chosen)
    return chosen[:, 0]


@torch.no_grad()
def continue_texts(
    network: Network,
    prompts: list[list[int]],
    choose: Callable[[Tensor], Tensor],
    *,
    max_tokens: int,
    context: int,
    stop_ids: Container[int],
    bos_id: int | None,
) -> Iterator[tuple[int, int]]:
    """Yield (row, new token) until each row has ended or has `max_tokens`; never a stop token."""
    texts = [list(prompt) for prompt in prompts]
    capacity = min(context, max(map(len, texts)) + max_tokens)
    with for_varying_lengths():
        decoder = network.decoder(len(texts), capacity)
    going = list(range(len(texts)))
    for _ in range(max_tokens):
        with for_varying_lengths():
            logits = decoder([_window(text, context, bos_id) for text in texts])
        if not math.isfinite(logits.amax()):
            raise BatonError("The model's output is not finite: its weights have diverged.")
        chosen = choose(logits).tolist()
        going = [row for row in going if chosen[row] not in stop_ids]
        if not going:
            return
        for row in going:
            texts[row].append(chosen[row])
            yield row, chosen[row]
