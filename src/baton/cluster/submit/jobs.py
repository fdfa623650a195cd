"""From the launcher's settings to what submitit needs for a job that saves and comes back."""

import logging
import os
import re

from baton.cluster.submit import elastic, resources
from baton.cluster.submit.resources import Settings, job_layout
from baton.config.schema import Config, TrainerConfig
from baton.engine.layout import RankLayout
from baton.errors import InputError
from baton.parallel.devices import visible_gpus

log = logging.getLogger(__name__)

_NOT_FOR_SUBMITIT = (
    "_target_",
    "submitit_folder",
    "max_num_timeout",
    "wait",
    "prepare",
    "max_download_gb",
    "min_nodes",
    "prepare_jobs",
    "python",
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


def slurm_parameters(config: Config, settings: Settings, added: resources.Options) -> Settings:
    """`added` is what `resources.complete` adds to the options that the user has stated."""
    layout = job_layout(config.trainer, settings)
    parameters, stated = _stock(settings, layout), resources.stated_options(settings)
    gpus = parameters.pop("gpus_per_node", None) or None  # submitit's own key takes only a number
    srun_arguments, reshaped = _srun_arguments(stated | added), {}
    if (least := elastic.smallest_layout(config, settings).nodes) < layout.nodes:
        reshaped = elastic.sbatch_options(layout, least, stated | added)
        if "cpus-per-task" in reshaped:  # which is a node's now, and must not be each task's
            srun_arguments.insert(0, "--cpus-per-task=1")
        srun_arguments.insert(0, f"--ntasks-per-node={layout.devices}")
        del parameters["tasks_per_node"]
    log.info("Requesting %s", resources.describe(settings, layout, added | reshaped))
    if reshaped:
        log.info("Any number of nodes sees the same batches, but rounds in its own way.")
    requeue = None if stated.get("no-requeue") else True
    more = {"signal": f"USR1@{warning_seconds(settings)}", "requeue": requeue}
    more["gpus-per-node"] = gpus
    more |= added | settings["additional_parameters"] | reshaped
    # Spelt as submitit spells its own, which they then replace.
    parameters["additional_parameters"] = {
        name.replace("-", "_"): value for name, value in more.items() if value is not None
    }
    parameters["srun_args"] = [*srun_arguments, *settings["srun_args"]]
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


def _stock(settings: Settings, layout: RankLayout) -> Settings:
    given = {k: v for k, v in settings.items() if v is not None and k not in _NOT_FOR_SUBMITIT}
    return given | {"nodes": layout.nodes, "tasks_per_node": layout.devices}
