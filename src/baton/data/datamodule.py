"""The LightningDataModule: this rank's rows of each global batch, made ahead by a thread."""

import queue
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import xxhash
from lightning.pytorch import LightningDataModule

from baton.config.schema import DataConfig
from baton.data.batches import Batch, ValidationBatches, positions_in
from baton.data.blocks import Tokens
from baton.data.corpus import Pin, pin_corpus
from baton.data.order import GlobalBatch
from baton.data.stream import Stream, lookahead_batches
from baton.data.tokenizer import Tokenizer, load_tokenizer
from baton.errors import InputError
from baton.threads import Stop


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
        if world_size > config.batch_size:
            raise InputError(
                f"datamodule.batch_size={config.batch_size} has too few sequences for "
                f"{world_size} ranks, each of which needs one."
            )
        self._most_rows = -(-config.batch_size // world_size)
        self.config, self.seed, self.rank, self.world_size = config, seed, rank, world_size
        self.tokenizer = tokenizer or load_tokenizer(config.tokenizer)
        self.pin = pin or pin_corpus(config, self.tokenizer)
        self.position = position  # After the last batch that a Trainer took.
        self.scores_every_batch = False  # For a module that takes each validation batch's mean.
        self._stop = Stop()
        self._ready: queue.Queue[tuple[GlobalBatch, str]] = queue.Queue(lookahead_batches(config))
        self._next: tuple[GlobalBatch, str] | None = None
        self._validation: Future[Tokens] = Future()
        self._producer: Future[None] | None = None

    def __str__(self) -> str:
        """Lightning's would open the loaders to measure them, and training's has no end."""
        return f"TextDataModule({self.config})"

    def train_dataloader(self) -> "TrainingBatches":
        return TrainingBatches(self)

    def val_dataloader(self) -> "ValidationBatches":
        if not (self._producer or self._validation.done()):  # This needs no training text.
            self._validation.set_result(self._open().validation_tokens())
        rows = min(self._most_rows, self.config.micro_batch_size or self._most_rows)
        tokens, seq_len = self._validation.result(), self.config.seq_len
        batches = ValidationBatches(tokens, seq_len, rows, self.rank, self.world_size)
        if self.config.mask_documents:
            batches.mask(self.tokenizer.eos_id)
        if self.scores_every_batch:
            batches.replace_unscored(ValidationBatches(tokens[: seq_len + 1], seq_len, 1, 0, 1))
        return batches

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        """The place moves when a batch is used, and not when it is read ahead."""
        if isinstance(batch, Batch):
            self.position = batch.position
        return batch

    def state_dict(self) -> dict[str, Any]:
        return {"position": self.position}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._producer and state_dict["position"] != self.position:
            raise InputError("This TextDataModule has begun reading. Resume with a new one.")
        self.position = state_dict["position"]

    def wait(self, timeout: float | None) -> bool:
        """Whether the next batch and the validation set are ready; raises if they never will be."""
        self._producer = self._producer or self._stop.spawn(self._produce)
        while self._next is None:
            has_ended = self._producer.done()
            try:
                self._next = self._ready.get(not has_ended, 0.25 if timeout is None else timeout)
            except queue.Empty:
                if has_ended:
                    self._producer.result()
                if timeout is not None:
                    return False
        return True

    def next_batch(self) -> Batch:
        self.wait(None)
        assert self._next
        (batch, digest), self._next = self._next, None
        # Torch is used here only: the background thread has not chosen this rank's GPU.
        tokens = torch.from_numpy(batch.tokens.astype(np.int64))
        if torch.cuda.is_initialized():
            tokens = tokens.pin_memory()
        weight = len(tokens) * self.world_size / self.config.batch_size
        made = Batch(
            tokens, batch.epoch, batch.ends_epoch, digest, batch.position, weight, self._most_rows
        )
        if self.config.mask_documents:
            made.positions = torch.from_numpy(positions_in(batch.tokens, self.tokenizer.eos_id))
        return made

    def close(self) -> None:
        self._stop.set()

    def _open(self) -> Stream:
        return Stream(self.config, self.seed, self.tokenizer, self.pin, self._stop)

    def _produce(self) -> None:
        try:
            stream = self._open()
            stream.downloader.started = self.position is not None
            if not self._validation.done():
                self._validation.set_result(stream.validation_tokens())
        except Exception as error:
            if not self._validation.done():
                self._validation.set_exception(error)
            raise
        for batch in stream.order.batches(self.position):
            stream.downloader.started = True
            digest = xxhash.xxh3_64_hexdigest(batch.tokens.tobytes())
            batch.tokens = np.array_split(batch.tokens, self.world_size)[self.rank].copy()
            while True:
                self._stop.check()
                with suppress(queue.Full):
                    self._ready.put((batch, digest), timeout=0.2)
                    break


class TrainingBatches:
    """Endless, and a `Stream` to Baton's Trainer. A new iterator goes on from the last one."""

    def __init__(self, module: TextDataModule) -> None:
        self.wait, self._next_batch = module.wait, module.next_batch
        self.patience_seconds = 60 * module.config.retry_minutes

    def take(self) -> tuple[Batch, bool]:
        return (batch := self._next_batch()), batch.ends_epoch

    def __iter__(self) -> Iterator[Batch]:
        while True:
            yield self._next_batch()
