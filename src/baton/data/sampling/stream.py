"""A pinned corpus opened for reading: what training and `baton prepare` have in common."""

import logging
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from baton.cancellation import prefetched
from baton.config.schema import DataConfig
from baton.data.chat.packing import no_replies, pack_whole
from baton.data.corpus import held_out
from baton.data.corpus.blocks import UNSCORED, Tokens
from baton.data.corpus.manifest import CorpusManifest, Split, naming, open_splits, pins_by_source
from baton.data.corpus.source import HeldOut, Source, front_to_back
from baton.data.corpus.survey import Survey, survey
from baton.data.corpus.text_source import TextSource
from baton.data.corpus.token_source import TokenSource
from baton.data.formats.fields import not_records
from baton.data.notes import say_once
from baton.data.sampling.order import MOST_LANES, DataPosition, Order
from baton.data.sampling.packing import Packing, Sequences, ShuffleWindow, join, mark_after
from baton.data.tokenizer import Tokenizer
from baton.errors import InputError
from baton.runs.migrations import order_1
from baton.storage.hub import Downloader

LOOKAHEAD_TOKENS = 2 << 20


def lookahead_batches(config: DataConfig) -> int:
    """How many batches wait ready."""
    return max(2, min(256, LOOKAHEAD_TOKENS // (config.batch_size * config.seq_len)))


def open_streams(
    config: DataConfig, tokenizer: Tokenizer, pin: CorpusManifest, threads: int = 2
) -> dict[str, "CorpusReader"]:
    pins = pins_by_source(pin)
    return {
        name: CorpusReader(each, tokenizer, pins[name], threads, name, config.trains_on(name))
        for name, each in config.sources().items()
    }


class CorpusReader:
    def __init__(
        self,
        config: DataConfig,
        tokenizer: Tokenizer,
        pin: CorpusManifest,
        threads: int = 2,
        name: str = "",
        is_trained_on: bool = True,
    ) -> None:
        self.config = config = replace(config, order=pin["version"])
        if "splitting" in pin:
            tokenizer = tokenizer.with_chat_splitting(pin["splitting"])
        self._tokenizer = tokenizer.as_release_1() if config.order == 1 else tokenizer
        self._threads, self.name, self.is_trained_on = threads, name, is_trained_on
        self.downloader = Downloader(config.retry_minutes)
        self.splits = open_splits(config, pin)
        self.sources = {split: self._open(files) for split, files in self.splits.items()}
        self.train = self.sources["train"]
        self.survey: Callable[[], Survey] = _once(self._survey)
        if "validation" not in self.splits:
            self.train.held_out = _once(lambda: self._held_out(pin))

    def order(self, seed: int) -> Order:
        return Order(self.train, seed, self.config.open_files)

    def packing(self, seed: int) -> Packing:
        planner = order_1.Order1(self.train, seed) if self.config.order == 1 else self.order(seed)
        return Packing(self.train, planner, self.config, self._tokenizer.eos_id, seed, self.name)

    def windows(self, seed: int, position: DataPosition | None) -> Iterator[ShuffleWindow]:
        with naming(self.name):
            yield from self.packing(seed).windows(position)

    def sequences(self, seed: int, position: DataPosition | None) -> Sequences:
        windows = self.windows(seed, position)
        # What was prepared for a run of order 1 does not reach a window further.
        return Sequences(windows if self.config.order == 1 else prefetched(windows), seed, position)

    def validation_sequences(self) -> Tokens:
        """Those that hold `val_tokens` of the validation text, evenly spaced where it has more."""
        tokens, seq_len, most = (
            self.validation_tokens(),
            self.config.seq_len,
            self.config.val_tokens,
        )
        if self.config.rows == "chat":
            rows, _ = pack_whole(tokens, seq_len, self._tokenizer.eos_id, "validation")
            if not (count := min(len(rows), -(-most // seq_len))):
                raise no_replies(seq_len, "to validate on")
            return rows[np.arange(count) * len(rows) // count]
        scored = min(len(tokens) - 1, most)
        count = -(-scored // seq_len)
        starts = np.arange(count) * max(count, (len(tokens) - 1) // seq_len) // count * seq_len
        rows = tokens.take(starts[:, None] + np.arange(seq_len + 1), mode="clip")
        rows[-1, scored - (count - 1) * seq_len + 1 :] = UNSCORED
        return rows

    def validation_tokens(self) -> Tokens:
        """End-of-text, then the validation split's first `val_tokens`, or all that is held out."""
        source, blocks = self.sources.get("validation"), []
        wanted = self.config.val_tokens if source or self.config.order == 1 else 1 << 62
        found = self.train.held_out_tokens()
        if source:
            found = (source.tokens([address])[0] for address in front_to_back(source))
        for block in found:
            blocks.append(block if self.config.rows == "chat" else block[:wanted])
            if (wanted := wanted - len(blocks[-1])) <= 0:
                break
        if not sum(map(len, blocks)):
            file = self.splits["validation" if source else "train"].files[0]
            raise InputError(
                f"There is no text to validate on: {file} is empty or too small. "
                f"Set {self._prefix}.val_path to files that hold some."
            )
        end_of_text = np.array([self._tokenizer.eos_id], np.uint32)
        masks = self.config.mask_documents
        tokens = join(end_of_text, blocks, masks and not source).astype("<u4")
        if masks and not (source or self.train).marks_starts:
            mark_after(tokens, self._tokenizer.eos_id)
        return tokens

    def _survey(self) -> Survey:
        """It also warns of what looks like a mistake."""
        is_cheap = self.train.is_small or self.order(0).width >= MOST_LANES
        return survey(self.train, self.config, self._tokenizer, 8 if is_cheap else 1, self._prefix)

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

    def _held_out(self, pin: CorpusManifest) -> HeldOut:
        if self.config.order == 1:
            return order_1.held_out(self.train)
        share = held_out.SHARE if self.is_trained_on else 1
        return held_out.choose(self.train, pin["val_tokens"], share, self.order(0).width)

    def _open(self, split: Split) -> Source:
        tokens = [file for file in split.files if file.format == "tokens"]
        if tokens and self.config.rows == "chat":
            raise not_records(tokens[0])
        if len(tokens) == len(split.files):
            return TokenSource(tokens, self.config, self._tokenizer)
        if tokens:
            text = next(file for file in split.files if file.format != "tokens")
            raise InputError(
                f"{tokens[0]} holds tokens and {text} holds text. Choose one kind with a glob."
            )
        kind = order_1.Text1 if self.config.order == 1 else TextSource
        return kind(split, self.config, self._tokenizer, self.downloader, self._threads)


def _once(make: Callable[[], Any]) -> Callable[[], Any]:
    lock, made = threading.Lock(), cache(make)

    def get() -> Any:
        with lock:
            return made()

    return get
