"""From the launcher's settings to what submitit needs for a job that saves and comes back."""

import logging
import os
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from baton.cluster import slurm
from baton.cluster.layout import Layout, visible_gpus
from baton.config.schema import TrainerConfig
from baton.errors import InputError

log = logging.getLogger(__name__)

Settings = dict[str, Any]
_NOT_FOR_SUBMITIT = (
    "_target_",
    "submitit_folder",
    "max_num_timeout",
    "wait",
    "prepare",
    "max_download_gb",
)
_GENERIC = (
    "name",
    "timeout_min",
    "mem_gb",
    "nodes",
    "cpus_per_task",
    "gpus_per_node",
    "tasks_per_node",
    "stderr_to_stdout",
)
_CPUS_A_GPU = 4  # to tokenize and to write checkpoints beside the training thread


def job_layout(trainer: TrainerConfig, settings: Settings) -> Layout:
    """Nodes and devices may be stated on either side, or on both if they agree."""
    automatic = trainer.devices in ("auto", -1)
    devices = {
        "trainer.devices": None if automatic else trainer.devices,
        "hydra.launcher.tasks_per_node": settings.get("tasks_per_node"),
        "hydra.launcher.gpus_per_node": settings.get("gpus_per_node"),
        "hydra.launcher.gres": _gpus_in(settings.get("gres") or ""),
    }
    nodes = {"trainer.num_nodes": trainer.num_nodes, "hydra.launcher.nodes": settings.get("nodes")}
    if automatic and not any(devices.values()):
        raise InputError("trainer.devices=auto cannot count another machine's GPUs: give a number.")
    return Layout(_agreed(nodes), _agreed(devices))


def _gpus_in(gres: str) -> int | None:
    asked = re.search(r"(?:^|,)gpu(?::[^:,]+)?:(\d+)(?:,|$)", gres)
    return int(asked[1]) if asked else None


def _agreed(counts: dict[str, int | None]) -> int:
    stated = {key: count for key, count in counts.items() if count}
    if len(set(stated.values())) > 1 or min(stated.values(), default=1) < 1:
        listed = " and ".join(f"{key}={count}" for key, count in stated.items())
        raise InputError(f"{listed}: these must be one positive number. State it once.")
    return max(stated.values(), default=1)


def warning_seconds(settings: Settings) -> int:
    limit, stated = settings["timeout_min"] * 60, settings.get("signal_delay_s")
    if limit <= (stated or 0):
        raise InputError(
            f"hydra.launcher.timeout_min={settings['timeout_min']} leaves no time to train before "
            f"the warning (hydra.launcher.signal_delay_s={stated})."
        )
    return int(min(120, limit // 4) if stated is None else stated)


def local_parameters(trainer: TrainerConfig, settings: Settings) -> Settings:
    layout = job_layout(trainer, settings)
    if layout.nodes > 1:
        raise InputError("hydra/launcher=submitit_local has one node: leave trainer.num_nodes out.")
    parameters = _stock(settings, layout)
    if trainer.accelerator != "cpu" and visible_gpus():
        parameters.setdefault("gpus_per_node", layout.devices)
        if re.fullmatch(r"\d+(,\d+)*", listed := os.environ.get("CUDA_VISIBLE_DEVICES", "")):
            parameters["local_visible_gpus"] = [int(number) for number in listed.split(",")]
    return parameters


def slurm_parameters(trainer: TrainerConfig, settings: Settings) -> Settings:
    layout = job_layout(trainer, settings)
    parameters = _stock(settings, layout)
    extra = {"signal": f"USR1@{warning_seconds(settings)}", "requeue": True}
    parameters["additional_parameters"] = extra | settings["additional_parameters"]
    stated = [*parameters, *settings["additional_parameters"]]
    if not any(key.startswith(("gpus", "gres")) for key in stated):
        partition = settings["additional_parameters"].get("partition", settings["partition"])
        if trainer.accelerator == "cuda" or (
            trainer.accelerator == "auto" and _has_gpus(partition)
        ):
            parameters["gpus_per_node"] = layout.devices
            if "cpus_per_gpu" not in parameters:
                parameters.setdefault("cpus_per_task", _CPUS_A_GPU)
    if parameters.get("gpus_per_node") == 0:
        del parameters["gpus_per_node"]
    parameters["srun_args"] = ["--kill-on-bad-exit=1", *settings["srun_args"]]
    if "cpus_per_task" in parameters:  # some versions of srun do not inherit it from sbatch
        parameters["srun_args"].append(f"--cpus-per-task={parameters['cpus_per_task']}")
    return {key if key in _GENERIC else f"slurm_{key}": value for key, value in parameters.items()}


def _has_gpus(partition: str | None) -> bool:
    """For a list of partitions, or for the default one."""
    known = slurm.partitions()
    found = [
        gpus
        for name, gpus in known.items()
        if (name.rstrip("*") in partition.split(",") if partition else name.endswith("*"))
    ]
    if not found:  # sbatch decides, since a site may hide partitions or choose them itself
        log.warning(
            "No GPU is requested, because sinfo does not list the partition %s. It lists %s.",
            partition or "to use by default",
            ", ".join(known),
        )
    elif not any(found):
        log.info("The partition has no GPUs, so the job will run on CPU.")
    return any(found)


def _stock(settings: Settings, layout: Layout) -> Settings:
    given = {k: v for k, v in settings.items() if v is not None and k not in _NOT_FOR_SUBMITIT}
    return given | {"nodes": layout.nodes, "tasks_per_node": layout.devices}


def frozen_code_lines(code: Path) -> list[str]:
    """Shell lines after which Python imports the snapshot, and not the working directory."""
    return [
        f"export PYTHONPATH={shlex.quote(str(code))}${{PYTHONPATH:+:$PYTHONPATH}}",
        "export PYTHONSAFEPATH=1",
        "set +e",  # a failed srun must reach the lines that retry it
    ]


def retry_lines(run_dirs: Sequence[Path]) -> list[str]:
    """Shell lines to follow srun: a crashed rank cannot requeue itself."""
    return [
        "status=$?",
        f"runs=({shlex.join(map(str, run_dirs))})",
        f'[ "$status" = 0 ] || {shlex.quote(sys.executable)} -m baton retry "$status" '
        '"${runs[${SLURM_ARRAY_TASK_ID:-0}]}"',
        'exit "$status"',
    ]
