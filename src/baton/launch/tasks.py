"""The lm-eval tasks of `callbacks=tasks`: checking and fetching them before a run starts."""

from collections.abc import Iterable
from dataclasses import fields

from baton.config.parse import absolute
from baton.config.schema import Config
from baton.data.corpus.cache import cache_root
from baton.errors import InputError
from baton.evals.selection import Selection, callback_nodes, is_task_file, select, task_names


def anchor_task_paths(config: Config) -> None:
    """Make the tasks' paths absolute, so that the stored config works from any directory."""
    for node in callback_nodes(config).values():
        names = task_names(node.get("tasks"))
        node["tasks"] = [absolute(name) if is_task_file(name) else name for name in names]
        if node.get("include_path"):
            node["include_path"] = absolute(str(node["include_path"]))


def selections(config: Config) -> list[Selection]:
    """Check the values of each tasks callback, and return what each selects. No lm-eval runs."""
    found = []
    for key, node in callback_nodes(config).items():
        steps = node.get("every_n_steps", 1)
        if type(steps) is not int or steps < 1:
            raise InputError(f"{key}.every_n_steps must be 1 or more, not {steps}.")
        options = {field.name: node.get(field.name) for field in fields(Selection)}
        found.append(select(f"{key}.", **options))
    return found


def check_tasks(configs: Iterable[Config]) -> None:
    """Check that the tasks exist. This needs no network."""
    wanted = [selection for config in configs for selection in selections(config)]
    for selection in dict.fromkeys(wanted):
        from baton.evals.loading import find_tasks  # which imports lm-eval, and so is slow

        find_tasks(selection)


def fetch_tasks(configs: Iterable[Config]) -> None:
    """Put the tasks' data in the cache, and try the tasks on it."""
    wanted = [
        (selection, cache_root(config.datamodule))
        for config in configs
        for selection in selections(config)
    ]
    for selection, cache in dict.fromkeys(wanted):
        from baton.evals.harness import Harness  # which imports lm-eval, and so is slow

        harness = Harness(selection, cache)
        harness.rehearse()
        print(f"Prepared the data of {len(harness.names)} task(s).")
