"""Agreement among ranks. It runs on gloo, so it never waits for a GPU."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, TypeVar

from baton.cluster.layout import Layout
from baton.config.schema import TrainerConfig
from baton.errors import BatonError, InputError

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    layout: Layout
    group: Any = None  # None for a lone process, which then needs no torch
    timeout: timedelta | None = None

    @classmethod
    def join(cls, layout: Layout, trainer: TrainerConfig) -> "Ranks":
        if layout.world_size == 1:
            return cls(layout)
        import torch.distributed as dist

        os.environ.update(layout.environment())
        # Longer than the watchdog's limit, which gives the better report.
        timeout = timedelta(minutes=30 + 2 * (trainer.watchdog_minutes or 24 * 60))
        device = pick_device(layout, trainer.accelerator)
        if device.type == "cuda":
            dist.init_process_group("nccl", timeout=timeout, device_id=device)
        else:
            dist.init_process_group("gloo", timeout=timeout)
        return cls(layout, timeout=timeout).for_another_thread()

    def for_another_thread(self) -> "Ranks":
        """The same ranks on a group of their own, since two threads cannot share one."""
        if self.layout.world_size == 1:
            return self
        import torch.distributed as dist

        return replace(self, group=dist.new_group(backend="gloo", timeout=self.timeout))

    @property
    def is_first(self) -> bool:
        return self.layout.rank == 0

    def highest(self, *values: int) -> list[int]:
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
            outcome = error
        outcomes: list[Any] = [None] * self.layout.world_size
        dist.all_gather_object(outcomes, outcome, self.group)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes

    def on_first(self, work: Callable[[], T]) -> T:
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


def pick_device(layout: Layout, accelerator: str) -> Any:
    """This rank's `torch.device`."""
    import torch

    # A job that was given GPUs must not fall back to the CPU because a driver is broken.
    expected = torch.cuda.is_available() or int(os.environ.get("SLURM_GPUS_ON_NODE", 0))
    if accelerator == "cpu" or (accelerator == "auto" and not expected):
        return torch.device("cpu")
    visible = torch.cuda.device_count()
    # With --gpus-per-task, SLURM shows each task only its own GPU.
    own_gpu = visible == 1 and "SLURM_GPUS_PER_TASK" in os.environ
    if visible < layout.devices and not own_gpu:
        raise InputError(
            f"trainer.devices needs {layout.devices} GPU(s) a node, and torch sees {visible}. "
            "Check the driver and torch's build, ask for fewer, or set trainer.accelerator=cpu."
        )
    device = torch.device("cuda", 0 if own_gpu else layout.local_rank)
    torch.cuda.set_device(device)
    return device


def is_lost_peer(error: BaseException) -> bool:
    """Whether a collective failed because another rank is gone, which a retry may cure."""
    from_torch = type(error).__name__.startswith("Dist") or "gloo" in str(error).lower()
    return isinstance(error, RuntimeError) and from_torch
