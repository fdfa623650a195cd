"""From a block's documents to the tokens that are cached: text, or conversations."""

import json
import re
from collections.abc import Iterator

import numpy as np

from baton.config.schema import DataConfig
from baton.data.chat.template import ChatTemplate
from baton.data.corpus.blocks import (
    BEGINS,
    BLOCK_CHARS,
    UNSCORED,
    DocumentBlock,
    Tokens,
    in_batches,
    token_dtype,
)
from baton.data.corpus.cache import fingerprint
from baton.data.formats.readers import PIECE_CHARS, Piece
from baton.data.tokenizer import Tokenizer

_BETWEEN_WORDS = re.compile(r"(?<=\w) \w")


class TextEncoder:
    """BOS before each document, if the model expects it, and end-of-text after."""

    def __init__(self, tokenizer: Tokenizer, config: DataConfig) -> None:
        self._tokenizer = tokenizer.finding_specials(config.special_tokens)
        self._bos = None if config.order == 1 else tokenizer.bos_id
        # Otherwise a document begins after each end-of-text, and the cache need not say so.
        is_ambiguous = config.special_tokens or self._bos == tokenizer.eos_id
        self.marks_starts = config.mask_documents and is_ambiguous
        self.dtype = np.dtype("<u4") if self.marks_starts else token_dtype(tokenizer)
        self.key = tokenizer.cache_key
        if config.special_tokens or self._bos is not None:
            self.key = fingerprint(self.key, self._bos, config.special_tokens, self.marks_starts)

    def encode(self, block: DocumentBlock) -> Tokens:
        ends = [True] * (len(block.documents) - 1) + [not block.unfinished]
        pieces = (
            p for text, end in zip(block.documents, ends, strict=False) for p in _slices(text, end)
        )
        tokenizer, bos, eos = self._tokenizer, self._bos, self._tokenizer.eos_id
        first, last = (np.array([] if i is None else [i], self.dtype) for i in (bos, eos))
        arrays, starts, begins = [last[:0]], [], True
        for batch in in_batches(pieces, BLOCK_CHARS):
            encoded = tokenizer.encode_arrays([piece.text for piece in batch])
            for piece, ids in zip(batch, encoded, strict=True):
                if begins:
                    starts.append(len(arrays) - 1)
                    arrays += [first] if tokenizer.lacks_bos(ids) else []
                arrays.append(ids)
                if (begins := piece.ends_document) and not (
                    tokenizer.finds_specials and eos in ids[-1:]
                ):
                    arrays.append(last)
        tokens = np.concatenate(arrays, dtype=self.dtype, casting="unsafe")
        if self.marks_starts:
            places = np.cumsum([*map(len, arrays)])[starts]
            tokens[places[places < len(tokens)]] |= BEGINS
        return tokens


class ChatEncoder:
    """Each conversation as its template gives it, with all but the replies marked as unscored."""

    marks_starts, dtype = True, np.dtype("<u4")

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.template = ChatTemplate(tokenizer)
        reading = self.template.source, tokenizer.roles, tokenizer.chat_splitting
        self.key = fingerprint(tokenizer.cache_key, *reading)

    def encode(self, block: DocumentBlock) -> Tokens:
        arrays = [np.empty(0, self.dtype)]
        for ids, scored in self.template.encode([*map(json.loads, block.documents)]):
            ids[~scored] |= UNSCORED
            ids[:1] |= BEGINS | UNSCORED  # what comes before it is another conversation
            arrays.append(ids)
        return np.concatenate(arrays)


def _slices(text: str, ends_document: bool) -> Iterator[Piece]:
    """Cut a long text between words, to bound the tokenizer's memory and use all its threads."""
    start = 0
    while len(text) - start > 2 * PIECE_CHARS:
        gap = _BETWEEN_WORDS.search(text, start + PIECE_CHARS, start + 2 * PIECE_CHARS)
        end = gap.start() if gap else start + PIECE_CHARS
        yield Piece(text[start:end], ends_document=False)
        start = end
    yield Piece(text[start:], ends_document)
