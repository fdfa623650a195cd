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


class NodeShare(NamedTuple):
    """A job's part of a node."""

    cpus: int
    gpus: int


@dataclass(frozen=True)
class Node:
    """One kind of node. Memory is in MiB, as SLURM counts it."""

    cpus: int
    memory: int
    gpus: Counter[str]  # by type
    defaults: dict[str, int]  # the partition's DefMemPerCPU, DefCpuPerGPU and so on

    def holds(self, wanted: Counter[str]) -> bool:
        by_type = all(self.gpus[kind] >= count for kind, count in wanted.items() if kind)
        return by_type and self.gpus.total() >= wanted.total()

    def default_memory(self, share: NodeShare | None) -> float:
        """What a job that names no memory can count on. With no `share`, it has the whole node."""
        if self.memory <= 1:  # the site has not told SLURM of its memory, so none is handed out
            return math.inf
        cpus, gpus = share or (self.cpus, self.gpus.total())
        counts = {"DefMemPerGPU": gpus, "DefMemPerCPU": cpus, "DefMemPerNode": 1}
        given = (self.defaults[key] * n for key, n in counts.items() if key in self.defaults)
        return next(given, 0 if share else self.memory)

    def most_memory(self, share: NodeShare | None) -> int:
        """Past MaxMemPerCPU, SLURM multiplies the job's CPUs, or refuses it."""
        cpus = share.cpus if share else self.cpus
        return min(self.memory, cpus * self.defaults.get("MaxMemPerCPU", self.memory))


def gpus_in(gres: str) -> Counter[str]:
    """By type, which is "" for any: from `gpu`, `gpu:2`, `gres/gpu:a100:2(S:0,1),scratch:9`..."""
    found: Counter[str] = Counter()
    for entry in re.sub(r"\(.*?\)", "", gres).split(","):
        if match := re.fullmatch(r"(?:gres[/:])?gpu(?::(.+?))??(?:[:=](\d+))?", entry.strip()):
            found[match[1] or ""] += int(match[2] or 1)
    return found


def nodes_of(partitions: str | None) -> list[Node]:
    """The kinds of node in a list of partitions, or in the default one."""
    listing = slurm.run("sinfo", "--all", "--exact", "--noheader", "-o%P %c %m %G")
    rows = [row for line in listing.splitlines() if len(row := line.split()) == 4]
    wanted = partitions.split(",") if partitions else [row[0] for row in rows if "*" in row[0]]
    limits_of, nodes = functools.cache(_limits), []
    for name, cpus, memory, gres in rows:
        if name in wanted or name.rstrip("*") in wanted:
            limits = limits_of(name.rstrip("*"))
            most_cpus = min(int(cpus), limits.get("MaxCPUsPerNode", int(cpus)))
            most_memory = min(int(memory), limits.get("MaxMemPerNode", int(memory)))
            nodes.append(Node(most_cpus, most_memory, gpus_in(gres), limits))
    if not nodes:  # sbatch decides, since a site may hide partitions or choose them itself
        log.warning(
            "sinfo does not list the partition %s, so its GPUs are not known. It lists %s.",
            partitions or "to use by default",
            ", ".join(dict.fromkeys(row[0] for row in rows)),
        )
    return nodes


def _limits(partition: str) -> dict[str, int]:
    """The partition's own defaults and maxima, and the cluster's where it has none of a kind."""
    own, cluster = _show("partition", partition), _show("config")
    kinds = {key.partition("Per")[0] for key in own}
    return own | {key: n for key, n in cluster.items() if key.partition("Per")[0] not in kinds}


def _show(*what: str) -> dict[str, int]:
    shown = slurm.run("scontrol", "--all", "show", *what)
    found = re.findall(r"\b((?:Max|Def)(?:Mem|Cpu|CPUs)Per\w+) *= *([1-9]\d*)", shown)
    return {key: int(value) for key, value in found}
