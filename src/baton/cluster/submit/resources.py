"""What a job asks SLURM for: a GPU a task, and the CPUs and host memory to feed it.

Options go by sbatch's names. Whatever the user states stays as it is.
"""

import functools
import logging
import math
import os
import re
from collections import Counter
from contextlib import suppress
from typing import Any

from baton.cluster.submit import partitions
from baton.cluster.submit.partitions import Node, NodeShare, gpus_in
from baton.config.schema import TrainerConfig
from baton.engine.layout import RankLayout
from baton.errors import BatonError, InputError

log = logging.getLogger(__name__)

Settings = dict[str, Any]  # `hydra.launcher`
Options = dict[str, Any]

_CPUS_A_GPU = 4  # to tokenize, to compile and to write checkpoints beside the training thread
_CPU_OPTIONS = ("cpus-per-task", "cpus-per-gpu")
_MEMORY_OPTIONS = ("mem", "mem-per-cpu", "mem-per-gpu")
_GPU_OPTIONS = (
    "gres",
    "gpus",
    "gpus-per-node",
    "gpus-per-socket",
    "gpus-per-task",
    "tres-per-task",
    "ntasks-per-gpu",
)
_OTHER_OPTIONS = ("partition", "constraint", "exclusive", "gpu-bind")
_SHOWN = (*_GPU_OPTIONS, *_CPU_OPTIONS, *_MEMORY_OPTIONS, *_OTHER_OPTIONS)


def stated_options(settings: Settings) -> Options:
    """The launcher's keys, then `additional_parameters`, then sbatch's variables, which win.

    An option whose value is None is left to the site.
    """
    keys = {name: settings.get(name.replace("-", "_")) for name in _SHOWN}
    keys["mem"] = None if settings.get("mem_gb") is None else f"{settings['mem_gb']}G"
    options = {name: value for name, value in keys.items() if value is not None}
    if "additional_parameters" in settings:  # only SLURM's launcher has them
        options |= {k.replace("_", "-"): v for k, v in settings["additional_parameters"].items()}
        for name in _SHOWN:
            variable = "MEM_PER_NODE" if name == "mem" else name.replace("-", "_").upper()
            if (value := os.environ.get(f"SBATCH_{variable}")) and name != "cpus-per-task":
                if str(options.get(name) or value) != value:
                    _warn_once(f"SBATCH_{variable}={value}", f"--{name}={options[name]}")
                options[name] = value
    return options


@functools.cache
def _warn_once(variable: str, option: str) -> None:
    log.warning(
        "%s is set, and sbatch takes it over your %s. Unset it if need be.", variable, option
    )


def states_memory(settings: Settings) -> bool:
    return not stated_options(settings).keys().isdisjoint(_MEMORY_OPTIONS)


def without_gpus(settings: Settings) -> Settings:
    """The same request for one task on one node, with no GPU."""
    gone = {*_GPU_OPTIONS, "cpus-per-gpu", "mem-per-gpu", "gpu-bind", "exclusive", "nodes"}
    gone |= {"tasks-per-node", "min-nodes", "ntasks", "ntasks-per-node"}
    more = settings["additional_parameters"].items()
    return settings | {
        **{name: None for name in settings if name.replace("_", "-") in gone},
        "additional_parameters": {k: v for k, v in more if k.replace("_", "-") not in gone},
    }


def job_layout(trainer: TrainerConfig, settings: Settings) -> RankLayout:
    """Nodes and devices may be stated on either side, or on both if they agree."""
    options, more = stated_options(settings), "hydra.launcher.additional_parameters"
    nodes = _agreed(
        {
            "trainer.num_nodes": trainer.num_nodes,
            "hydra.launcher.nodes": settings.get("nodes"),
            f"{more}.nodes": _count(options.get("nodes")),
        }
    )
    automatic, nodes = trainer.devices in ("auto", -1), nodes or 1
    devices = _agreed(
        {
            "trainer.devices": None if automatic else trainer.devices,
            "hydra.launcher.tasks_per_node": settings.get("tasks_per_node"),
            "hydra.launcher.gpus_per_node": _typed(settings.get("gpus_per_node")).total(),
            "hydra.launcher.gres": gpus_in(settings.get("gres") or "").total(),
            f"{more}.ntasks-per-node": _count(options.get("ntasks-per-node")),
            f"{more}.ntasks (a node)": _each_node(options, "ntasks", nodes).total(),
        }
    )
    gpus = _node_gpus(options, nodes).total()
    if automatic and not (devices or gpus):
        raise InputError("trainer.devices=auto cannot count another machine's GPUs: give a number.")
    if 0 < gpus < devices:
        raise InputError(
            f"{_flags(options, _GPU_OPTIONS)} gives a node {gpus} GPU(s), and its {devices} tasks "
            "(trainer.devices) need one each."
        )
    return RankLayout(nodes, devices or gpus or 1)


def complete(trainer: TrainerConfig, settings: Settings, rank_memory: int) -> Options:
    """The options to add to those stated. `rank_memory` is a rank's bytes of host memory."""
    options, layout = stated_options(settings), job_layout(trainer, settings)
    if trainer.accelerator == "cpu":
        return {}
    added: Options = {}
    nodes: list[Node] = []
    if (gpus := stated_gpus(options, layout)) is not None or trainer.accelerator == "cuda":
        with suppress(BatonError):  # the request stands without the nodes' sizes
            nodes = partitions.nodes_of(options.get("partition"))
    else:
        nodes = partitions.nodes_of(options.get("partition"))
        if not any(node.gpus for node in nodes):
            log.info("No GPU is requested: the partition shows none. The job will run on CPU.")
            return {}
    if gpus is None:
        added["gpus-per-node"], gpus = layout.devices, Counter({"": layout.devices})
    elif not gpus.total():
        return {}
    elif "gpus" in options and "gpus-per-node" not in options and layout.nodes > 1:
        # A total alone may be spread unevenly.
        added["gpus-per-node"] = ",".join(f"{k}:{n}".lstrip(":") for k, n in gpus.items())
    if gpus.total() > layout.devices:
        log.warning(
            "Only %d of a node's %d GPUs will be used: one a task.", layout.devices, gpus.total()
        )
    return added | _cpus_and_memory(options, layout, gpus, nodes, rank_memory)


def describe(settings: Settings, layout: RankLayout, added: Options) -> str:
    options = {"nodes": layout.nodes, "ntasks-per-node": layout.devices}
    options |= {"time": settings["timeout_min"]} | stated_options(settings) | added
    return _flags(options, ("nodes", "ntasks-per-node", *_SHOWN, "time"))


def _cpus_and_memory(
    options: Options, layout: RankLayout, gpus: Counter[str], nodes: list[Node], rank_memory: int
) -> Options:
    fitting = [node for node in nodes if node.holds(gpus)]
    if nodes and not fitting:
        kinds = {",".join(f"gpu:{k}:{n}" for k, n in node.gpus.items()) for node in nodes}
        has = " or ".join(sorted(kind.replace("::", ":") or "no GPU" for kind in kinds))
        log.warning("No node of the partition has these GPUs: they have %s.", has)
    added: Options = {}
    if not options.keys() & _CPU_OPTIONS and "cpu" not in str(options.get("tres-per-task")):
        wanted = max([_CPUS_A_GPU, *(node.defaults.get("DefCpuPerGPU", 0) for node in fitting)])
        # At most a GPU's share, so that the node's other GPUs can still be used.
        shares = (node.cpus // node.gpus.total() for node in fitting or nodes if node.gpus)
        added["cpus-per-task"] = max(1, min([wanted, *shares]))
    if not options.keys() & _MEMORY_OPTIONS:
        needed = 1024 * math.ceil(layout.devices * rank_memory / 2**30)
        by_task = layout.devices * (_count((options | added).get("cpus-per-task")) or 1)
        cpus = gpus.total() * (_count(options.get("cpus-per-gpu")) or 0) or by_task
        share = None if options.get("exclusive") is True else NodeShare(cpus, gpus.total())
        if min((node.default_memory(share) for node in fitting), default=0) < needed:
            most = max((node.most_memory(share) for node in fitting), default=needed)
            added["mem"] = _memory_option(needed, most)
    return added


def _memory_option(needed: int, most: int) -> str:
    granted = min(needed, most)
    if granted < needed:
        log.warning(
            "The job may need %d GiB of host memory a node, and the partition gives it %.4g. If it "
            "is killed for that, use more nodes with trainer.strategy=fsdp, or more CPUs where "
            "memory goes by them.",
            needed // 1024,
            granted / 1024,
        )
    return f"{granted}M" if granted % 1024 else f"{granted // 1024}G"


def stated_gpus(options: Options, layout: RankLayout) -> Counter[str] | None:
    """A node's GPUs by type, or None if the options say nothing of GPUs."""
    if gpus := _node_gpus(options, layout.nodes):
        return gpus
    each = _typed(options.get("gpus-per-task")) or gpus_in(str(options.get("tres-per-task")))
    if each:
        return Counter({kind: count * layout.devices for kind, count in each.items()})
    if "ntasks-per-gpu" in options:
        return Counter({"": layout.devices})
    # A slice of a GPU cannot be had beside a whole one.
    no_whole_gpu = re.search(r"(^|[,/:])(none|shard|mps)(:|,|$)", str(options.get("gres")))
    return Counter() if no_whole_gpu else None


def _node_gpus(options: Options, nodes: int) -> Counter[str]:
    """From the options that do not depend on the number of tasks."""
    sockets = _count(options.get("sockets-per-node")) or 1
    return (
        _typed(options.get("gpus-per-node"))
        or gpus_in(str(options.get("gres")))
        or _each_node(options, "gpus", nodes)
        or Counter({k: n * sockets for k, n in _typed(options.get("gpus-per-socket")).items()})
    )


def _each_node(options: Options, name: str, nodes: int) -> Counter[str]:
    totals = _typed(options.get(name))
    if any(count % nodes for count in totals.values()):
        raise InputError(f"--{name}={options[name]} does not divide among {nodes} nodes.")
    return Counter({kind: count // nodes for kind, count in totals.items()})


def _typed(value: Any) -> Counter[str]:
    """From `2` or `a100:2,v100:1`."""
    entries = [] if value is None else str(value).split(",")
    return gpus_in(",".join(f"gpu:{entry}" for entry in entries))


def _count(value: Any) -> int | None:
    return int(value) if str(value).isdecimal() else None


def _agreed(counts: dict[str, int | None]) -> int:
    """0 if none is stated."""
    stated = {key: count for key, count in counts.items() if count}
    if len(set(stated.values())) > 1 or min(stated.values(), default=1) < 1:
        listed = " and ".join(f"{key}={count}" for key, count in stated.items())
        raise InputError(f"{listed}: these must be one positive number. State it once.")
    return max(stated.values(), default=0)


def _flags(options: Options, names: tuple[str, ...]) -> str:
    given = {name: options[name] for name in names if options.get(name) is not None}
    return " ".join(f"--{k}" if v is True else f"--{k}={v}" for k, v in given.items())
