"""A pinned corpus opened for reading: what training and `baton prepare` have in common."""

import json
import logging
import threading
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from baton.config.schema import DataConfig
from baton.data import held_out, order_1
from baton.data.blocks import Tokens
from baton.data.corpus import Pin, Split, naming, open_splits, pins_by_source
from baton.data.notes import say_once
from baton.data.order import MOST_LANES, Order, Place
from baton.data.packing import Packing, Sequences, Window, join
from baton.data.source import HeldOut, Source, evenly_spaced, front_to_back, total_chars
from baton.data.text_source import TextSource
from baton.data.token_source import CHARS_A_TOKEN, TokenSource
from baton.data.tokenizer import Tokenizer, warn_if_lossy
from baton.errors import InputError
from baton.hub import Downloader
from baton.threads import Stop

LOOKAHEAD_TOKENS = 2 << 20
_SAMPLE_CHARS = 64 << 10
_END_MARKERS = ("<|endoftext|>", "<|end_of_text|>")


def lookahead_batches(config: DataConfig) -> int:
    """How many batches wait ready."""
    return max(2, min(256, LOOKAHEAD_TOKENS // (config.batch_size * config.seq_len)))


@dataclass
class Survey:
    """What a few places in a corpus say of the whole."""

    chars: int
    tokens: int
    lost_share: float = 0.0  # Of the text, by the tokenizer.
    marker: str | None = None  # One that seems to part its documents.


def open_streams(
    config: DataConfig, tokenizer: Tokenizer, pin: Pin, stop: Stop, threads: int = 2
) -> dict[str, "Stream"]:
    pins = pins_by_source(pin)
    return {
        name: Stream(each, tokenizer, pins[name], stop, threads, name, config.trains_on(name))
        for name, each in config.sources().items()
    }


class Stream:
    def __init__(
        self,
        config: DataConfig,
        tokenizer: Tokenizer,
        pin: Pin,
        stop: Stop,
        threads: int = 2,
        name: str = "",
        is_trained_on: bool = True,
    ) -> None:
        self.config = config = replace(config, order=pin["version"])
        self._tokenizer = tokenizer.as_release_1() if config.order == 1 else tokenizer
        self._stop, self._threads, self.name, self.is_trained_on = (
            stop,
            threads,
            name,
            is_trained_on,
        )
        self.downloader = Downloader(config.retry_minutes, stop)
        self.splits = open_splits(config, pin, stop.check)
        self.sources = {split: self._open(files) for split, files in self.splits.items()}
        self.train = self.sources["train"]
        if "validation" not in self.splits:
            self.train.held_out = _once(lambda: self._held_out(pin))

    def order(self, seed: int) -> Order:
        return Order(self.train, seed, self.config.open_files)

    def windows(self, seed: int, position: Place | None) -> Iterator[Window]:
        planner = order_1.Order1(self.train, seed) if self.config.order == 1 else self.order(seed)
        packing = Packing(self.train, planner, self.config, self._tokenizer.eos_id, self.name)
        with naming(self.name):
            yield from packing.windows(position)

    def sequences(self, seed: int, position: Place | None) -> Sequences:
        windows = self.windows(seed, position)
        # What was prepared for a run of order 1 does not reach a window further.
        return Sequences(
            windows if self.config.order == 1 else self._stop.ahead(windows), seed, position
        )

    def validation_tokens(self) -> Tokens:
        """End-of-text, then the validation split's first `val_tokens`, or all that is held out."""
        source, blocks = self.sources.get("validation"), []
        wanted = self.config.val_tokens if source or self.config.order == 1 else 1 << 62
        found = self.train.held_out_tokens()
        if source:
            found = (source.tokens([address])[0] for address in front_to_back(source))
        for block in found:
            blocks.append(block[:wanted])
            if not (wanted := wanted - len(blocks[-1])):
                break
        if not sum(map(len, blocks)):
            file = self.splits["validation" if source else "train"].files[0]
            raise InputError(
                f"There is no text to validate on: {file} is empty or too small. "
                f"Set {self._prefix}.val_path to files that hold some."
            )
        end_of_text = np.array([self._tokenizer.eos_id], np.uint32)
        return join(end_of_text, blocks, self.config.mask_documents and not source).astype("<u4")

    def survey(self) -> Survey:
        """It also warns of what looks like a mistake."""
        key = f"survey/{self._tokenizer.cache_key}"
        found = Survey(**json.loads(self.train.remember(key, self._survey)))
        where = f" of {self._prefix}" if self.name else ""
        warn_if_lossy(f"{self.config.tokenizer}", found.lost_share)
        if found.marker:
            say_once(
                logging.WARNING,
                f"The text{where} holds {found.marker}, which the model will learn to spell. If it "
                f"parts documents, add \"{self._prefix}.separator='{found.marker}'\".",
            )
        return found

    def mention_narrow_order(self) -> None:
        width = self.order(0).width
        if width < min(MOST_LANES, self.train.units) and not self.train.is_small:
            say_once(
                logging.INFO,
                f"{self.config.path} is read {width} files or row groups at a time. If they differ "
                "in kind, raise datamodule.open_files, which delays the first step.",
            )

    @property
    def _prefix(self) -> str:
        return f"datamodule.mixture.{self.name}" if self.name else "datamodule"

    def _survey(self) -> bytes:
        source = self.train
        is_cheap = source.is_small or self.order(0).width >= MOST_LANES
        places = evenly_spaced(source, 8 if is_cheap else 1)
        chars = total_chars(source, places)
        found = Survey(chars, chars // CHARS_A_TOKEN)
        if isinstance(source, TextSource):
            texts = []
            for address in dict.fromkeys(p for p in places if source.part_sizes(p[0])):
                if source.block_chars(address):
                    room = _SAMPLE_CHARS
                    for text in source.text(address).documents:
                        texts += [text[:room]] if room > 0 else []
                        room -= len(text)
            tokens = sum(map(len, self._tokenizer.encode_arrays(texts))) + len(texts)
            found.tokens = chars * tokens // max(1, sum(map(len, texts)))
            found.lost_share = self._tokenizer.lost_share(texts)
            for marker in (*_END_MARKERS, self._tokenizer.decode([self._tokenizer.eos_id])):
                if sum(text.count(marker) for text in texts) > max(2, len(texts) // 2):
                    found.marker = marker
        return json.dumps(asdict(found)).encode()

    def _held_out(self, pin: Pin) -> HeldOut:
        if self.config.order == 1:
            return order_1.held_out(self.train)
        share = held_out.SHARE if self.is_trained_on else 1
        return held_out.choose(self.train, pin["val_tokens"], share, self.order(0).width)

    def _open(self, split: Split) -> Source:
        tokens = [file for file in split.files if file.format == "tokens"]
        if len(tokens) == len(split.files):
            return TokenSource(tokens, self.config, self._tokenizer)
        if tokens:
            text = next(file for file in split.files if file.format != "tokens")
            raise InputError(
                f"{tokens[0]} holds tokens and {text} holds text. Choose one kind with a glob."
            )
        kind = order_1.Text1 if self.config.order == 1 else TextSource
        return kind(split, self.config, self._tokenizer, self.downloader, self._stop, self._threads)


def _once(make: Callable[[], Any]) -> Callable[[], Any]:
    lock, made = threading.Lock(), cache(make)

    def get() -> Any:
        with lock:
            return made()

    return get
