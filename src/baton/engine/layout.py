"""How many ranks there are, and which one this process is, whoever started it."""

import os
import re
from dataclasses import dataclass

from baton.cluster.slurm import client as slurm
from baton.errors import InputError


@dataclass(frozen=True)
class RankLayout:
    """The shape of a job, and this process's place in it. The default is a lone process."""

    nodes: int = 1
    devices: int = 1  # the ranks on each node
    rank: int = 0
    local_rank: int = 0

    @property
    def world_size(self) -> int:
        return self.nodes * self.devices

    def environment(self) -> dict[str, str]:
        """Return torchrun's variables, which torch and Lightning both read."""
        return {
            "WORLD_SIZE": str(self.world_size),
            "LOCAL_WORLD_SIZE": str(self.devices),
            "RANK": str(self.rank),
            "LOCAL_RANK": str(self.local_rank),
            "GROUP_RANK": str(self.rank // self.devices),
        }


def layout_from_launcher() -> RankLayout | None:
    """Return this rank's layout if srun, torchrun or Baton's own launcher started it."""
    env = os.environ
    if not {"RANK", "LOCAL_RANK", "WORLD_SIZE"} <= env.keys():
        if slurm.in_step():
            return _srun_layout()
        return None
    world_size = int(env["WORLD_SIZE"])
    if "LOCAL_WORLD_SIZE" in env:
        devices = int(env["LOCAL_WORLD_SIZE"])
    elif not slurm.in_step():
        devices = world_size
    elif world_size == int(env["SLURM_STEP_NUM_TASKS"]):
        return _srun_layout()  # a site's hook, such as enroot's, has copied SLURM's variables
    else:  # each task has started several ranks
        devices = world_size // int(env["SLURM_STEP_NUM_NODES"])
    return RankLayout(world_size // devices, devices, int(env["RANK"]), int(env["LOCAL_RANK"]))


def _srun_layout() -> RankLayout:
    env = os.environ
    tasks = int(env["SLURM_STEP_NUM_TASKS"])
    nodes = int(env["SLURM_STEP_NUM_NODES"])
    spread = env["SLURM_STEP_TASKS_PER_NODE"]  # such as 4(x2) or 3,1
    if len({part.split("(")[0] for part in spread.split(",")}) > 1:
        raise InputError(f"The job's tasks are spread unevenly ({spread}): set --ntasks-per-node.")
    # A list such as `gpu[07-09,12],cpu1` begins with the host `gpu07`.
    first_host = re.sub(r"\[(\d+)[^\]]*\]", r"\1", env["SLURM_STEP_NODELIST"]).split(",")[0]
    env.setdefault("MASTER_ADDR", first_host)
    devices = tasks // nodes
    local_rank = int(env["SLURM_LOCALID"])
    # SLURM_PROCID is not used, because SLURM may deal its task numbers to the nodes in rotation.
    rank = int(env["SLURM_NODEID"]) * devices + local_rank
    return RankLayout(nodes, devices, rank, local_rank)
