"""Which file a token of a block came from. A bundle's block has the documents of several."""

import logging
from bisect import bisect_right
from collections.abc import Iterator
from functools import cache
from itertools import groupby, islice

from baton.data.corpus.blocks import DocumentBlock, in_batches
from baton.data.corpus.source import Address, front_to_back
from baton.data.corpus.text_source import TextSource
from baton.data.formats.readers import Bookmark, Piece, Reader
from baton.data.formats.separator import split_at
from baton.data.sampling.stream import CorpusReader
from baton.errors import BatonError

log = logging.getLogger(__name__)

UNKNOWN = None
Files = list[str | None]


class _Distinct(str):
    """Never the same object as an equal text, which another file may hold."""


class BlockFiles:
    def __init__(self, stream: CorpusReader) -> None:
        self._stream, self._stretches = stream, cache(self._find_stretches)
        self._bundles: dict[int, tuple[list[Files], Iterator[Files]]] = {}

    def file_at(self, address: Address, offset: int) -> str | None:
        borders, files = self._stretches(address)
        return files[bisect_right(borders, offset)]

    def _find_stretches(self, address: Address) -> tuple[list[int], Files]:
        """The offsets at which the file changes, and the files between them."""
        source = self._stream.train
        if not isinstance(source, TextSource):
            return [], [str(self._stream.splits["train"].files[address[0]])]
        if len(set(files := self._of_documents(source, address))) == 1:
            return [], files[:1]
        block = source.text(address)
        block.documents = documents = list[str](map(_Distinct, block.documents))
        if address in source.held_out():
            block, held = source.divide(address, block)
            gone = set(map(id, held.documents))
            files = [f for f, text in zip(files, documents, strict=True) if id(text) not in gone]
        runs, ends, done = [(file, len([*run])) for file, run in groupby(files)], [0], 0
        for _, count in runs:
            texts = block.documents[done : (done := done + count)]
            tokens = source.encoder.encode(
                DocumentBlock(texts, block.unfinished and done == len(files))
            )
            ends.append(ends[-1] + len(tokens))
        if ends[-1] != len(source.tokens([address])[0]):  # another `tokenizers` made the cache
            return [], [UNKNOWN]
        return ends[1:-1], [file for file, _ in runs]

    def _of_documents(self, source: TextSource, address: Address) -> Files:
        """Each document's file, or one for them all."""
        unit, part, number = address
        [file, *others] = source.parts.units[unit]
        if self._stream.config.rows == "wikitext" and unit + 1 < source.units:
            if next(front_to_back(source, (unit, part, number + 1)), [None])[0] == unit:
                return [str(file)]
            # A file's last article may run on into the next file.
            return [*(str(file) for _ in source.text(address).documents[1:]), UNKNOWN]
        if not others:
            return [str(file)]
        if source.parts.takes_bookmarks(unit):
            return next(self._by_block(source.reader_at(address)))
        blocks, unread = self._bundles.setdefault(
            unit, ([], self._by_block(source.parts.reader(unit, part, Bookmark())))
        )
        try:
            blocks += islice(unread, max(0, number + 1 - len(blocks)))
        except BatonError as error:  # the cache has the text of files that are out of reach
            log.warning("Some tokens were not traced to their files. %s", error)
        return blocks[number] if number < len(blocks) else [UNKNOWN]

    def _by_block(self, reader: Reader) -> Iterator[Files]:
        """Neither splitting nor batching reads ahead, so the reader is at each piece's file."""
        separator, files = self._stream.config.separator, list[str]()

        def noted(piece: Piece) -> Piece:
            files.append(str(reader.file))
            return piece

        pieces = filter(None, split_at(separator, reader) if separator else reader)
        for batch in in_batches(map(noted, pieces), self._stream.train.block_size):
            begins = [True, *(piece.ends_document for piece in batch)]
            yield [file for file, is_first in zip(files, begins, strict=False) if is_first]
            files.clear()
