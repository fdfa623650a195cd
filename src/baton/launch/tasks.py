"""The tasks of `callbacks=tasks`, as far as they concern a run that has not started."""

from collections.abc import Iterable
from dataclasses import fields

from baton.config.parse import absolute
from baton.config.schema import Config
from baton.data.corpus.cache import cache_root
from baton.errors import InputError
from baton.evals.selection import Selection, callback_nodes, is_task_file, select, task_names


def anchor_task_paths(config: Config) -> None:
    """So that the stored config means the same from any directory."""
    for node in callback_nodes(config).values():
        names = task_names(node.get("tasks"))
        node["tasks"] = [absolute(name) if is_task_file(name) else name for name in names]
        if node.get("include_path"):
            node["include_path"] = absolute(str(node["include_path"]))


def selections(config: Config) -> list[Selection]:
    """Checks each callback's values, and that lm-eval is installed, without importing it."""
    found = []
    for key, node in callback_nodes(config).items():
        if not (type(steps := node.get("every_n_steps", 1)) is int and steps > 0):
            raise InputError(f"{key}.every_n_steps must be 1 or more, not {steps}.")
        options = {field.name: node.get(field.name) for field in fields(Selection)}
        found.append(select(f"{key}.", **options))
    return found


def check_tasks(configs: Iterable[Config]) -> None:
    """That they exist. It needs no network."""
    for selection in dict.fromkeys(each for config in configs for each in selections(config)):
        from baton.evals.loading import find_tasks

        find_tasks(selection)


def fetch_tasks(configs: Iterable[Config]) -> None:
    """Put their data in the cache, and try them on it."""
    wanted = ((each, cache_root(c.datamodule)) for c in configs for each in selections(c))
    for selection, cache in dict.fromkeys(wanted):
        from baton.evals.harness import Harness

        (harness := Harness(selection, cache)).rehearse()
        print(f"Prepared the data of {len(harness.names)} task(s).")
