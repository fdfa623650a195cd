"""How many ranks there are, and which one this process is, whoever started it."""

import os
import re
import sys
from dataclasses import dataclass

import psutil

from baton.config.schema import TrainerConfig
from baton.errors import InputError
from baton.hardware import driver
from baton.resilience import slurm


@dataclass(frozen=True)
class Layout:
    nodes: int = 1
    devices: int = 1  # ranks a node
    rank: int = 0
    local_rank: int = 0

    @property
    def world_size(self) -> int:
        return self.nodes * self.devices

    def environment(self) -> dict[str, str]:
        """torchrun's variables, which torch and Lightning both read."""
        return {
            "WORLD_SIZE": str(self.world_size),
            "LOCAL_WORLD_SIZE": str(self.devices),
            "RANK": str(self.rank),
            "LOCAL_RANK": str(self.local_rank),
            "GROUP_RANK": str(self.rank // self.devices),
        }


def launched_layout(trainer: TrainerConfig) -> Layout | None:
    """This rank's place, if a launcher started the ranks; None if Baton must start them."""
    env = os.environ
    if "LOCAL_RANK" in env and "WORLD_SIZE" in env:
        world_size = int(env["WORLD_SIZE"])
        devices = int(env.get("LOCAL_WORLD_SIZE", world_size))
        layout = Layout(world_size // devices, devices, int(env["RANK"]), int(env["LOCAL_RANK"]))
    elif slurm.in_step():
        layout = _srun_layout()
    else:
        _check_unlaunched(trainer)
        return None
    for name, stated, started in (
        ("devices", trainer.devices, layout.devices),
        ("num_nodes", trainer.num_nodes, layout.nodes),
    ):
        if stated not in (None, "auto", -1, started):
            raise InputError(
                f"trainer.{name}={stated}, but the launcher started {layout.devices} rank(s) on "
                f"each of {layout.nodes} node(s). Change one, or leave trainer.{name} at null."
            )
    return layout


def requested_layout(trainer: TrainerConfig) -> Layout:
    """What the config asks for, with no launcher to follow."""
    if trainer.devices in ("auto", -1):
        gpus = 0 if trainer.accelerator == "cpu" else visible_gpus()
        return Layout(trainer.num_nodes or 1, gpus or 1)
    return Layout(trainer.num_nodes or 1, trainer.devices or 1)


def host_memory(layout: Layout) -> int:
    """One rank's share of the node's memory, or of the job's."""
    granted = int(os.environ.get("SLURM_MEM_PER_NODE", 0)) * 2**20
    return (granted or psutil.virtual_memory().total) // layout.devices


def share_cores(layout: Layout) -> None:
    """Keep the ranks of a node from each taking all of its cores. Call before torch is imported."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    if slurm.in_step() and "LOCAL_RANK" not in os.environ:
        threads = min(cores, int(os.environ.get("SLURM_CPUS_PER_TASK", 1)))
    elif layout.devices > 1:
        threads = max(1, cores // layout.devices)
    else:
        return
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))


def _srun_layout() -> Layout:
    env = os.environ
    tasks, nodes = int(env["SLURM_STEP_NUM_TASKS"]), int(env["SLURM_STEP_NUM_NODES"])
    spread = env["SLURM_STEP_TASKS_PER_NODE"]  # such as 4(x2) or 3,1
    if len({part.split("(")[0] for part in spread.split(",")}) > 1:
        raise InputError(f"The job's tasks are spread unevenly ({spread}): set --ntasks-per-node.")
    first_host = re.sub(r"\[(\d+)[^\]]*\]", r"\1", env["SLURM_STEP_NODELIST"]).split(",")[0]
    env.setdefault("MASTER_ADDR", first_host)
    # Below the ports that the kernel hands out, and apart from other jobs on the node.
    port = 15000 + (int(env["SLURM_JOB_ID"]) * 13 + int(env["SLURM_STEP_ID"])) % 15000
    env.setdefault("MASTER_PORT", str(port))
    # By node and local id, since SLURM may deal out its own numbers in rotation.
    devices, local_rank = tasks // nodes, int(env["SLURM_LOCALID"])
    return Layout(nodes, devices, int(env["SLURM_NODEID"]) * devices + local_rank, local_rank)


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
