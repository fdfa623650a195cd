"""Measures a model's loss on documents.

Every token of a text counts once, except the first. In a conversation only the replies count.
"""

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

# The most tokens in a forward pass, by the type of device. A longer window gets a pass of its own.
BATCH_TOKENS = {"cpu": 2048, "cuda": 16_384}
# The most logits to hold in memory at once.
MOST_LOGITS = 2**27
# The size of the sample that shows how much text a tokenizer loses, and of each excerpt in it.
SAMPLE_CHARS = 2**19
EXCERPT_CHARS = 4096

# Takes inputs and targets of shape (B, T), and sums the loss of the targets that are not IGNORE.
SummedLoss = Callable[[Tensor, Tensor], Tensor]


@dataclass
class ScoringWindow:
    """A piece of a document that fits the model's context."""

    inputs: Tensor
    targets: Tensor
    text_bytes: float  # The window's share of the document's bytes.


@dataclass
class Score:
    loss: float  # In nats per token.
    perplexity: float
    bits_per_byte: float
    tokens: int


def scored_text(document: Document) -> str:
    """Return the part of a document that counts: all of a text, or a conversation's replies."""
    if isinstance(document, str):
        return document
    return "".join(
        message["content"]
        for message in document["messages"]
        if message["role"] == "assistant" and message.get("weight") != 0
    )


def excerpts(documents: list[str]) -> list[str]:
    """Return the documents whole if they are short, or else a fixed random sample of their text."""
    total_chars = sum(len(text) for text in documents)
    if total_chars <= SAMPLE_CHARS:
        return documents
    places = [(text, start) for text in documents for start in range(0, len(text), EXCERPT_CHARS)]
    count = math.ceil(len(places) * SAMPLE_CHARS / total_chars)
    chosen = random.Random(0).sample(places, count)
    return [text[start : start + EXCERPT_CHARS] for text, start in chosen]


def windows(
    tokens: Tensor, labels: Tensor, text_bytes: float, context: int, stride: int
) -> Iterator[ScoringWindow]:
    """Cut a document into windows of `context` tokens, which start `stride` tokens apart.

    `labels` are the tokens, with IGNORE for those that do not count. Where windows overlap, the
    earlier one scores the targets.
    """
    total = len(tokens) - 1
    start = 0
    scored = 0
    while scored < total:
        stop = min(start + context, total)
        targets = labels[start + 1 : stop + 1].clone()
        targets[: scored - start] = IGNORE
        yield ScoringWindow(tokens[start:stop], targets, text_bytes * (stop - scored) / total)
        start += stride
        scored = stop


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
    """Return the score of a model, given as its `summed_loss`, on all the documents together.

    `encode` tokenizes texts, and `template` conversations. After each batch, `advance` receives
    the number of bytes of text that the batch covered.
    """

    def all_windows() -> Iterator[ScoringWindow]:
        # Documents of like length need little padding when they share a batch.
        for document in sorted(documents, key=lambda document: len(str(document))):
            examples = _tokens_and_labels(document, encode, template)
            text_bytes = len(scored_text(document).encode()) / len(examples)
            for tokens, labels in examples:
                yield from windows(tokens, labels, text_bytes, context, stride)

    total_nats = 0.0
    total_tokens = 0
    total_bytes = 0.0
    for batch in _batches(all_windows(), BATCH_TOKENS[device.type]):
        # Attention is causal, so padding on the right changes nothing before it.
        inputs = pad_sequence([window.inputs for window in batch], batch_first=True)
        targets = pad_sequence(
            [window.targets for window in batch], batch_first=True, padding_value=IGNORE
        )
        total_nats += summed_loss(inputs.to(device), targets.to(device)).item()
        if not math.isfinite(total_nats):
            raise BatonError("The model's loss is not finite: its weights have diverged.")
        total_tokens += int((targets != IGNORE).sum())
        batch_bytes = sum(window.text_bytes for window in batch)
        total_bytes += batch_bytes
        advance(batch_bytes)
    if not total_tokens:
        raise InputError(
            "There is nothing to score: no document has two tokens, or a scored reply."
        )
    loss = total_nats / total_tokens
    return Score(
        loss=loss,
        perplexity=math.exp(min(loss, 700)),  # `exp` overflows a little above 700.
        # Empty replies have end-of-turn tokens to score, but no bytes.
        bits_per_byte=total_nats / math.log(2) / (total_bytes or math.nan),
        tokens=total_tokens,
    )


def _tokens_and_labels(
    document: Document, encode: Callable[[str], Iterable[int]], template: ChatTemplate | None
) -> list[tuple[Tensor, Tensor]]:
    """Return one pair for a text, and one for each of a conversation's examples."""
    if isinstance(document, str):
        tokens = torch.tensor(list(encode(document)), dtype=torch.long)
        return [(tokens, tokens)]
    assert template
    try:
        examples = template.encode_examples([document])
    except Malformed as error:
        questions = (turn["content"] for turn in document["messages"] if turn["role"] == "user")
        opening = next(questions, "")
        raise InputError(f"In the conversation that asks {opening[:60]!r}, {error}.") from error
    pairs = []
    for ids, is_reply in examples:
        tokens = torch.from_numpy(ids).long()
        pairs.append((tokens, tokens.where(torch.from_numpy(is_reply), IGNORE)))
    return pairs


def _batches(
    all_windows: Iterable[ScoringWindow], most_tokens: int
) -> Iterator[list[ScoringWindow]]:
    """Group the windows, in order, so that a padded batch has at most `most_tokens` tokens."""
    batch: list[ScoringWindow] = []
    longest = 0
    for window in all_windows:
        longest = max(longest, len(window.inputs))
        if batch and longest * (len(batch) + 1) > most_tokens:
            yield batch
            batch = []
            longest = len(window.inputs)
        batch.append(window)
    if batch:
        yield batch
