"""What `hydra/launcher=basic`, `submitit_slurm` and `submitit_local` mean under Baton."""

from dataclasses import dataclass, field
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra_plugins.hydra_submitit_launcher.config import LocalQueueConf, SlurmQueueConf

from hydra_plugins.baton_launcher import _launchers


@dataclass
class _Shared:
    """The keys that Baton adds to both of submitit's launchers, or gives other defaults."""

    submitit_folder: str = "${hydra.sweep.dir}/%j"
    name: str = "${oc.select:hydra.runtime.choices.experiment,baton}"
    stderr_to_stdout: bool = True
    # If these are null, they follow trainer.num_nodes and trainer.devices.
    nodes: int | None = None
    tasks_per_node: int | None = None
    # Whether the command follows the jobs to their end.
    wait: bool = True
    # Whether to fetch and tokenize before submitting. A larger download than given is refused.
    prepare: bool = True
    max_download_gb: float = 5.0


@dataclass
class SlurmSettings(_Shared, SlurmQueueConf):  # type: ignore[misc]
    _target_: str = f"{_launchers.__name__}.Slurm"
    # How long before its time limit a job is warned. Null is 120 s, or a quarter of a short job.
    signal_delay_s: int | None = None
    max_num_timeout: int = "${requeue.max_timeouts}"  # type: ignore[assignment]
    # Each attempt takes as many nodes as are free, from this up to trainer.num_nodes.
    min_nodes: int | None = None
    # How many jobs `baton prepare -m` spreads its work over. Null goes by the corpus's size.
    prepare_jobs: int | None = None
    # A count, or a type and a count such as `h100:2`.
    gpus_per_node: int | str | None = None
    # The command that starts Python in a task. Null is the submitter's, or a container's own.
    python: str | None = None
    srun_args: list[str] = field(default_factory=list)


@dataclass
class LocalSettings(_Shared, LocalQueueConf):  # type: ignore[misc]
    _target_: str = f"{_launchers.__name__}.Local"


def register() -> None:
    """Replace Hydra's launchers with Baton's, under the same names."""
    plugins = Plugins.instance()  # its first call stores the stock settings, so it must come first
    nodes: dict[str, Any] = {
        "basic": {"_target_": f"{_launchers.__name__}.Basic"},
        "submitit_slurm": SlurmSettings,
        "submitit_local": LocalSettings,
    }
    for name, node in nodes.items():
        ConfigStore.instance().store(group="hydra/launcher", name=name, node=node)
    for launcher in (_launchers.Basic, _launchers.Slurm, _launchers.Local):
        plugins.register(launcher)
