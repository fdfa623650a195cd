"""How many ranks there are, and which one this process is, whoever started it."""

import os
import re
from dataclasses import dataclass

from baton.errors import InputError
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


def layout_from_launcher() -> Layout | None:
    """This rank's place, if srun, torchrun or Baton's own launcher started it."""
    env = os.environ
    if {"RANK", "LOCAL_RANK", "WORLD_SIZE"} <= env.keys():
        world_size = int(env["WORLD_SIZE"])
        devices = int(env.get("LOCAL_WORLD_SIZE", world_size))
        return Layout(world_size // devices, devices, int(env["RANK"]), int(env["LOCAL_RANK"]))
    return _srun_layout() if slurm.in_step() else None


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
