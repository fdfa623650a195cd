"""`hydra.launcher.min_nodes`: a job that takes as many nodes as are free."""

import re
from contextlib import suppress

from baton.cluster.submit import partitions, resources
from baton.cluster.submit.resources import Options, Settings
from baton.config.schema import Config
from baton.engine.layout import RankLayout
from baton.errors import BatonError, InputError
from baton.models import cost
from baton.parallel.gpus import GPUS

# With any of these, SLURM would hold the job to one number of nodes.
_FIXING = ("ntasks", "ntasks-per-node", "gpus", "gpus-per-task", "ntasks-per-gpu", "tres-per-task")


def smallest_layout(config: Config, settings: Settings) -> RankLayout:
    """The least that an attempt may get."""
    largest = resources.job_layout(config.trainer, settings)
    if (least := settings.get("min_nodes")) in (None, largest.nodes):
        return largest
    asked = f"hydra.launcher.min_nodes={least}"
    if not 1 <= least <= largest.nodes:
        raise InputError(f"{asked} must be from 1 to trainer.num_nodes, which is {largest.nodes}.")
    options = resources.stated_options(settings)
    if fixing := [name for name in _FIXING if options.get(name) is not None]:
        raise InputError(
            f"{asked} does not go with --{fixing[0]}, which fixes the job's size. Use "
            "trainer.devices, and hydra.launcher.gres for a type of GPU."
        )
    if config.datamodule.node:
        raise InputError(
            f"{asked} needs Baton's datamodule. Yours divides the data by rank, so its batches "
            "would change with the nodes."
        )
    return RankLayout(least, largest.devices)


def check_fit(config: Config, settings: Settings) -> None:
    """Refuse a minimum that the model would not fit, by `baton plan`'s estimate."""
    least = smallest_layout(config, settings)
    device = _largest_device(config, resources.stated_options(settings), least)
    if device is None or _fits(config, least, *device):
        return
    most = resources.job_layout(config.trainer, settings).nodes
    enough = [
        n
        for n in range(least.nodes, most + 1)
        if _fits(config, RankLayout(n, least.devices), *device)
    ]
    way_out = f"It fits from {enough[0]} nodes up." if enough else f"Nor does it fit on {most}."
    raise InputError(
        f"hydra.launcher.min_nodes={least.nodes}: the model would not fit on {least.world_size} "
        f"device(s) of {device[1] / 1e9:.0f} GB. {way_out} See `baton plan`."
    )


def sbatch_options(largest: RankLayout, least: int, options: Options) -> Options:
    """With a number of tasks, SLURM always gives the minimum. So only srun is told of them."""
    reshaped: Options = {"nodes": f"{least}-{largest.nodes}", "ntasks-per-node": None}
    if not options.get("cpus-per-gpu"):  # sbatch now counts one task a node
        reshaped["cpus-per-task"] = int(options.get("cpus-per-task") or 1) * largest.devices
    return reshaped


def _fits(config: Config, layout: RankLayout, device_type: str, memory: int) -> bool:
    ranks = layout.world_size, layout.devices
    hardware = cost.Hardware.of(config.trainer, device_type, memory, *ranks)
    return cost.fits(config, hardware, cost.micro_batch_size(config, hardware))


def _largest_device(config: Config, options: Options, layout: RankLayout) -> tuple[str, int] | None:
    """The type and memory of the best that a rank can hope for, so that no refusal is wrong."""
    nodes = []
    with suppress(BatonError):
        nodes = partitions.nodes_of(options.get("partition"))
    on_offer = [kind for node in nodes for kind in node.gpus]
    stated = resources.stated_gpus(options, layout)
    accelerator, has_gpus = config.trainer.accelerator, on_offer if stated is None else stated
    if accelerator == "cuda" or (has_gpus and accelerator != "cpu"):
        kinds = [*filter(None, stated or ())] or on_offer or [""]
        return "cuda", max(_gpu_memory(f"{kind} {options.get('constraint')}") for kind in kinds)
    most = max((node.memory for node in nodes), default=0)
    return ("cpu", most * 2**20 // layout.devices) if most > 1 else None


def _gpu_memory(name: str) -> int:
    """From a site's name for it, such as `a100`, `nvidia_a100-40gb` or `v100_32g`."""
    if size := re.search(r"(?<![a-z\d])(\d\d+)gb?\b", name.lower()):
        return int(size[1]) * 2**30
    words = re.split(r"[^a-z\d]+", name.lower())
    known = [gpu for key, gpu in GPUS.items() if set(key.split("-")) <= set(words)]
    return max(gpu.memory for gpu in known or GPUS.values())
