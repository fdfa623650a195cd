"""From rows to blocks of documents, which are what is tokenized, cached and shuffled."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from baton.data.readers import PIECE_CHARS, Piece
from baton.data.tokenizer import Tokenizer

BLOCK_CHARS = 256 << 10
Tokens = NDArray[np.unsignedinteger]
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
        arrays = [np.empty(0, dtype)]
        for batch in _batches(pieces):
            encoded = tokenizer.encode_batch([piece.text for piece in batch])
            for piece, ids in zip(batch, encoded, strict=True):
                if piece.ends_document:
                    ids.append(tokenizer.eos_id)
            arrays.append(np.fromiter(chain.from_iterable(encoded), dtype))
        return np.concatenate(arrays)

    def hold_out(self, chars: int) -> tuple["Block", "Block"]:
        """Split into (training, validation), the second about `chars` long."""
        kept, held = list(self.documents), []
        whole = range(len(kept) - self.unfinished)
        for index in whole:
            if 0 < len(kept[index]) <= chars:
                held.append(index)
                chars -= len(kept[index])
        if not held and len(whole) >= 5:
            held = [min(whole, key=lambda index: len(kept[index]))]
        if held:
            chosen = set(held)
            training = [text for index, text in enumerate(kept) if index not in chosen]
            return Block(training, self.unfinished), Block([kept[index] for index in held])
        # Too few documents to spare one: take the first lines of the first.
        cut = kept[0].rfind("\n", chars // 2, chars) + 1 or chars
        return Block([kept[0][cut:], *kept[1:]], self.unfinished), Block([kept[0][:cut]])


def token_dtype(tokenizer: Tokenizer) -> np.dtype[np.unsignedinteger]:
    return np.dtype("<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4")


def cut_blocks(pieces: Iterable[Piece]) -> Iterator[Block]:
    """Blocks by length of decoded text. It never reads a piece ahead, so bookmarks hold."""
    for batch in _batches(pieces):
        documents: list[list[str]] = [[]]
        for piece in batch:
            documents[-1].append(piece.text)
            if piece.ends_document:
                documents.append([])
        yield Block(["".join(texts) for texts in documents if texts], bool(documents[-1]))


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, chars = [], 0
    for piece in pieces:
        batch.append(piece)
        if (chars := chars + len(piece.text)) >= BLOCK_CHARS:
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
