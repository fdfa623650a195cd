"""The network's part of a task: scoring and continuing batches of tokens, on one device."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from baton.data.tokenizer import Tokenizer
from baton.inference.sampling import continue_texts, for_varying_lengths, pick
from baton.inference.scoring import BATCH_TOKENS, MOST_LOGITS
from baton.models.network import device_of, logits_and_extra_loss, stock_gpt
from baton.seeds import derive_seed


@dataclass
class Span:
    """Its answer is the log-likelihood of `targets`, and whether each was the likeliest token."""

    inputs: list[int]
    targets: list[int]  # what follows each of the last inputs


@dataclass(frozen=True)
class Decoding:
    max_tokens: int
    until: tuple[str, ...]
    temperature: float  # 0 is greedy
    top_k: int
    top_p: float


@dataclass
class Prompt:
    """Its answer is the new tokens. Those of one batch share their decoding."""

    inputs: list[int]
    decoding: Decoding
    number: int  # seeds its sample, which then does not depend on the batching


Batch = list[Span] | list[Prompt]


class Passes:
    def __init__(
        self,
        network: nn.Module,
        tokenizer: Tokenizer,
        context: int,
        stop_ids: Iterable[int],
        most_tokens: int | None = None,
    ) -> None:
        self.network, self.tokenizer, self.context = network, tokenizer, context
        self._device, self._stop_ids = device_of(network), {tokenizer.eos_id, *stop_ids}
        # As in sampling, Baton's own GPT is called in parts: the head only where it is needed.
        self._gpt = stock_gpt(network)
        self._logit_rows = max(1, MOST_LOGITS // tokenizer.vocab_size)
        limits = BATCH_TOKENS[self._device.type], most_tokens, 0 if self._gpt else self._logit_rows
        self.batch_tokens = min(filter(None, limits))

    @property
    def first_module(self) -> nn.Module:
        """The one whose call begins each pass."""
        return self._gpt.blocks[0] if self._gpt else self.network

    @torch.no_grad()
    def answer(self, batch: Batch) -> list[Any]:
        return self._score(batch) if isinstance(batch[0], Span) else self._continue(batch)

    def idle(self) -> None:
        """A pass for the sake of other ranks, which need this one's shards."""
        self.answer([Span([self.tokenizer.eos_id] * 2, [self.tokenizer.eos_id])])

    @for_varying_lengths()
    def _score(self, spans: list[Span]) -> list[tuple[float, bool]]:
        rows: dict[tuple[int, ...], int] = {}  # choices of one token share their inputs
        places = []
        for span in spans:
            row = rows.setdefault(tuple(span.inputs), len(rows))
            start = len(span.inputs) - len(span.targets)
            places += [(row, start + i, target) for i, target in enumerate(span.targets)]
        # Attention is causal, so padding on the right changes nothing before it.
        inputs = pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
        logits_at = self._forward(inputs.to(self._device))
        scores, hits = [], []
        for some in torch.tensor(places, device=self._device).split(self._logit_rows):
            logits, targets = logits_at(some[:, 0], some[:, 1]).float(), some[:, 2:]
            scores.append(logits.log_softmax(dim=1).gather(1, targets)[:, 0])
            hits.append(logits.argmax(dim=1) == targets[:, 0])
        lengths = [len(span.targets) for span in spans]
        by_span = (torch.cat(parts).cpu().split(lengths) for parts in (scores, hits))
        return [(float(score.sum()), bool(hit.all())) for score, hit in zip(*by_span, strict=True)]

    def _forward(self, inputs: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        """Returns a function from rows and positions to their logits."""
        if gpt := self._gpt:
            hidden = gpt.hidden(inputs)
            return lambda rows, positions: gpt.logits(hidden[rows, positions])
        logits = logits_and_extra_loss(self.network, inputs)[0]
        return lambda rows, positions: logits[rows, positions]

    def _continue(self, prompts: list[Prompt]) -> list[list[int]]:
        how, eos_id = prompts[0].decoding, self.tokenizer.eos_id
        generators = [torch.Generator().manual_seed(derive_seed(p.number)) for p in prompts]
        texts: list[list[int]] = [[] for _ in prompts]
        stopped: list[int] = []

        def choose(logits: Tensor) -> Tensor:
            draws = [torch.rand(1, generator=each, dtype=torch.float64) for each in generators]
            # Deterministic mode refuses CUDA's cumsum, which only sampling needs.
            logits = logits.cpu() if how.temperature else logits
            chosen = pick(logits, torch.stack(draws), how.temperature, how.top_k, how.top_p).cpu()
            chosen[stopped] = eos_id
            return chosen

        for row, token in continue_texts(
            self.network,
            [prompt.inputs for prompt in prompts],
            choose,
            max_tokens=how.max_tokens,
            context=self.context,
            stop_ids=self._stop_ids,
            bos_id=self.tokenizer.bos_id,
        ):
            texts[row].append(token)
            text = self.tokenizer.decode(texts[row])
            if any(stop in text for stop in how.until):
                stopped.append(row)
        return texts


def batched(items: list[Any], most_tokens: int) -> Iterator[list[int]]:
    """The indices of spans or of prompts, with like lengths together so as to pad little."""

    def decoding(item: Span | Prompt) -> Decoding | None:
        return item.decoding if isinstance(item, Prompt) else None

    groups: dict[Decoding | None, list[int]] = {}
    for index in sorted(range(len(items)), key=lambda i: (-len(items[i].inputs), items[i].inputs)):
        groups.setdefault(decoding(items[index]), []).append(index)
    for how, indices in groups.items():
        batch: list[int] = []
        rows = 0
        for index in indices:
            if batch and not how and items[index].inputs == items[batch[-1]].inputs:
                batch.append(index)
                continue
            width = len(items[batch[0] if batch else index].inputs)
            # A token's keys and values take far less room than its activations.
            tokens = (width + how.max_tokens) // 2 if how else width
            if batch and (rows + 1) * tokens > most_tokens:
                yield batch
                batch, rows = [], 0
            batch.append(index)
            rows += 1
        yield batch
