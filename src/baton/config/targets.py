"""The modules that a config's loggers and callbacks name, found without importing them."""

import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from baton.config.schema import Config
from baton.errors import InputError


def target_modules(config: Config) -> set[str]:
    """The top-level module of each `_target_`. From here on they can be imported."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    targets = set(_targets([config.logger, config.callbacks]))
    modules = {target.split(".")[0] for target in targets}
    return modules | ({"wandb"} if "baton.training.loggers.Wandb" in targets else set())


def check_targets(config: Config) -> None:
    for name in sorted(target_modules(config)):
        if not (name and find_spec(name)):
            raise InputError(
                f"A logger or callback needs the module `{name}`, which is neither installed nor "
                "in the working directory. Check its `_target_`, or install it with pip."
            )


def _targets(node: Any) -> Iterator[str]:
    if isinstance(node, dict):
        if "_target_" in node:
            yield str(node["_target_"])
        node = list(node.values())
    if isinstance(node, list):
        for item in node:
            yield from _targets(item)
