"""From rows to blocks of documents, which are what is tokenized, cached and shuffled."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from baton.data.formats.readers import Piece
from baton.data.sampling.shuffles import spread
from baton.data.tokenizer import Tokenizer

BLOCK_CHARS = 256 << 10
Tokens = NDArray[np.unsignedinteger]
# The two highest bits of a token of 32: a document begins with it, and it is no target.
BEGINS, UNSCORED = np.uint32(1 << 31), np.uint32(1 << 30)
_SHORTEST_PASSAGE = 2048
_SEPARATOR = b"\xff"  # It never occurs in UTF-8.


@dataclass
class DocumentBlock:
    documents: list[str]
    unfinished: bool = False  # The last document goes on in the next block.

    @property
    def chars(self) -> int:
        return sum(map(len, self.documents))

    def to_bytes(self) -> bytes:
        return _SEPARATOR.join([b"%d" % self.unfinished, *map(str.encode, self.documents)])

    @classmethod
    def from_bytes(cls, data: bytes) -> "DocumentBlock":
        flag, *documents = data.split(_SEPARATOR)
        return cls([document.decode() for document in documents], flag == b"1")

    def hold_out(
        self, least: int, most: int, address: tuple[int, ...], may_cut: bool = True
    ) -> tuple["DocumentBlock", "DocumentBlock"]:
        """Split into (training, validation): whole documents from all over it, if they fit."""
        if least >= self.chars:
            return DocumentBlock([]), DocumentBlock(self.documents)
        lengths = [len(text) for text in self.documents[: len(self.documents) - self.unfinished]]
        held, chars = set(), 0
        for index in spread(len(lengths), "held-out", *address).tolist():
            if chars < least and 0 < lengths[index] <= most - chars:
                held.add(index)
                chars += lengths[index]
        bearable = min(2 * most, self.chars // 4) if may_cut else self.chars // 2
        if not held and 0 < min(lengths, default=0) <= bearable:
            held, chars = {lengths.index(min(lengths))}, min(lengths)
        training, validation = self.without(held)
        if may_cut and 2 * chars < least:
            longest = max(range(len(training.documents)), key=lambda n: len(training.documents[n]))
            training.documents[longest], passages = _cut_out(
                training.documents[longest], least - chars
            )
            validation.documents += passages
        return training, validation

    def without(self, held: set[int]) -> tuple["DocumentBlock", "DocumentBlock"]:
        kept = [text for index, text in enumerate(self.documents) if index not in held]
        return DocumentBlock(kept, self.unfinished), DocumentBlock(
            [self.documents[n] for n in sorted(held)]
        )


def _cut_out(text: str, chars: int) -> tuple[str, list[str]]:
    """What remains of a text, and evenly spaced passages of it, in whole lines where it has any."""
    count = max(1, min(16, chars // _SHORTEST_PASSAGE))
    length, kept, passages, end = min(chars, len(text) // 2) // count, [], [], 0
    for number in range(count):
        start = len(text) * number // count
        start = text.rfind("\n", max(end, start - length // 2), start) + 1 or start
        kept.append(text[end:start])
        end = text.rfind("\n", start + length // 2, start + length) + 1 or start + length
        passages.append(text[start:end])
    return "".join([*kept, text[end:]]), [passage for passage in passages if passage]


def block_size(order: int | None) -> int:
    """Order 2 cuts text finer, since its first step waits for many blocks to be tokenized."""
    return BLOCK_CHARS if order == 1 else BLOCK_CHARS // 2


def token_dtype(tokenizer: Tokenizer) -> np.dtype[np.unsignedinteger]:
    return np.dtype("<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4")


def cut_blocks(pieces: Iterable[Piece], size: int) -> Iterator[DocumentBlock]:
    """Blocks by length of decoded text. It never reads a piece ahead, so bookmarks hold."""
    for batch in in_batches(pieces, size):
        documents: list[list[str]] = [[]]
        for piece in batch:
            documents[-1].append(piece.text)
            if piece.ends_document:
                documents.append([])
        yield DocumentBlock(["".join(texts) for texts in documents if texts], bool(documents[-1]))


def in_batches(pieces: Iterable[Piece], size: int) -> Iterator[list[Piece]]:
    batch, chars = [], 0
    for piece in pieces:
        batch.append(piece)
        if (chars := chars + len(piece.text)) >= size:
            yield batch
            batch, chars = [], 0
    if batch:
        yield batch
