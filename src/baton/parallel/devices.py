"""Which device each rank takes, and how NCCL is set up between them."""

import logging
import os
import platform
import re
import resource
import socket
import sys
from functools import partial
from typing import TYPE_CHECKING

import psutil

from baton.cluster.slurm import client as slurm
from baton.config.schema import TrainerConfig
from baton.engine.layout import RankLayout, layout_from_launcher
from baton.engine.ranks import Ranks
from baton.errors import InputError, NodeFault
from baton.parallel import gpus as driver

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


_USERS_SETTINGS = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")
# They need CUDA's virtual memory calls, which can fail under WSL, on a Jetson and on a vGPU.
_UNFIT_KERNEL = re.compile("microsoft|tegra", re.IGNORECASE)
_VIRTUAL_GPU = re.compile(r"^GRID |-\d+[ABCQ]$")


def expand_segments(gpu_name: str) -> None:
    """Before the first allocation. Torch may already have read its variables, so none is set."""
    import torch

    # Each segment reserves more addresses than the GPU has memory, which `ulimit -v` counts.
    is_limited = resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY
    is_unfit = (
        is_limited or _UNFIT_KERNEL.search(platform.release()) or _VIRTUAL_GPU.search(gpu_name)
    )
    if not (is_unfit or any(name in os.environ for name in _USERS_SETTINGS)):
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")


def launched_layout(trainer: TrainerConfig) -> RankLayout | None:
    """This rank's place, if a launcher started the ranks; None if Baton must start them."""
    if (layout := layout_from_launcher()) is None:
        _check_unlaunched(trainer)
        return None
    takes_what_is_free = os.environ.get(slurm.MIN_NODES)
    for name, stated, started in (
        ("devices", trainer.devices, layout.devices),
        ("num_nodes", None if takes_what_is_free else trainer.num_nodes, layout.nodes),
    ):
        if stated not in (None, "auto", -1, started):
            raise InputError(
                f"trainer.{name}={stated}, but the launcher started {layout.devices} rank(s) on "
                f"each of {layout.nodes} node(s). Change one, or leave trainer.{name} at null."
            )
    return layout


def requested_layout(trainer: TrainerConfig) -> RankLayout:
    """What the config asks for, with no launcher to follow."""
    if trainer.devices in ("auto", -1):
        gpus = 0 if trainer.accelerator == "cpu" else visible_gpus()
        return RankLayout(trainer.num_nodes or 1, gpus or 1)
    return RankLayout(trainer.num_nodes or 1, trainer.devices or 1)


def host_memory(layout: RankLayout) -> int:
    """One rank's share of the node's memory, or of the job's."""
    granted = int(os.environ.get("SLURM_MEM_PER_NODE", 0)) * 2**20
    return (granted or psutil.virtual_memory().total) // layout.devices


def share_cores(layout: RankLayout) -> None:
    """Keep the ranks of a node from each taking all of its cores. Call before torch is imported."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    if slurm.in_step() and int(os.environ.get("SLURM_STEP_NUM_TASKS", 0)) == layout.world_size:
        threads = min(cores, int(os.environ.get("SLURM_CPUS_PER_TASK", 1)))
    elif layout.devices > 1:
        threads = max(1, cores // layout.devices)
    else:
        return
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))


def _check_unlaunched(trainer: TrainerConfig) -> None:
    layout = requested_layout(trainer)
    if layout.nodes > 1:
        raise InputError(
            f"trainer.num_nodes={layout.nodes} needs a launcher: add "
            "`-m hydra/launcher=submitit_slurm`, or start Baton with srun or torchrun."
        )
    if slurm.batch_job_id():
        nodes = int(os.environ.get("SLURM_JOB_NUM_NODES", 1))
        tasks = int(os.environ.get("SLURM_NTASKS", 1))
        if nodes > 1 or tasks not in (1, layout.devices):
            raise InputError(
                f"This job has {tasks} task(s) on {nodes} node(s), but trainer.devices is "
                f"{layout.devices} and no launcher started the ranks. Put `srun` in front."
            )


def visible_gpus() -> int:
    """Counted without torch, so that the config is checked at once."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return len([name for name in listed.split(",") if name not in ("", "-1")])
    return sum(line.startswith("GPU ") for line in driver.nvidia_smi("-L"))
