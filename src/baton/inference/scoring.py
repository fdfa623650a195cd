"""Scores documents: every token but a document's first counts once, or a conversation's replies."""

import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from baton.data.chat.conversations import Malformed
from baton.data.chat.template import ChatTemplate
from baton.data.inspect.documents import Document
from baton.errors import BatonError, InputError
from baton.inference.sampling import for_varying_lengths
from baton.models.loss import IGNORE

# Tokens in a forward pass, unless one window is longer.
BATCH_TOKENS = {"cpu": 2048, "cuda": 16_384}
# The most logits to hold at once.
MOST_LOGITS = 2**27
# Characters that show how much text a tokenizer loses, and the length of each excerpt.
SAMPLE_CHARS, EXCERPT_CHARS = 1 << 19, 4096

# (inputs, targets), each (B, T), to the summed loss of the targets that are not IGNORE.
SummedLoss = Callable[[Tensor, Tensor], Tensor]


@dataclass
class ScoringWindow:
    inputs: Tensor
    targets: Tensor
    text_bytes: float  # its share of the document


@dataclass
class Score:
    loss: float  # nats a token
    perplexity: float
    bits_per_byte: float
    tokens: int


def scored_text(document: Document) -> str:
    if isinstance(document, str):
        return document
    replies = (m for m in document["messages"] if m["role"] == "assistant" and m.get("weight") != 0)
    return "".join(message["content"] for message in replies)


def excerpts(documents: list[str]) -> list[str]:
    """All of a small text, or a fixed random sample of a large one."""
    if (total := sum(map(len, documents))) <= SAMPLE_CHARS:
        return documents
    places = [(text, start) for text in documents for start in range(0, len(text), EXCERPT_CHARS)]
    chosen = random.Random(0).sample(places, math.ceil(len(places) * SAMPLE_CHARS / total))
    return [text[start : start + EXCERPT_CHARS] for text, start in chosen]


def windows(
    tokens: Tensor, labels: Tensor, text_bytes: int, context: int, stride: int
) -> Iterator[ScoringWindow]:
    """A window starts every `stride` tokens, and scores only what no earlier window has."""
    total = len(tokens) - 1
    start = scored = 0
    while scored < total:
        stop = min(start + context, total)
        targets = labels[start + 1 : stop + 1].clone()
        targets[: scored - start] = IGNORE
        yield ScoringWindow(tokens[start:stop], targets, text_bytes * (stop - scored) / total)
        start, scored = start + stride, stop


def batches(
    all_windows: Iterable[ScoringWindow], most_tokens: int
) -> Iterator[list[ScoringWindow]]:
    batch: list[ScoringWindow] = []
    longest = 0
    for window in all_windows:
        longest = max(longest, len(window.inputs))
        if batch and longest * (len(batch) + 1) > most_tokens:
            yield batch
            batch, longest = [], len(window.inputs)
        batch.append(window)
    if batch:
        yield batch


@torch.inference_mode()
@for_varying_lengths()
def score(
    summed_loss: SummedLoss,
    encode: Callable[[str], Iterable[int]],
    documents: Sequence[Document],
    *,
    context: int,
    stride: int,
    device: torch.device,
    advance: Callable[[float], None] = lambda text_bytes: None,
    template: ChatTemplate | None = None,
) -> Score:
    """Score the documents, and tell `advance` of each piece of text that is done."""

    def tokens_and_labels(document: Document) -> tuple[Tensor, Tensor]:
        if isinstance(document, str):
            return (tokens := torch.tensor(list(encode(document)), dtype=torch.long)), tokens
        assert template
        try:
            [(ids, is_reply)] = template.encode([document])
        except Malformed as error:
            opening = next((m["content"] for m in document["messages"] if m["role"] == "user"), "")
            raise InputError(f"In the conversation that asks {opening[:60]!r}, {error}.") from error
        tokens = torch.from_numpy(ids).long()
        return tokens, tokens.where(torch.from_numpy(is_reply), IGNORE)

    all_windows = (
        window
        # Like lengths together need little padding.
        for each in sorted(documents, key=lambda document: len(str(document)))
        for window in windows(
            *tokens_and_labels(each), len(scored_text(each).encode()), context, stride
        )
    )
    nats, tokens, text_bytes = 0.0, 0, 0.0
    for batch in batches(all_windows, BATCH_TOKENS[device.type]):
        # Attention is causal, so padding on the right changes nothing before it.
        inputs = pad_sequence([window.inputs for window in batch], batch_first=True)
        targets = pad_sequence([window.targets for window in batch], True, IGNORE)
        nats += summed_loss(inputs.to(device), targets.to(device)).item()
        if not math.isfinite(nats):
            raise BatonError("The model's loss is not finite: its weights have diverged.")
        tokens += int((targets != IGNORE).sum())
        text_bytes += (done := sum(window.text_bytes for window in batch))
        advance(done)
    if not tokens:
        raise InputError(
            "There is nothing to score: no document has two tokens, or a scored reply."
        )
    loss = nats / tokens
    return Score(
        loss, math.exp(min(loss, 700)), nats / math.log(2) / (text_bytes or math.nan), tokens
    )
