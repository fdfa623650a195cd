"""The LightningDataModule: this rank's rows of each global batch, made ahead by a thread."""

import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash
from lightning.pytorch import LightningDataModule
from torch import Tensor

from baton.config.schema import DataConfig
from baton.data.blocks import Tokens
from baton.data.corpus import Pin, pin_corpus
from baton.data.order import GlobalBatch
from baton.data.stream import Stream, lookahead_batches
from baton.data.tokenizer import Tokenizer, load_tokenizer
from baton.errors import InputError
from baton.models.loss import IGNORE
from baton.threads import Stop, Stopped


@dataclass
class Batch:
    tokens: Tensor  # (this rank's rows, seq_len + 1)
    epoch: int  # From 0: the epoch in which the batch was completed.
    ends_epoch: bool  # The next batch belongs to a later epoch.
    digest: str  # Of the global batch, so the same on every rank and at any world size.
    position: dict[str, Any]  # Where the stream stands after this batch.


class TextDataModule(LightningDataModule):
    """Batches that depend only on seed, corpus, tokenizer, `seq_len` and `batch_size`.

    To resume, pass a run's `pin` and the `position` of the last batch that it trained on.
    """

    def __init__(
        self,
        config: DataConfig,
        seed: int = 0,
        *,
        tokenizer: Tokenizer | None = None,
        pin: Pin | None = None,
        position: dict[str, Any] | None = None,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        super().__init__()
        if config.batch_size % world_size:
            raise InputError(
                f"datamodule.batch_size={config.batch_size} does not divide "
                f"among {world_size} ranks."
            )
        self.config, self.seed, self.rank, self.world_size = config, seed, rank, world_size
        self.tokenizer = tokenizer or load_tokenizer(config.tokenizer)
        self.pin = pin or pin_corpus(config, self.tokenizer)
        self.position = position  # Where to start; read when the first batch is asked for.
        self._stop = Stop()
        self._changed = threading.Condition()
        self._ready: deque[tuple[GlobalBatch, str]] = deque()
        self._validation: Tokens | None = None
        self._failure: Exception | None = None
        self._started = False

    def __str__(self) -> str:
        """Lightning's would open the loaders to measure them, and training's has no end."""
        return f"TextDataModule({self.config})"

    def train_dataloader(self) -> "TrainingBatches":
        return TrainingBatches(self)

    def val_dataloader(self) -> "ValidationBatches":
        if self._started:
            with self._changed:
                self._changed.wait_for(lambda: self._validation is not None or self._failure)
                if self._validation is None and self._failure:
                    raise self._failure
        elif self._validation is None:  # Validation alone needs no training text.
            self._validation = self._open().validation_tokens()
        assert self._validation is not None
        rows = self.config.batch_size // self.world_size
        rows = min(rows, self.config.micro_batch_size or rows)
        return ValidationBatches(
            self._validation, self.config.seq_len, rows, self.rank, self.world_size
        )

    def wait(self, timeout: float | None) -> bool:
        """Whether the next batch and the validation set are ready; raises if they never will be."""
        with self._changed:
            if not self._started:
                self._started = True
                self._stop.spawn(self._produce)
            self._changed.wait_for(lambda: self._ready or self._failure, timeout)
            if self._failure and not self._ready:
                raise self._failure
            return bool(self._ready)

    def next_batch(self) -> Batch:
        self.wait(None)
        with self._changed:
            batch, digest = self._ready.popleft()
            self._changed.notify_all()
        # Torch is used here only: the background thread has not chosen this rank's GPU.
        tokens = torch.from_numpy(batch.tokens.astype(np.int64))
        if torch.cuda.is_initialized():
            tokens = tokens.pin_memory()
        return Batch(tokens, batch.epoch, batch.ends_epoch, digest, batch.position)

    def close(self) -> None:
        self._stop.set()
        with self._changed:
            self._changed.notify_all()

    def _open(self) -> Stream:
        return Stream(self.config, self.seed, self.tokenizer, self.pin, self._stop)

    def _produce(self) -> None:
        try:
            stream = self._open()
            stream.downloader.started = self.position is not None
            validation = stream.validation_tokens()
            with self._changed:
                self._validation = validation
                self._changed.notify_all()
            depth = lookahead_batches(self.config)
            rows = self.config.batch_size // self.world_size
            for batch in stream.order.batches(self.position):
                stream.downloader.started = True
                digest = xxhash.xxh3_64_hexdigest(batch.tokens.tobytes())
                batch.tokens = batch.tokens[self.rank * rows : (self.rank + 1) * rows].copy()
                with self._changed:
                    while len(self._ready) >= depth and not self._stop.is_set():
                        self._changed.wait(0.2)
                    self._stop.check()
                    self._ready.append((batch, digest))
                    self._changed.notify_all()
        except Exception as error:
            closed = isinstance(error, Stopped)
            with self._changed:
                self._failure = RuntimeError("The data module was closed.") if closed else error
                self._changed.notify_all()


@dataclass(eq=False)
class TrainingBatches:
    """Endless. A new iterator goes on from where the last one stopped."""

    module: TextDataModule

    def __iter__(self) -> Iterator[Batch]:
        while True:
            yield self.module.next_batch()


class ValidationBatches:
    """(inputs, targets), as many on every rank: sharded ranks must run each forward together."""

    def __init__(self, tokens: Tokens, seq_len: int, rows: int, rank: int, world_size: int) -> None:
        scored = len(tokens) - 1
        per_rank = -(-scored // (seq_len * world_size))

        def share(ids: Tokens, padding: int) -> tuple[Tensor, ...]:
            padded = np.full(per_rank * world_size * seq_len, padding, np.int64)
            padded[:scored] = ids
            ours = torch.from_numpy(padded.reshape(-1, seq_len)[rank::world_size].copy())
            return tuple(ours.split(rows))

        self._batches = list(zip(share(tokens[:-1], 0), share(tokens[1:], IGNORE), strict=True))

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        return iter(self._batches)
