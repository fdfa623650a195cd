"""Which tasks to score, and how. It is checked before torch or lm-eval is imported."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from baton.config.schema import Config
from baton.errors import InputError

_CALLBACK = "baton.training.callbacks.task_scores.TaskScores"


class TaskFailed(InputError):
    """lm-eval could not load or score a task."""

    @classmethod
    def of(cls, name: str, error: BaseException) -> "TaskFailed":
        reason = " ".join(str(error).split())[:400]
        return cls(f"The task {name} cannot be used. {type(error).__name__}: {reason}")


@dataclass(frozen=True)
class Selection:
    tasks: tuple[str, ...]  # names, patterns, and paths of YAML files
    include_path: str | None = None
    num_fewshot: int | None = None  # None is each task's own
    limit: float | None = None  # documents of each task, or below 1 a share of them


def callback_nodes(config: Config) -> dict[str, dict[str, Any]]:
    """Those that score tasks, by their keys."""
    return {
        f"callbacks.{name}": node
        for name, node in config.callbacks.items()
        if isinstance(node, dict) and node.get("_target_") == _CALLBACK
    }


def is_task_file(name: str) -> bool:
    return name.endswith((".yaml", ".yml"))


def task_names(tasks: Any) -> tuple[str, ...]:
    """From a list, or from text with commas."""
    listed = tasks if isinstance(tasks, list | tuple) else str(tasks or "").split(",")
    return tuple(dict.fromkeys(filter(None, (str(name).strip() for name in listed))))


def select(
    prefix: str, tasks: Any, include_path: Any = None, num_fewshot: Any = None, limit: Any = None
) -> Selection:
    """`prefix` is what the user writes before an option's name."""
    if not (names := task_names(tasks)):
        raise InputError(f"{prefix}tasks names no task.")
    if num_fewshot is not None and not (type(num_fewshot) is int and num_fewshot >= 0):
        raise InputError(f"{prefix}num_fewshot must be 0 or more, not {num_fewshot}.")
    is_number = type(limit) in (int, float)
    if limit is not None and not (is_number and (0 < limit < 1 or (limit > 0 and limit % 1 == 0))):
        raise InputError(
            f"{prefix}limit must be a number of documents, or a share below 1, not {limit}."
        )
    if not find_spec("lm_eval"):
        raise InputError(
            "Tasks need lm-eval, which is not installed: pip install 'baton-lm[eval]', or in a "
            "clone pip install -e '.[eval]'."
        )
    return Selection(names, include_path and str(include_path), num_fewshot, limit)
