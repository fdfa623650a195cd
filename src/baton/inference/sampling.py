"""Sampling from the network, with a preallocated cache of keys and values."""

import math
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from baton.errors import BatonError
from baton.models.gpt import GPT
from baton.models.network import device_of, logits_and_extra_loss, stock_gpt


@contextmanager
def for_varying_lengths() -> Iterator[None]:
    """Keep cuDNN out of attention. An H100 prefers it, and it builds a plan for each new length."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


class KVCache:
    """Each row keeps a token at the slot of its position, so rows may differ in length."""

    def __init__(self, rows: int, capacity: int, device: torch.device) -> None:
        self.rows = torch.arange(rows, device=device)
        self.slots = torch.arange(capacity, device=device)
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}
        self.filling: int | None = None

    def begin_fill(self, row: int, length: int) -> Tensor:
        """Expect the first `length` tokens of one row. Returns their positions."""
        self.filling = row
        return self.slots[None, :length]

    def begin_step(self, positions: list[int]) -> Tensor:
        """Expect one token in each row, at these positions. Returns them as (B, 1)."""
        self.filling = None
        self.positions = torch.tensor(positions, device=self.slots.device)
        self.length = max(positions) + 1
        self.mask = None
        if min(positions) != max(positions):
            self.mask = self.slots[: self.length] <= self.positions[:, None, None, None]
        return self.positions[:, None]

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        _, kv_heads, length, width = k.shape
        if layer not in self.layers:  # only now is the dtype known, which autocast may choose
            shape = (len(self.rows), kv_heads, len(self.slots), width)
            self.layers[layer] = k.new_zeros(shape), v.new_zeros(shape)
        keys, values = self.layers[layer]
        if self.filling is not None:
            keys[self.filling, :, :length], values[self.filling, :, :length] = k[0], v[0]
            return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        if self.mask is None:
            keys.narrow(2, self.length - 1, 1).copy_(k)
            values.narrow(2, self.length - 1, 1).copy_(v)
        else:
            keys[self.rows, :, self.positions] = k[:, :, 0]
            values[self.rows, :, self.positions] = v[:, :, 0]
        # The heads that share a key act as its queries, so the cache is read once and not copied.
        return F.scaled_dot_product_attention(
            q.reshape(len(self.rows), kv_heads, -1, width),
            keys.narrow(2, 0, self.length),
            values.narrow(2, 0, self.length),
            self.mask,
        ).reshape(q.shape)


def window_start(length: int, context: int) -> int:
    """The first token that the model sees of a text of `length` tokens.

    Each move of the window refills the cache, so it moves a quarter of the context at a time.
    """
    hop = max(1, context // 4)
    return max(0, math.ceil((length - context) / hop)) * hop


def _window(text: list[int], context: int, bos_id: int | None) -> list[int]:
    """What the model sees of a text. A BOS stays first, since attention comes to rest on it."""
    seen = text[window_start(len(text), context) :]
    return [text[0], *seen[1:]] if text[0] == bos_id and len(seen) > 1 else seen


def pick(logits: Tensor, draws: Tensor, temperature: float, top_k: int, top_p: float) -> Tensor:
    """One token for each row of `logits` (B, V), given `draws` (B, 1), uniform in [0, 1)."""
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
    return (chosen if ids is None else ids.gather(1, chosen))[:, 0]


NextLogits = Callable[[list[list[int]], list[int]], Tensor]


def _with_cache(
    model: GPT, rows: int, capacity: int, context: int, bos_id: int | None
) -> NextLogits:
    device = device_of(model)
    cache, starts = KVCache(rows, capacity, device), [-1] * rows

    def next_logits(texts: list[list[int]], going: list[int]) -> Tensor:
        for row in going:
            start = window_start(len(texts[row]), context)
            if start != starts[row] and (earlier := _window(texts[row], context, bos_id)[:-1]):
                positions = cache.begin_fill(row, len(earlier))
                model.hidden(torch.tensor([earlier], device=device), positions, cache)
            starts[row] = start
        # A row that has ended repeats its last step, and its result is dropped.
        positions = cache.begin_step([len(t) - s - 1 for t, s in zip(texts, starts, strict=True)])
        last = torch.tensor([text[-1:] for text in texts], device=device)
        return model.logits(model.hidden(last, positions, cache)[:, 0])

    return next_logits


def _without_cache(model: nn.Module, context: int, bos_id: int | None) -> NextLogits:
    """For a user's code, which may look at earlier tokens in ways that no cache of ours holds."""
    latest: dict[int, Tensor] = {}

    def next_logits(texts: list[list[int]], going: list[int]) -> Tensor:
        for row in going:
            seen = _window(texts[row], context, bos_id)
            tokens = torch.tensor([seen], device=device_of(model))
            latest[row] = logits_and_extra_loss(model, tokens)[0][0, -1].clone()
        return torch.stack([*latest.values()])

    return next_logits


@torch.no_grad()
def continue_texts(
    model: nn.Module,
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
    if gpt := stock_gpt(model):
        capacity = min(context, max(map(len, texts)) + max_tokens)
        next_logits = _with_cache(gpt, len(texts), capacity, context, bos_id)
    else:
        next_logits = _without_cache(model, context, bos_id)
    going = list(range(len(texts)))
    for _ in range(max_tokens):
        with for_varying_lengths():
            logits = next_logits(texts, going)
        if not math.isfinite(logits.amax()):
            raise BatonError("The model's output is not finite: its weights have diverged.")
        chosen = choose(logits).tolist()
        going = [row for row in going if chosen[row] not in stop_ids]
        if not going:
            return
        for row in going:
            texts[row].append(chosen[row])
            yield row, chosen[row]
