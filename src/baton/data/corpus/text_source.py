"""A split's text as blocks of tokens, made on demand and shared through the cache."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

import numpy as np
import zstandard
from numpy.typing import NDArray

from baton.cancellation import heartbeat, parallel_map, sleep, spawn
from baton.config.schema import DataConfig
from baton.data.chat.conversations import Malformed
from baton.data.corpus.blocks import DocumentBlock, Tokens, block_size, cut_blocks
from baton.data.corpus.cache import DiskCache, cache_root, fingerprint
from baton.data.corpus.encoders import ChatEncoder, TextEncoder
from baton.data.corpus.manifest import Split
from baton.data.corpus.parts import Parts
from baton.data.corpus.source import MOST_UNITS_AT_ONCE, Address, HeldOut, front_to_back
from baton.data.formats.readers import Bookmark, Piece, Reader
from baton.data.notes import Tally
from baton.data.tokenizer import Tokenizer
from baton.errors import BatonError
from baton.storage.hub import Downloader

# How long another process may hold a claim before this one does the work as well.
TOKENIZING_PATIENCE = 20.0
READING_PATIENCE = 120.0
SLOW_PART_BYTES = 8 << 20  # A larger one would take too long to download at the start.


class TextSource:
    """A part is scanned once, to find its blocks; a block is tokenized once, when it is wanted.

    The scan leaves an index. Where the file cannot be entered at a block, because it is remote,
    compressed, CSV or Parquet, the scan also leaves each block's text in the cache as it goes.
    """

    def __init__(
        self,
        split: Split,
        config: DataConfig,
        tokenizer: Tokenizer,
        downloader: Downloader,
        threads: int = 2,
    ) -> None:
        self._threads, self.is_chat = threads, config.rows == "chat"
        self.encoder = ChatEncoder(tokenizer) if self.is_chat else TextEncoder(tokenizer, config)
        self.marks_starts = self.encoder.marks_starts
        self.parts = parts = Parts(split.files, config, downloader, self.remember)
        reading = [config.text_field, config.rows, config.encoding, config.delimiter]
        reading += [config.separator] if config.separator else []
        name = fingerprint(config.order, split.digest, config.source, reading)
        self.cache = DiskCache(cache_root(config), name)
        self._indexes: dict[tuple[int, int], dict[str, Any]] = {}
        self._scans: dict[tuple[int, int], Future[None]] = {}
        self.units, self.block_size = len(parts.units), block_size(config.order)
        self.unit_sizes: Sequence[int] = [parts.unit_size(unit) for unit in range(self.units)]
        self.is_small = parts.is_small and self.units <= MOST_UNITS_AT_ONCE
        self.is_dataset = config.source == "huggingface"
        # A download mostly waits. A scan of a local file mostly holds the interpreter's lock.
        self.width = 32 if split.files[0].remote else 2
        self.tally, self.token_bytes = Tally(), self.encoder.dtype.itemsize
        self.held_out: Callable[[], HeldOut] = dict

    def may_divide(self, unit: int) -> bool:
        return self.parts.may_divide(unit)

    def part_sizes(self, unit: int) -> Sequence[int]:
        return self.parts.sizes(unit)

    def block_sizes(self, unit: int, part: int) -> NDArray[np.int32]:
        return np.array(self._scanned(unit, part)["chars"], np.int32)

    def block_chars(self, address: Address) -> int | None:
        unit, part, block = address
        # A copy of the text answers before the scan, and so the download, has ended.
        found = self._await(unit, part, lambda: self._index(unit, part) or self._copy(address))
        if isinstance(found, DocumentBlock):
            return found.chars
        if block < len(found["chars"]):
            return int(found["chars"][block])
        return None

    def is_slow_to_scan(self, unit: int, part: int) -> bool:
        """Of a local copy too, so that it gives the Hub's batches."""
        return self.is_dataset and self.part_sizes(unit)[part] > SLOW_PART_BYTES

    def finish_part(self, unit: int, part: int) -> None:
        index = self._scanned(unit, part)
        self.tally.add(skipped=index["skipped"], mended=index.get("mended", 0))

    def tokens(self, addresses: list[Address]) -> list[Tokens]:
        """Ranks want the same blocks together. Each takes what is unclaimed, then the others'."""
        keys = [self._token_key(address) for address in addresses]
        found = [self.cache.get(key) for key in keys]
        deadline = time.monotonic() + TOKENIZING_PATIENCE

        def attempt(index: int) -> None:
            encode, insist = partial(self._encode, addresses[index]), time.monotonic() > deadline
            found[index] = self._try_making(keys[index], encode, insist)

        while missing := [index for index, data in enumerate(found) if data is None]:
            parallel_map(attempt, missing, self._threads)
            if None in found:
                sleep(0.1)  # About a block's time. Asking more often only costs.
        return [np.frombuffer(data or b"", self.encoder.dtype) for data in found]

    def documents(self) -> Iterator[str]:
        head = ""
        for block in map(self.text, front_to_back(self)):
            texts = [head + block.documents[0], *block.documents[1:]]
            head = texts.pop() if block.unfinished else ""
            yield from texts

    def held_out_blocks(self) -> Iterator[DocumentBlock]:
        for address in self.held_out():
            yield self.divide(address)[1]

    def held_out_tokens(self) -> Iterator[Tokens]:
        def encode() -> bytes:
            blocks = zip(self.held_out_blocks(), self.held_out(), strict=False)
            return b"".join(self.tokenize(*each).tobytes() for each in blocks)

        data = self.remember(f"{self.held_out_key()}/{self.encoder.key}", encode)
        yield np.frombuffer(data, self.encoder.dtype)

    def held_out_key(self, address: Address | None = None) -> str:
        """In the cache: of what training keeps of a block, or of all that is held out."""
        held = self.held_out()
        return f"kept/{held[address]}" if address else f"held-out/{fingerprint([*held.items()])}"

    def divide(
        self, address: Address, block: DocumentBlock | None = None
    ) -> tuple[DocumentBlock, DocumentBlock]:
        """`block` is the text at `address`, if that is at hand."""
        block = block or self.text(address)
        return block.hold_out(*self.held_out()[address], address, not self.is_chat)

    def _token_key(self, address: Address) -> str:
        kind = self.held_out_key(address) if address in self.held_out() else "tokens"
        return f"{kind}/{self.encoder.key}/{address}"

    def _encode(self, address: Address) -> bytes:
        block = self.divide(address)[0] if address in self.held_out() else self.text(address)
        return self.tokenize(block, address).tobytes()

    def tokenize(self, block: DocumentBlock, address: Address) -> Tokens:
        """Some or all of the documents that are at `address`."""
        try:
            return self.encoder.encode(block)
        except Malformed:
            ours, encode = set(block.documents), self.encoder.encode
            self.parts.locate(
                *address[:2], lambda text: text in ours and encode(DocumentBlock([text]))
            )
            raise

    def text(self, address: Address) -> DocumentBlock:
        unit, part, _ = address
        if not self.parts.takes_bookmarks(unit):
            copy: DocumentBlock = self._await(unit, part, lambda: self._copy(address))
            return copy
        self._check_unchanged(unit)
        return next(cut_blocks(filter(None, self.reader_at(address)), self.block_size))

    def reader_at(self, address: Address) -> Reader:
        """For a unit that takes bookmarks."""
        unit, part, block = address
        start = Bookmark(*self._scanned(unit, part)["bookmarks"][block])
        return self.parts.reader(unit, part, start)

    def _copy(self, address: Address) -> DocumentBlock | None:
        data = self.cache.get(f"text/{address}")
        return None if data is None else DocumentBlock.from_bytes(zstandard.decompress(data))

    def _index(self, unit: int, part: int) -> dict[str, Any] | None:
        index = self._indexes.get((unit, part)) or self.cache.get_json(f"index/{unit}/{part}")
        if index:
            if len(self._indexes) > 2 * MOST_UNITS_AT_ONCE:
                self._indexes.clear()
            self._indexes[unit, part] = index
        return index or None

    def _scanned(self, unit: int, part: int) -> dict[str, Any]:
        index: dict[str, Any] = self._await(unit, part, lambda: self._index(unit, part))
        return index

    def _await(self, unit: int, part: int, look: Callable[[], Any]) -> Any:
        """Wait for something that a scan of the part leaves, here or in another process."""
        started = time.monotonic()
        while (found := look()) is None:
            if (scan := self._scans.get((unit, part))) is None:
                insist = time.monotonic() - started > READING_PATIENCE
                scan = spawn(partial(self._scan_if_unclaimed, unit, part, look, insist))
                self._scans[unit, part] = scan
            # A scan that failed further on has still left the blocks before the fault.
            if wait([scan], 0.02).done:
                self._scans.pop((unit, part), None)
                if look() is None:
                    scan.result()
            heartbeat()
        if (scan := self._scans.get((unit, part))) and scan.done() and not scan.exception():
            self._scans.pop((unit, part), None)
        return found

    def _scan_if_unclaimed(
        self, unit: int, part: int, look: Callable[[], Any], insist: bool
    ) -> None:
        with self.cache.claim(f"scan/{unit}/{part}") as ours:
            if not (ours or insist):
                sleep(0.05)
            elif look() is None:
                self._scan(unit, part)
                if look() is None:
                    raise BatonError(
                        f"The cache in {self.cache.folder} loses what is written to it."
                    )

    def _scan(self, unit: int, part: int) -> None:
        index: dict[str, Any] = {"chars": [], "bookmarks": [Bookmark()], "skipped": 0, "mended": 0}

        def texts(pieces: Iterable[Piece | None]) -> Iterator[Piece]:
            for piece in pieces:
                if piece is None:
                    index["skipped"] += 1
                else:
                    index["mended"] += piece.mended
                    yield piece

        self._check_unchanged(unit)
        reader = (
            self.parts.reader(unit, part, Bookmark()) if self.parts.takes_bookmarks(unit) else None
        )
        compressor = zstandard.ZstdCompressor(level=-1)
        pieces = texts(reader or self.parts.pieces(unit, part))
        for number, block in enumerate(cut_blocks(pieces, self.block_size)):
            heartbeat()
            index["chars"].append(block.chars)
            if reader:
                index["bookmarks"].append(reader.bookmark())
            elif self.cache.get(key := f"text/{(unit, part, number)}") is None:
                self.cache.put(key, compressor.compress(block.to_bytes()))
        self.cache.put_json(f"index/{unit}/{part}", index)

    def _check_unchanged(self, unit: int) -> None:
        for file in self.parts.units[unit]:
            file.check_unchanged()

    def remember(self, key: str, make: Callable[[], bytes]) -> bytes:
        deadline = time.monotonic() + READING_PATIENCE
        data = self.cache.get(key)
        while data is None:
            if (data := self._try_making(key, make, insist=time.monotonic() > deadline)) is None:
                sleep(0.02)
        return data

    def _try_making(self, key: str, make: Callable[[], bytes], insist: bool) -> bytes | None:
        """The entry, unless another process is making it."""
        heartbeat()
        with self.cache.claim(key) as ours:
            data = self.cache.get(key)
            if data is None and (ours or insist):
                self.cache.put(key, data := make())
        return data
