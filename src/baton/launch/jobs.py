"""From the launcher's settings to what submitit needs for a job that saves and comes back."""

import logging
import os
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from baton.config.schema import TrainerConfig
from baton.errors import InputError
from baton.hardware.layout import visible_gpus
from baton.launch import resources
from baton.launch.resources import Settings, job_layout
from baton.resilience.layout import Layout

log = logging.getLogger(__name__)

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
# Where the submitter has put the tokenizer and the tokens.
_CACHE_VARIABLES = ("BATON_CACHE", "XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE")
# The tasks' command. It names what they cannot do without, whatever `srun_args` exports.
TASK_PYTHON = (
    '/usr/bin/env ENVIRONMENT=BATCH PYTHONPATH="$PYTHONPATH" PYTHONSAFEPATH=1 '
    # Through a shell, since env would take a path with `=` in it for one more variable.
    + shlex.join(["/bin/sh", "-c", 'exec "$0" "$@"', sys.executable])
)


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


def slurm_parameters(trainer: TrainerConfig, settings: Settings, rank_memory: int) -> Settings:
    """`rank_memory` is the host memory of a rank that has a GPU, in bytes."""
    layout = job_layout(trainer, settings)
    parameters, added = _stock(settings, layout), resources.complete(trainer, settings, rank_memory)
    log.info("Requesting %s", resources.describe(settings, layout, added))
    if parameters.get("gpus_per_node") == 0:
        del parameters["gpus_per_node"]
    stated = resources.stated_options(settings)
    requeue = None if stated.get("no-requeue") else True
    more = {"signal": f"USR1@{warning_seconds(settings)}", "requeue": requeue}
    more |= added | settings["additional_parameters"]
    # Spelt as submitit spells its own, which they then replace.
    parameters["additional_parameters"] = {
        name.replace("-", "_"): value for name, value in more.items() if value is not None
    }
    parameters["srun_args"] = [*_srun_arguments(stated | added), *settings["srun_args"]]
    return {key if key in _GENERIC else f"slurm_{key}": value for key, value in parameters.items()}


def refusal(words: str, settings: Settings) -> InputError:
    """sbatch's `words`, and the way out if they are about memory that the user did not ask for."""
    if "memory" in words.lower() and not resources.states_memory(settings):
        words += "\nTo leave it to the site, add +hydra.launcher.additional_parameters.mem=null."
    return InputError(f"SLURM refused the job: {words}")


def _srun_arguments(options: resources.Options) -> list[str]:
    # Left alone, srun takes sbatch's --export=NONE for its own, and drops what `setup` exports.
    arguments = ["--kill-on-bad-exit=1", "--export=ALL"]
    if cpus := options.get("cpus-per-task"):  # some versions of srun do not inherit it
        arguments.append(f"--cpus-per-task={cpus}")
    binds = options.keys() & {"gpus-per-task", "ntasks-per-gpu", "tres-per-task"}
    if binds and not options.keys() & {"gpu-bind", "tres-bind"}:
        arguments.append("--gpu-bind=none")  # NCCL is fast only between GPUs that see each other
    return arguments


def _stock(settings: Settings, layout: Layout) -> Settings:
    given = {k: v for k, v in settings.items() if v is not None and k not in _NOT_FOR_SUBMITIT}
    return given | {"nodes": layout.nodes, "tasks_per_node": layout.devices}


def cache_lines() -> list[str]:
    """Shell lines that lead to the submitter's caches, even under sbatch's --export=NONE."""
    known = [name for name in _CACHE_VARIABLES if name in os.environ]
    return [f"export {name}={shlex.quote(os.environ[name])}" for name in known]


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
