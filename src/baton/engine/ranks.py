"""Agreement among ranks. It runs on gloo, so it never waits for a GPU."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, TypeVar, cast

from baton.cluster.slurm import client as slurm
from baton.engine.layout import RankLayout
from baton.errors import BatonError

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """All the processes of an attempt. Each method is a collective, which every rank must call."""

    layout: RankLayout
    group: Any = None  # None for a lone process, which then needs no torch
    timeout: timedelta | None = None

    @property
    def is_first(self) -> bool:
        return self.layout.rank == 0

    def for_another_thread(self) -> "Ranks":
        """Return the same ranks on a group of their own, since two threads cannot share one."""
        if self.layout.world_size == 1:
            return self
        import torch.distributed as dist

        return replace(self, group=dist.new_group(backend="gloo", timeout=self.timeout))

    def all_reduce_max(self, *values: int) -> list[int]:
        """Return each value's maximum over the ranks."""
        if self.group is None:
            return list(values)
        import torch
        import torch.distributed as dist

        shared = torch.tensor([int(value) for value in values])
        dist.all_reduce(shared, dist.ReduceOp.MAX, self.group)
        return shared.tolist()

    def on_each(self, work: Callable[[], T]) -> list[T]:
        """Run `work` on every rank, and return all their results in order of rank.

        If any rank meets a `BatonError` or an `OSError`, all ranks raise it.
        """
        if self.group is None:
            return [work()]
        import torch.distributed as dist

        own_outcome: T | Exception
        try:
            own_outcome = work()
        except (BatonError, OSError) as error:
            error.node = slurm.node_name()  # type: ignore[union-attr]
            own_outcome = error
        outcomes: list[Any] = [None] * self.layout.world_size
        dist.all_gather_object(outcomes, own_outcome, self.group)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 alone, and return its result, or raise its failure, on all ranks."""
        results = self.on_each(lambda: work() if self.is_first else None)
        return cast(T, results[0])

    def leave(self) -> None:
        """Wait for rank 0's last duties, since a launcher kills the rest when one rank exits."""
        if self.group is None:
            return
        import torch.distributed as dist

        with suppress(RuntimeError):
            dist.monitored_barrier(self.group, timedelta(minutes=1))
            dist.destroy_process_group()
