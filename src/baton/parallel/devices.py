"""Which device each rank takes, and how NCCL is set up between them."""

import logging
import os
import socket
from functools import partial
from typing import TYPE_CHECKING

from baton.config.schema import TrainerConfig
from baton.engine.layout import RankLayout
from baton.engine.ranks import Ranks
from baton.errors import InputError, NodeFault
from baton.parallel import driver
from baton.parallel.allocator import expand_segments
from baton.parallel.requested import visible_gpus

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)


def pick_device(ranks: Ranks, trainer: TrainerConfig) -> "torch.device":
    """This rank's device. All ranks call it together, before any of them has used NCCL."""
    import torch

    if trainer.accelerator == "cpu" or not _gpus_are_usable(ranks, trainer):
        return torch.device("cpu")
    seen = ranks.on_each(_gpu_ids)
    taken: list[str] = []
    for rank, gpus in enumerate(seen):
        # The first that is free: the local rank's, unless SLURM shows each task only some.
        if not (free := [gpu for gpu in gpus if gpu not in taken]):
            ranks.on_each(partial(_refuse_too_few_gpus, ranks.layout, rank, len(gpus)))
        taken.append(free[0])
    if ranks.layout.world_size > 1:
        _configure_nccl(ranks, trainer, seen, taken)
    rank = ranks.layout.rank
    device = torch.device("cuda", seen[rank].index(taken[rank]))
    torch.cuda.set_device(device)
    expand_segments(torch.cuda.get_device_name(device))
    return device


def choose_device(name: str) -> str:
    """For sampling and scoring: `auto`, `cuda` or `cpu` as one of the last two."""
    if name == "cpu":
        return name
    if (problem := driver.why_no_gpu()) is None:
        return "cuda"
    if name != "auto":
        raise InputError(problem)
    if visible_gpus():
        log.warning("%s\nRunning on the CPU. --device cpu does so quietly.", problem)
    return "cpu"


def _gpus_are_usable(ranks: Ranks, trainer: TrainerConfig) -> bool:
    def check() -> str | None:
        problem = driver.why_no_gpu()
        # A job that was given GPUs must not spend them on the CPU.
        given_gpus = _gpus_from_slurm()
        if problem and given_gpus and driver.build_fits():
            raise NodeFault(problem)
        if problem and (trainer.accelerator == "cuda" or given_gpus):
            raise InputError(problem)
        return problem

    problem = next(filter(None, ranks.on_each(check)), None)
    if problem and ranks.is_first and visible_gpus():
        log.warning("%s\nTraining on the CPU. trainer.accelerator=cpu does so quietly.", problem)
    return problem is None


def _refuse_too_few_gpus(layout: RankLayout, short_rank: int, seen: int) -> None:
    """Only the rank that has no GPU raises, so that its node is the one to be blamed."""
    if layout.rank != short_rank:
        return
    problem = f"trainer.devices needs {layout.devices} GPU(s) a node, and torch sees {seen}"
    if (given := _gpus_from_slurm()) >= layout.devices:
        raise NodeFault(f"{problem} of the {given} that SLURM gave this node.")
    raise InputError(
        f"{problem}. Ask for more GPUs or fewer ranks, or set trainer.accelerator=cpu."
    )


def _gpus_from_slurm() -> int:
    return int(os.environ.get("SLURM_GPUS_ON_NODE", 0))


def _gpu_ids() -> list[str]:
    import torch

    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [f"{socket.gethostname()} {gpu.uuid}" for gpu in gpus]


def _configure_nccl(
    ranks: Ranks, trainer: TrainerConfig, seen: list[list[str]], taken: list[str]
) -> None:
    """NCCL reads its variables at the first collective. Those that the user set stay."""
    if trainer.deterministic:
        # Left to choose, it may add in another order on the next attempt's GPUs.
        os.environ.setdefault("NCCL_ALGO", "Ring")
    devices = ranks.layout.devices
    neighbours = (taken[rank - rank % devices :][:devices] for rank in range(len(taken)))
    if any(not set(theirs) <= set(own) for theirs, own in zip(neighbours, seen, strict=True)):
        # NCCL's short cuts inside a node fail on a GPU that the task may not open.
        for name, off in {"P2P_DISABLE": "1", "SHM_DISABLE": "1", "NVLS_ENABLE": "0"}.items():
            os.environ.setdefault(f"NCCL_{name}", off)
        if ranks.is_first:
            log.warning(
                "Each task is shown only some of its node's GPUs, so they must talk over the "
                "network, which is slow. Give srun --gpu-bind=none, or use --gpus-per-node."
            )
