"""Hands the loop its batches, and reseeds every generator before the first hook of each."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from lightning.pytorch.loops.fetchers import _DataFetcher
from lightning.pytorch.utilities.combined_loader import _SUPPORTED_MODES, CombinedLoader

from baton.engine.loaders.common import Batches, ResumableStream, State
from baton.engine.loaders.indexed import Indexed, can_skip_by_index
from baton.engine.loaders.iterated import Combined, Iterated

if TYPE_CHECKING:
    from baton.engine.trainer import Trainer


class Feed(_DataFetcher):
    """Lightning's fetcher would start the loader at once, and from its first batch."""

    def __init__(self, trainer: "Trainer") -> None:
        super().__init__()
        self._trainer = trainer
        self.loader: Any = None
        self._reader: Indexed | Iterated | None = None
        self._batches: Batches | None = None

    def setup(self, combined_loader: CombinedLoader) -> None:
        self._combined_loader, members = combined_loader, combined_loader.flattened
        # It tells its length only once it has an iterator, which need not have begun.
        kind = _SUPPORTED_MODES[combined_loader._mode]["iterator"]
        combined_loader._iterator = kind(members, combined_loader.limits)
        is_single = combined_loader.iterables is members[0]
        self.loader = members[0] if is_single else Combined(combined_loader)
        self._seeds = getattr(self._reader, "generator_seeds", None)
        self._reader = self._batches = None

    @property
    def stream(self) -> ResumableStream | None:
        return self.loader if isinstance(self.loader, ResumableStream) else None

    @property
    def reader(self) -> Indexed | Iterated | None:
        trainer = self._trainer
        if self._reader is None and not self.stream:
            datamodule = State(trainer.datamodule)  # type: ignore[attr-defined]
            kind: Any = Indexed if can_skip_by_index(self.loader) else Iterated
            place = trainer.seed, trainer.global_rank, trainer.attempt.note_change
            self._reader = kind(self.loader, datamodule, *place)
            if self._seeds and kind is Indexed:  # a reloaded loader may have the same generator
                self._reader.generator_seeds = self._seeds
        return self._reader

    def begin_epoch(self) -> None:
        self._batches = None

    def __iter__(self) -> "Feed":
        return self

    def __next__(self) -> tuple[Any, int, int]:
        trainer = self._trainer
        counts = trainer.fit_loop.epoch_loop.batch_progress
        if self._batches is None:
            self._batches = self._open(counts.current.ready)
        with trainer.profiler.profile("[_TrainingEpochLoop].train_dataloader_next"):  # type: ignore[attr-defined]
            batch, self.done = next(self._batches)
        trainer.reseed(counts.total.ready + 1, trainer.global_rank)
        return batch, counts.current.ready, 0

    def teardown(self) -> None:
        """Letting go of the iterators ends their workers."""
        self._reader = self._batches = None
        if self._combined_loader is not None:
            self._combined_loader._iterator = None

    def _open(self, taken: int) -> Iterator[tuple[Any, bool]]:
        if self.reader is None:
            return iter(self.loader.take, None)
        trainer = self._trainer
        return self.reader.epoch(trainer.current_epoch, taken, trainer.num_training_batches)
