"""Lightning's Trainer arguments as a script gives them, completed and checked."""

import os
import sys
from itertools import chain, count
from pathlib import Path
from typing import Any

from lightning.fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from lightning.pytorch.loggers import CSVLogger, Logger

from baton.engine.checkpoint.hpc_checkpoint import HpcCheckpoint
from baton.engine.environment import RequeueEnvironment
from baton.engine.layout import layout_from_launcher
from baton.engine.logs import OURS, RunTensorBoard
from baton.errors import InputError
from baton.runs.directory import Run
from baton.runs.log_dirs import log_dir

fitted: set[str] = set()  # the folders in which this process has finished a `fit`


def with_defaults(arguments: dict[str, Any]) -> dict[str, Any]:
    """Lightning's arguments, with Baton's directory, logger, checkpoint and environment."""
    arguments = dict(arguments)
    root = arguments.get("default_root_dir") or _default_folder()
    if "://" in (root := os.fspath(root)):
        raise InputError(f"default_root_dir={root} must be a folder that every node has mounted.")
    arguments["default_root_dir"] = root = str(Path(root).expanduser().absolute())
    if arguments.get("logger") in (None, True) and not arguments.get("barebones"):
        arguments["logger"] = RunTensorBoard(root)
    callbacks, plugins = _as_list(arguments.get("callbacks")), _as_list(arguments.get("plugins"))
    saves = arguments.get("enable_checkpointing") is not False and not arguments.get("barebones")
    if saves and not any(isinstance(callback, HpcCheckpoint) for callback in callbacks):
        callbacks.append(HpcCheckpoint())
    for index, plugin in enumerate(plugins):
        if type(plugin) is SLURMEnvironment:
            plugins[index] = RequeueEnvironment(plugin.auto_requeue, plugin.requeue_signal)
    has_environment = getattr(arguments.get("strategy"), "cluster_environment", None) or any(
        isinstance(plugin, ClusterEnvironment) for plugin in plugins
    )
    if RequeueEnvironment.detect() and not has_environment:
        plugins.append(RequeueEnvironment())
    if (layout := layout_from_launcher()) and arguments.get("devices", "auto") == "auto":
        arguments = {"num_nodes": layout.nodes} | arguments | {"devices": layout.devices}
    return arguments | {"callbacks": callbacks, "plugins": plugins}


def _as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given] * (given is not None)


def _default_folder() -> str:
    """By the script's name, and numbered where it fits several models in turn."""
    first = str(log_dir() / (Path(sys.argv[0]).stem or "run"))
    names = chain([first], (f"{first}_{number}" for number in count(2)))
    return next(name for name in names if name not in fitted)


def refuse_foreign_files(run: Run, loggers: list[Logger]) -> None:
    """A run rewinds its curves and replaces its links, which must not cost another's files."""
    if any(isinstance(it, CSVLogger) and Path(it.log_dir).absolute() == run.path for it in loggers):
        raise InputError(f"CSVLogger would overwrite {run}'s own metrics.csv. Give it a `name`.")
    foreign = [path for path in run.path.glob("hpc_ckpt_*.ckpt") if not path.is_symlink()]
    foreign += [path for path in run.events.glob("*") if path.suffix not in (OURS, ".yaml")]
    if (foreign or run.metrics.exists()) and not run.history.folder.exists():
        raise InputError(
            f"default_root_dir={run} holds {(*foreign, run.metrics)[0].name}, which Baton did not "
            "write and would replace. Choose another folder; ckpt_path= can give a start."
        )
