"""Agreement among ranks. It runs on gloo, so it never waits for a GPU."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, TypeVar

from baton.cluster.slurm import client as slurm
from baton.engine.layout import RankLayout
from baton.errors import BatonError
from baton.runs.checkers import Checkers

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    layout: RankLayout
    group: Any = None  # None for a lone process, which then needs no torch
    timeout: timedelta | None = None

    def for_another_thread(self) -> "Ranks":
        """The same ranks on a group of their own, since two threads cannot share one."""
        if self.layout.world_size == 1:
            return self
        import torch.distributed as dist

        return replace(self, group=dist.new_group(backend="gloo", timeout=self.timeout))

    @property
    def is_first(self) -> bool:
        return self.layout.rank == 0

    @property
    def checkers(self) -> Checkers:
        """So that they divide a checkpoint's verification among them."""
        return Checkers(self.layout.rank, self.layout.world_size, self.on_each)

    def all_reduce_max(self, *values: int) -> list[int]:
        """Each value's maximum over the ranks."""
        if self.group is None:
            return list(values)
        import torch.distributed as dist
        from torch import tensor

        shared = tensor([int(value) for value in values])
        dist.all_reduce(shared, dist.ReduceOp.MAX, self.group)
        return shared.tolist()

    def on_each(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. If one meets a known failure, all raise it."""
        if self.group is None:
            return [work()]
        import torch.distributed as dist

        outcome: T | Exception
        try:
            outcome = work()
        except (BatonError, OSError) as error:
            error.node = slurm.node_name()  # type: ignore[union-attr]
            outcome = error
        outcomes: list[Any] = [None] * self.layout.world_size
        dist.all_gather_object(outcomes, outcome, self.group)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work, and all get its result."""
        result: Any = self.on_each(work if self.is_first else lambda: None)[0]
        return result  # type: ignore[no-any-return]

    def leave(self) -> None:
        """Wait for rank 0's last duties, since a launcher kills the rest when one rank exits."""
        if self.group is not None:
            import torch.distributed as dist

            with suppress(RuntimeError):
                dist.monitored_barrier(self.group, timedelta(minutes=1))
                dist.destroy_process_group()
