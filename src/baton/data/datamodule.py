"""The LightningDataModule: this rank's rows of each global batch, made ahead by a thread."""

import logging
import queue
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import LightningDataModule

from baton.cancellation import CancelScope, heartbeat, parallel_map, spawn
from baton.config.schema import DataConfig
from baton.data.batches import Batch, ValidationBatches, as_tensors, is_scored
from baton.data.corpus.blocks import Tokens
from baton.data.corpus.manifest import CorpusManifest, naming, pin_corpus
from baton.data.sampling import mixture
from baton.data.sampling.mixture import GlobalBatch
from baton.data.sampling.stream import CorpusReader, lookahead_batches, open_streams
from baton.data.tokenizer import Tokenizer, load_tokenizer
from baton.errors import InputError

log = logging.getLogger(__name__)


class TextDataModule(LightningDataModule):
    """Batches that depend only on seed, corpus, tokenizer, `seq_len` and `batch_size`.

    To resume, pass a run's `pin` and the `position` of the last batch that it trained on.
    `max_steps` only lets the log say how often a mixture's sources will be repeated.
    """

    def __init__(
        self,
        config: DataConfig,
        seed: int = 0,
        *,
        tokenizer: Tokenizer | None = None,
        pin: CorpusManifest | None = None,
        position: dict[str, Any] | None = None,
        rank: int = 0,
        world_size: int = 1,
        max_steps: int | None = None,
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
        self._max_steps, self._chooses_order = max_steps, not (pin or config.order)
        self.pin = pin or self._pin_for(position)
        self.position = position  # After the last batch that a Trainer took.
        self.scores_every_batch = False  # For a module that takes each validation batch's mean.
        self._scope = CancelScope()
        self._ready: queue.Queue[tuple[GlobalBatch, str, int]] = queue.Queue(
            lookahead_batches(config)
        )
        self._next: tuple[GlobalBatch, str, int] | None = None
        self._validation: Future[dict[str, Tokens]] = Future()
        self._producer: Future[None] | None = None

    def __str__(self) -> str:
        """Lightning's would open the loaders to measure them, and training's has no end."""
        return f"TextDataModule({self.config})"

    def train_dataloader(self) -> "TrainingBatches":
        return TrainingBatches(self)

    def val_dataloader(self) -> ValidationBatches:
        if not (self._producer or self._validation.done()):  # This needs no training text.
            self._validation.set_result(_validation_sequences(self._open()))
        rows = min(self._most_rows, self.config.micro_batch_size or self._most_rows)
        ranks = self.rank, self.world_size
        batches = ValidationBatches(self.config, *ranks, self.scores_every_batch)
        for source, sequences in self._validation.result().items():
            batches.add(source, sequences, rows)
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
        if (
            self._chooses_order
            and self.position
            and "order" not in self.position
            and self.pin["version"] > 1
        ):
            self.pin, self._validation = self._pin_for(self.position), Future()

    def wait(self, timeout: float | None) -> bool:
        """Whether the next batch and the validation set are ready; raises if they never will be."""
        self._producer = self._producer or self._scope.spawn(self._produce)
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
        (batch, digest, targets), self._next = self._next, None
        # Torch is used here only: the background thread has not chosen this rank's GPU.
        tokens, positions, scored = as_tensors(batch.tokens, self.config)
        if torch.cuda.is_initialized():
            tokens = tokens.pin_memory()
            positions, scored = (x if x is None else x.pin_memory() for x in (positions, scored))
        share = len(tokens) * self.world_size / self.config.batch_size, self._most_rows
        place = batch.epoch, batch.ends_epoch, digest, batch.position
        return Batch(tokens, *place, *share, positions, tuple(batch.sources), scored, targets)

    def close(self) -> None:
        self._scope.cancel()

    def _pin_for(self, position: dict[str, Any] | None) -> CorpusManifest:
        """A script may have stored a position and no pin. Those of order 1 name no order."""
        order = self.config.order or (position.get("order", 1) if position else None)
        return pin_corpus(replace(self.config, order=order), self.tokenizer)

    def _open(self) -> dict[str, CorpusReader]:
        return open_streams(self.config, self.tokenizer, self.pin)

    def _produce(self) -> None:
        try:
            streams = self._open()
            for stream in streams.values():
                stream.downloader.started = self.position is not None
            batches = mixture.batches(
                self.config, lambda name, at: streams[name].sequences(self.seed, at), self.position
            )
            surveys = spawn(lambda: self._introduce(streams))
            if not self._validation.done():
                self._validation.set_result(_validation_sequences(streams))
        except Exception as error:
            if not self._validation.done():
                self._validation.set_exception(error)
            raise
        surveys.result()
        for batch in batches:
            for stream in streams.values():
                stream.downloader.started = True
            ids, digest = batch.tokens, mixture.digest(self.config, batch.tokens)
            targets = int(is_scored(ids).sum()) if self.config.has_chat else ids[:, 1:].size
            rows, more = divmod(len(ids), self.world_size)
            ours = slice(*(rank * rows + min(rank, more) for rank in (self.rank, self.rank + 1)))
            batch.tokens, batch.sources = batch.tokens[ours].copy(), batch.sources[ours]
            while True:
                heartbeat()
                with suppress(queue.Full):
                    self._ready.put((batch, digest, targets), timeout=0.2)
                    break

    def _introduce(self, streams: dict[str, CorpusReader]) -> None:
        for name, stream in streams.items() if self.rank == 0 and self.pin["version"] > 1 else ():
            size = None
            if stream.is_trained_on and (name or self.position is None):
                with naming(name):
                    size = stream.survey().tokens
                    stream.mention_narrow_order()
            if name:
                log.info(
                    "%s: %s.", name, mixture.describe(self.config, self._max_steps, name, size)
                )


def _validation_sequences(streams: dict[str, CorpusReader]) -> dict[str, Tokens]:
    def read(name: str) -> tuple[str, Tokens]:
        with naming(name):
            return name, streams[name].validation_sequences()

    return dict(parallel_map(read, streams, 4))


class TrainingBatches:
    """An endless `ResumableStream`: a new iterator goes on from the last one."""

    def __init__(self, module: TextDataModule) -> None:
        self.wait, self._next_batch = module.wait, module.next_batch
        self.patience_seconds = 60 * module.config.retry_minutes

    def take(self) -> tuple[Batch, bool]:
        return (batch := self._next_batch()), batch.ends_epoch

    def __iter__(self) -> Iterator[Batch]:
        while True:
            yield self._next_batch()
