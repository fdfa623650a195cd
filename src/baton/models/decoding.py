"""Next-token logits for texts that grow by a token at a time, with a KV cache or without one."""

import logging
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.models.gpt import GPT

log = logging.getLogger(__name__)

# From the tokens that each row sees, to the logits (rows, V) of each row's next token.
# A decoder remembers its last call, and is fastest if each row has only gained one token since.
Decoder = Callable[[list[list[int]]], Tensor]


class UncachedDecoder:
    """Runs the whole text for each token, and so is right for any network."""

    def __init__(self, logits: Callable[[Tensor], Tensor], device: torch.device) -> None:
        self._logits = logits
        self._device = device
        self._latest: dict[int, tuple[list[int], Tensor]] = {}

    def __call__(self, texts: list[list[int]]) -> Tensor:
        for row, text in enumerate(texts):
            if row not in self._latest or self._latest[row][0] != text:
                logits = self._logits(torch.tensor([text], device=self._device))
                self._latest[row] = text, logits[0, -1].clone()
        return torch.stack([logits for _, logits in self._latest.values()])


class KVCache:
    """Each row keeps a token at the slot of its position, so rows may differ in length."""

    positions: Tensor  # (B, T), of the tokens in the current pass

    def __init__(self, rows: int, capacity: int, device: torch.device) -> None:
        self._rows = torch.arange(rows, device=device)
        self._slots = torch.arange(capacity, device=device)
        # One entry for each call of `attend` in a pass, since a user's layer may attend twice.
        self._entries: list[tuple[Tensor, Tensor]] = []

    def begin_fill(self, row: int, length: int) -> None:
        """Expect the first `length` tokens of one row."""
        self._calls = 0
        self._filling: int | None = row
        self.positions = self._slots[None, :length]

    def begin_step(self, positions: list[int]) -> None:
        """Expect one token in each row, at these positions."""
        self._calls = 0
        self._filling = None
        self.positions = torch.tensor(positions, device=self._slots.device)[:, None]
        self._length = max(positions) + 1
        self._mask = None
        if min(positions) != max(positions):
            self._mask = self._slots[: self._length] <= self.positions[:, None, None]

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        _, kv_heads, length, width = k.shape
        if self._calls == len(self._entries):  # only now is the dtype known, under autocast
            shape = (len(self._rows), kv_heads, len(self._slots))
            self._entries.append((k.new_zeros(*shape, width), v.new_zeros(*shape, v.shape[-1])))
        keys, values = self._entries[self._calls]
        self._calls += 1
        if self._filling is not None:
            keys[self._filling, :, :length] = k[0]
            values[self._filling, :, :length] = v[0]
            return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        if self._mask is None:
            keys.narrow(2, self._length - 1, 1).copy_(k)
            values.narrow(2, self._length - 1, 1).copy_(v)
        else:
            keys[self._rows, :, self.positions[:, 0]] = k[:, :, 0]
            values[self._rows, :, self.positions[:, 0]] = v[:, :, 0]
        # The heads that share a key act as its queries, so the cache is read once and not copied.
        mixed = F.scaled_dot_product_attention(
            q.reshape(len(self._rows), kv_heads, -1, width),
            keys.narrow(2, 0, self._length),
            values.narrow(2, 0, self._length),
            self._mask,
        )
        return mixed.reshape(*q.shape[:3], -1)


class GPTDecoder:
    """Decodes with Baton's GPT, whose attention goes through `KVCache.attend`."""

    def __init__(self, gpt: GPT, rows: int, capacity: int) -> None:
        self._gpt = gpt
        self._device = gpt.embedding.device
        self._cache = KVCache(rows, capacity, self._device)
        self._cached: list[list[int]] = [[] for _ in range(rows)]

    def __call__(self, texts: list[list[int]]) -> Tensor:
        cache = self._cache
        for row, text in enumerate(texts):
            earlier = text[:-1]
            # A row that has not grown repeats its last step.
            if earlier and self._cached[row] not in (earlier, text):
                cache.begin_fill(row, len(earlier))
                tokens = torch.tensor([earlier], device=self._device)
                self._gpt.hidden(tokens, cache.positions, cache)
        self._cached = texts
        cache.begin_step([len(text) - 1 for text in texts])
        last = torch.tensor([text[-1:] for text in texts], device=self._device)
        return self._gpt.logits(self._gpt.hidden(last, cache.positions, cache)[:, 0])


def is_faithful(cached: Decoder, uncached: Decoder, lengths: list[int], vocab_size: int) -> bool:
    """Try whether a cache gives the logits of a whole pass, on random texts of these lengths.

    It does not if, say, a layer looks at the token before in some other way than by attention.
    """
    generator = torch.Generator().manual_seed(0)
    texts = [torch.randint(vocab_size, (n,), generator=generator).tolist() for n in lengths]
    try:
        cached([text[:-1] or text for text in texts])
        found = cached(texts)
    except Exception as error:  # a user's layer may fail on a cache in any way
        log.debug("Sampling has no KV cache: %r", error)
        return False
    wanted = uncached(texts).float()
    is_half = found.dtype.itemsize == 2 or torch.is_autocast_enabled(found.device.type)
    tolerance = 3e-2 if is_half else 1e-4
    spread = (wanted - wanted.mean(dim=1, keepdim=True)).norm()
    return bool((found.float() - wanted).norm() <= tolerance * spread)
