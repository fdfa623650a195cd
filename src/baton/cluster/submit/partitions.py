"""What the nodes of a partition have, and what the site gives a job that does not ask."""

import functools
import logging
import math
import re
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from baton.cluster.slurm import client as slurm

log = logging.getLogger(__name__)

_GPU_ENTRY = re.compile(r"(?:gres[/:])?gpu(?::(?P<type>.+?))??(?:[:=](?P<count>\d+))?")


class NodeShare(NamedTuple):
    """The part of a node that one job gets."""

    cpus: int
    gpus: int


@dataclass(frozen=True)
class Node:
    """One kind of node. Memory is in MiB, as SLURM counts it."""

    cpus: int
    memory: int
    gpus: Counter[str]  # by type
    defaults: dict[str, int]  # the partition's DefMemPerCPU, DefCpuPerGPU, MaxMemPerCPU and so on

    def holds(self, wanted: Counter[str]) -> bool:
        """Tell whether the node has the `wanted` GPUs, where the type "" stands for any."""
        has_the_types = all(self.gpus[kind] >= count for kind, count in wanted.items() if kind)
        return has_the_types and self.gpus.total() >= wanted.total()

    def default_memory(self, share: NodeShare | None) -> float:
        """Return what a job gets that asks for no memory. No `share` means the whole node."""
        if self.memory <= 1:  # the site has not told SLURM of its memory, so none is rationed
            return math.inf
        cpus, gpus = share or (self.cpus, self.gpus.total())
        for key, count in (("DefMemPerGPU", gpus), ("DefMemPerCPU", cpus), ("DefMemPerNode", 1)):
            if key in self.defaults:
                return self.defaults[key] * count
        return 0 if share else self.memory

    def most_memory(self, share: NodeShare | None) -> int:
        """Return the most that a job can ask for. Past MaxMemPerCPU, SLURM adds CPUs or refuses."""
        cpus = share.cpus if share else self.cpus
        return min(self.memory, cpus * self.defaults.get("MaxMemPerCPU", self.memory))


def gpus_in(gres: str) -> Counter[str]:
    """Count the GPUs in a list such as `gpu:2` or `gres/gpu:a100:2(S:0,1),scratch:9`, by type.

    GPUs of no stated type are counted under "".
    """
    found: Counter[str] = Counter()
    without_sockets = re.sub(r"\(.*?\)", "", gres)
    for entry in without_sockets.split(","):
        match = _GPU_ENTRY.fullmatch(entry.strip())
        if match:
            found[match["type"] or ""] += int(match["count"] or 1)
    return found


def nodes_of(partitions: str | None) -> list[Node]:
    """Return the kinds of node in a comma-separated list of partitions, or in the default one."""
    listing = slurm.run("sinfo", "--all", "--exact", "--noheader", "-o%P %c %m %G")
    rows = [row for row in map(str.split, listing.splitlines()) if len(row) == 4]
    limits_of = functools.cache(_limits)
    nodes = []
    for label, cpus, memory, gres in rows:
        name = label.rstrip("*")  # sinfo marks the default partition with a star
        is_wanted = name in partitions.split(",") if partitions else label.endswith("*")
        if is_wanted:
            limits = limits_of(name)
            usable_cpus = min(int(cpus), limits.get("MaxCPUsPerNode", int(cpus)))
            usable_memory = min(int(memory), limits.get("MaxMemPerNode", int(memory)))
            nodes.append(Node(usable_cpus, usable_memory, gpus_in(gres), limits))
    if not nodes:  # this is no error, since a site may hide partitions or choose them itself
        log.warning(
            "sinfo does not list the partition %s, so its GPUs are not known. It lists %s.",
            partitions or "to use by default",
            ", ".join(dict.fromkeys(row[0] for row in rows)),
        )
    return nodes


def _limits(partition: str) -> dict[str, int]:
    """Return a partition's defaults and maxima, with the cluster's where it sets none."""
    own = _limits_shown("partition", partition)
    # A partition's DefMemPerGPU replaces the cluster's DefMemPerCPU too: both are of kind DefMem.
    own_kinds = {key.partition("Per")[0] for key in own}
    cluster = _limits_shown("config")
    return own | {key: n for key, n in cluster.items() if key.partition("Per")[0] not in own_kinds}


def _limits_shown(*entity: str) -> dict[str, int]:
    shown = slurm.run("scontrol", "--all", "show", *entity)
    found = re.findall(r"\b((?:Max|Def)(?:Mem|Cpu|CPUs)Per\w+) *= *([1-9]\d*)", shown)
    return {key: int(value) for key, value in found}
