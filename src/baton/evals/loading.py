"""From the names of tasks to lm-eval's objects, with their data."""

import difflib
import fnmatch
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lm_eval.tasks import TaskManager
from lm_eval.tasks._index import Kind, TaskIndex
from lm_eval.tasks._yaml_loader import load_yaml

from baton.errors import BatonError, InputError
from baton.evals.dataset_cache import cached_datasets
from baton.evals.selection import Selection, TaskFailed, is_task_file

Index = dict[str, Any]  # lm-eval's entries, by name

# It warns of each default that it takes, and logs the errors that are reported here.
logging.getLogger("lm_eval").setLevel(logging.CRITICAL)


def find_tasks(selection: Selection) -> tuple[TaskManager, list[str]]:
    """What can build them, and their names. It reads no data and runs no task's code."""
    own: Index = {}
    broken: list[TaskFailed] = []
    if selection.include_path:
        if not (folder := Path(selection.include_path).expanduser()).is_dir():
            raise InputError(f"The include_path {folder} is not a folder.")
        own, broken = _read_all(folder.rglob("*"))
    asked = []
    for name in selection.tasks:
        if is_task_file(name):
            found = _read(path := Path(name).expanduser())
            name = next(iter(found))
            if found[name].kind is Kind.GROUP:  # whose members may lie beside it
                own = _read_all(path.parent.iterdir())[0] | own
            own |= found
        asked.append(name)
    # Reading lm-eval's thousands of files takes seconds.
    manager = TaskManager(include_defaults=not all(_is_within(own, name) for name in asked))
    index = manager.task_index
    index.update(own)
    names = []
    for name in asked:
        if not (matches := [name] if name in index else sorted(fnmatch.filter(index, name))):
            raise _unknown(name, index, broken)
        names += matches
    for name in names:
        for member in _members(index[name]):
            if member not in index:
                raise _unknown(f"{member}, in the group {name},", index, broken)
    return manager, list(dict.fromkeys(names))


def load_tasks(selection: Selection, cache: Path) -> Any:
    """lm-eval's dictionary of tasks and groups."""
    manager, names = find_tasks(selection)
    built = []
    with cached_datasets(cache):
        for name in names:
            try:
                spec = manager._load_spec(name)
            except BatonError:
                raise
            except Exception as error:  # a task's file may hold any template and any code
                raise TaskFailed.of(name, error) from error
            built += spec if isinstance(spec, list) else [spec]
    try:
        loaded = manager.load(built)
    except ValueError as error:  # a task that is also in a chosen group
        raise InputError(f"{error}.") from None
    for name, task in loaded["tasks"].items():
        _check(name, task)
        shots = task.get_config("num_fewshot")
        if shots != 0:  # as in lm-eval, a task that states 0 keeps it
            wanted = shots if selection.num_fewshot is None else selection.num_fewshot
            task.set_config("num_fewshot", wanted or 0)
    return loaded


def _check(name: str, task: Any) -> None:
    if getattr(task, "UNSAFE_CODE", False):
        raise InputError(f"The task {name} runs code that the model writes, which Baton refuses.")
    if getattr(task, "MULTIMODAL", False):
        raise InputError(f"The task {name} needs images or sound.")
    for metric, function in getattr(task, "_metric_fn_list", {}).items():
        if function is None and task.config.process_results is None:
            raise InputError(f"The task {name} names the metric {metric}, which lm-eval lacks.")


def _read(path: Path) -> Index:
    """The file's task or group, and then its tags."""
    index: Index = {}
    try:
        TaskIndex.process_cfg(load_yaml(path, resolve_func=False), path.absolute(), index)
    except Exception as error:
        raise TaskFailed.of(f"file {path}", error) from error
    return index


def _read_all(paths: Iterator[Path]) -> tuple[Index, list[TaskFailed]]:
    index: Index = {}
    broken = []
    for path in sorted(path for path in paths if is_task_file(path.name)):
        try:
            for name, entry in _read(path).items():
                index.setdefault(name, entry)
                if index[name].kind is Kind.TAG:
                    index[name].tags |= entry.tags
        except TaskFailed as error:
            if not isinstance(error.__cause__, ValueError):  # as a part that others include gives
                broken.append(error)
    return index, broken


def _members(entry: Any) -> list[str]:
    """Those that a group lists by name alone."""
    listed = entry.cfg.get("task") if entry.kind is Kind.GROUP else None
    return [item for item in listed if isinstance(item, str)] if isinstance(listed, list) else []


def _is_within(index: Index, name: str, parents: tuple[str, ...] = ()) -> bool:
    if name in parents:
        raise InputError(f"The group {name} contains itself.")
    if name not in index or index[name].kind is not Kind.GROUP:
        return name in index
    members = _members(index[name])
    return members == index[name].cfg.get("task") and all(
        _is_within(index, member, (*parents, name)) for member in members
    )


def _unknown(name: str, index: Index, broken: list[TaskFailed]) -> InputError:
    if broken:
        hint = f"It may be in a file that cannot be read. {broken[0]}"
    elif guess := difflib.get_close_matches(name.partition(",")[0], index, n=1):
        hint = f"Did you mean {guess[0]}?"
    else:
        hint = "`lm-eval ls` lists lm-eval's. For your own, give its YAML file or an include_path."
    return InputError(f"{name} is not a known task. {hint}")
