"""Finds tasks by name or by file, and builds lm-eval's objects for them, with their data."""

import difflib
import fnmatch
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lm_eval.tasks import TaskManager

# These are private. lm-eval's public index reads whole folders only, and skips a broken file
# without a word.
from lm_eval.tasks._index import Kind, TaskIndex
from lm_eval.tasks._yaml_loader import load_yaml

from baton.errors import BatonError, InputError
from baton.evals.dataset_cache import cached_datasets
from baton.evals.selection import Selection, TaskFailed, is_task_file

Index = dict[str, Any]  # lm-eval's entries for tasks, groups and tags, by name.

# lm-eval warns of each default that it takes, and logs the errors that Baton reports anyway.
logging.getLogger("lm_eval").setLevel(logging.CRITICAL)


def find_tasks(selection: Selection) -> tuple[TaskManager, list[str]]:
    """Return a manager that can build the selected tasks, and their names with patterns expanded.

    This reads no data, and runs no task's code.
    """
    own_index: Index = {}
    unreadable: list[TaskFailed] = []
    if selection.include_path:
        folder = Path(selection.include_path).expanduser()
        if not folder.is_dir():
            raise InputError(f"The include_path {folder} is not a folder.")
        own_index, unreadable = _index_files(folder.rglob("*"))

    patterns = []
    for name in selection.tasks:
        if is_task_file(name):
            path = Path(name).expanduser()
            entries = _index_file(path)
            name = next(iter(entries))
            if entries[name].kind is Kind.GROUP:  # Its members may lie in the same folder.
                siblings, _ = _index_files(path.parent.iterdir())
                own_index = siblings | own_index
            own_index |= entries
        patterns.append(name)

    # Reading lm-eval's thousands of task files takes seconds, so skip them where none is needed.
    all_are_own = all(_is_defined_in(own_index, name) for name in patterns)
    manager = TaskManager(include_defaults=not all_are_own)
    manager.task_index.update(own_index)
    return manager, _expand(patterns, manager.task_index, unreadable)


def load_tasks(selection: Selection, cache: Path) -> Any:
    """Return lm-eval's dictionary of the selected `tasks` and `groups`, with their data loaded."""
    manager, names = find_tasks(selection)
    built = []
    with cached_datasets(cache):
        for name in names:
            built += _build(manager, name)
    try:
        task_dict = manager.load(built)
    except ValueError as error:  # A task was selected both by itself and through a group.
        raise InputError(f"{error}.") from None
    for name, task in task_dict["tasks"].items():
        _check_supported(name, task)
        shots = task.get_config("num_fewshot") or 0
        # As in lm-eval's command, a task that states 0 examples keeps that number.
        if selection.num_fewshot is not None and task.get_config("num_fewshot") != 0:
            shots = selection.num_fewshot
        task.set_config("num_fewshot", shots)
    return task_dict


def _build(manager: TaskManager, name: str) -> list[Any]:
    """Build the group, the task, or the tasks of the tag, that has this name."""
    try:
        task_dict = manager.load(name)
    except BatonError:
        raise
    except Exception as error:  # A task's file may hold any template and any code.
        raise TaskFailed.of(name, error) from error
    if name in task_dict["groups"]:
        return [task_dict["groups"][name]]
    return list(task_dict["tasks"].values())


def _check_supported(name: str, task: Any) -> None:
    if getattr(task, "UNSAFE_CODE", False):
        raise InputError(f"The task {name} runs code that the model writes, which Baton refuses.")
    if getattr(task, "MULTIMODAL", False):
        raise InputError(f"The task {name} needs images or sound.")
    for metric, function in getattr(task, "_metric_fn_list", {}).items():
        if function is None and task.config.process_results is None:
            raise InputError(f"The task {name} names the metric {metric}, which lm-eval lacks.")


def _index_file(path: Path) -> Index:
    """Return the entries that one YAML file defines: its task or group first, and then its tags."""
    index: Index = {}
    try:
        TaskIndex.process_cfg(load_yaml(path, resolve_func=False), path.absolute(), index)
    except Exception as error:
        raise TaskFailed.of(f"file {path}", error) from error
    return index


def _index_files(paths: Iterable[Path]) -> tuple[Index, list[TaskFailed]]:
    """Return the entries of the task files among `paths`, and an error for each unreadable one."""
    index: Index = {}
    unreadable = []
    for path in sorted(path for path in paths if is_task_file(path.name)):
        try:
            entries = _index_file(path)
        except TaskFailed as error:
            # A ValueError means that the file defines no task, as when others only include it.
            if not isinstance(error.__cause__, ValueError):
                unreadable.append(error)
            continue
        for name, entry in entries.items():
            index.setdefault(name, entry)
            if index[name].kind is Kind.TAG:
                index[name].tags |= entry.tags
    return index, unreadable


def _expand(patterns: list[str], index: Index, unreadable: list[TaskFailed]) -> list[str]:
    """Return the names that `patterns` match, each once, and check that groups' members exist."""
    names = []
    for pattern in patterns:
        matches = [pattern] if pattern in index else sorted(fnmatch.filter(index, pattern))
        if not matches:
            raise InputError(f"{pattern} is not a known task. {_hint(pattern, index, unreadable)}")
        names += matches
    for name in names:
        for member in _named_members(index[name]):
            if member not in index:
                hint = _hint(member, index, unreadable)
                raise InputError(f"{member}, in the group {name}, is not a known task. {hint}")
    return list(dict.fromkeys(names))


def _named_members(entry: Any) -> list[str]:
    """Return the members that a group lists by name alone. Others are configs, written in place."""
    if entry.kind is not Kind.GROUP or not isinstance(entry.cfg.get("task"), list):
        return []
    return [member for member in entry.cfg["task"] if isinstance(member, str)]


def _is_defined_in(index: Index, name: str, parent_groups: tuple[str, ...] = ()) -> bool:
    """Return whether `index` is sure to hold all that the task or group `name` needs."""
    if name in parent_groups:
        raise InputError(f"The group {name} contains itself.")
    if name not in index or index[name].kind is not Kind.GROUP:
        return name in index
    members = _named_members(index[name])
    if members != index[name].cfg.get("task"):  # A config in place may extend a task of lm-eval's.
        return False
    return all(_is_defined_in(index, member, (*parent_groups, name)) for member in members)


def _hint(unknown_name: str, index: Index, unreadable: list[TaskFailed]) -> str:
    if unreadable:
        return f"It may be in a file that cannot be read. {unreadable[0]}"
    similar = difflib.get_close_matches(unknown_name, index, n=1)
    if similar:
        return f"Did you mean {similar[0]}?"
    return "`lm-eval ls` lists lm-eval's. For your own, give its YAML file or an include_path."
