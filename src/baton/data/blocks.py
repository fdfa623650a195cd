"""From rows to blocks of documents, which are what is tokenized, cached and shuffled."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from baton.data.readers import PIECE_CHARS, Piece
from baton.data.shuffles import spread
from baton.data.tokenizer import Tokenizer

BLOCK_CHARS = 256 << 10
Tokens = NDArray[np.unsignedinteger]
_SHORTEST_PASSAGE = 2048
_BETWEEN_WORDS = re.compile(r"(?<=\w) \w")
_SEPARATOR = b"\xff"  # It never occurs in UTF-8.


@dataclass
class Block:
    documents: list[str]
    unfinished: bool = False  # The last document goes on in the next block.

    @property
    def chars(self) -> int:
        return sum(map(len, self.documents))

    def to_bytes(self) -> bytes:
        return _SEPARATOR.join([b"%d" % self.unfinished, *map(str.encode, self.documents)])

    @classmethod
    def from_bytes(cls, data: bytes) -> "Block":
        flag, *documents = data.split(_SEPARATOR)
        return cls([document.decode() for document in documents], flag == b"1")

    def tokenize(self, tokenizer: Tokenizer) -> Tokens:
        """The documents' ids, with end-of-text after each that ends here."""
        dtype = token_dtype(tokenizer)
        ends = [True] * (len(self.documents) - 1) + [not self.unfinished]
        pieces = (
            p for text, end in zip(self.documents, ends, strict=False) for p in _slices(text, end)
        )
        arrays, end = [np.empty(0, dtype)], np.array([tokenizer.eos_id], dtype)
        for batch in _batches(pieces, BLOCK_CHARS):
            encoded = tokenizer.encode_arrays([piece.text for piece in batch])
            for piece, ids in zip(batch, encoded, strict=True):
                arrays += [ids, end] if piece.ends_document else [ids]
        return np.concatenate(arrays, dtype=dtype, casting="unsafe")

    def hold_out(self, least: int, most: int, address: tuple[int, ...]) -> tuple["Block", "Block"]:
        """Split into (training, validation): whole documents from all over it, if they fit."""
        if least >= self.chars:
            return Block([]), Block(self.documents)
        lengths = [len(text) for text in self.documents[: len(self.documents) - self.unfinished]]
        held, chars = set(), 0
        for index in spread(len(lengths), "held-out", *address).tolist():
            if chars < least and 0 < lengths[index] <= most - chars:
                held.add(index)
                chars += lengths[index]
        if not held and 0 < min(lengths, default=0) <= min(2 * most, self.chars // 4):
            held, chars = {lengths.index(min(lengths))}, min(lengths)
        training, validation = self.without(held)
        if 2 * chars < least:
            longest = max(range(len(training.documents)), key=lambda n: len(training.documents[n]))
            training.documents[longest], passages = _cut_out(
                training.documents[longest], least - chars
            )
            validation.documents += passages
        return training, validation

    def without(self, held: set[int]) -> tuple["Block", "Block"]:
        kept = [text for index, text in enumerate(self.documents) if index not in held]
        return Block(kept, self.unfinished), Block([self.documents[n] for n in sorted(held)])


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


def cut_blocks(pieces: Iterable[Piece], size: int) -> Iterator[Block]:
    """Blocks by length of decoded text. It never reads a piece ahead, so bookmarks hold."""
    for batch in _batches(pieces, size):
        documents: list[list[str]] = [[]]
        for piece in batch:
            documents[-1].append(piece.text)
            if piece.ends_document:
                documents.append([])
        yield Block(["".join(texts) for texts in documents if texts], bool(documents[-1]))


def _batches(pieces: Iterable[Piece], size: int) -> Iterator[list[Piece]]:
    batch, chars = [], 0
    for piece in pieces:
        batch.append(piece)
        if (chars := chars + len(piece.text)) >= size:
            yield batch
            batch, chars = [], 0
    if batch:
        yield batch


def _slices(text: str, ends_document: bool) -> Iterator[Piece]:
    """Cut a long text between words, to bound the tokenizer's memory and use all its threads."""
    start = 0
    while len(text) - start > 2 * PIECE_CHARS:
        gap = _BETWEEN_WORDS.search(text, start + PIECE_CHARS, start + 2 * PIECE_CHARS)
        end = gap.start() if gap else start + PIECE_CHARS
        yield Piece(text[start:end], ends_document=False)
        start = end
    yield Piece(text[start:], ends_document)
