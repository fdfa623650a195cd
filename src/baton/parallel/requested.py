"""The ranks that a config asks for, and each one's share of the machine."""

import os
import sys

import psutil

from baton.cluster.slurm import client as slurm
from baton.config.schema import TrainerConfig
from baton.engine.layout import RankLayout, layout_from_launcher
from baton.errors import InputError
from baton.parallel import driver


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
