"""The modules that a config's loggers and callbacks name, found without importing them."""

import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from baton.config.schema import Config
from baton.errors import InputError


def target_modules(config: Config) -> dict[str, str]:
    """Each top-level module, with a key that needs it. From here on they can be imported."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    modules = {}
    for key, target in [
        *_targets(config.logger, "logger"),
        *_targets(config.callbacks, "callbacks"),
    ]:
        modules[target.split(".")[0]] = key
        if target == "baton.training.loggers.Wandb":
            modules["wandb"] = key
    return modules


def check_targets(config: Config) -> None:
    for name, key in target_modules(config).items():
        if not (name and find_spec(name)):
            raise InputError(
                f"{key} needs the module `{name}`, which is neither installed nor in the "
                "working directory. Check its `_target_`, or install it with pip."
            )


def _targets(node: Any, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(node, dict):
        if "_target_" in node:
            yield key, str(node["_target_"])
        for name, child in node.items():
            yield from _targets(child, f"{key}.{name}")
    elif isinstance(node, list):
        for index, child in enumerate(node):
            yield from _targets(child, f"{key}.{index}")
