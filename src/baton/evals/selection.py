"""The user's choice of tasks. It is checked before torch or lm-eval is imported."""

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
        """Describe, in one line, an error that the task `name` raised."""
        reason = " ".join(str(error).split())[:400]
        return cls(f"The task {name} cannot be used. {type(error).__name__}: {reason}")


@dataclass(frozen=True)
class Selection:
    """Which tasks to score, and on how many documents."""

    tasks: tuple[str, ...]  # Names, patterns, and paths of YAML files.
    include_path: str | None = None  # A folder of the user's own tasks.
    num_fewshot: int | None = None  # None leaves each task its own number of examples.
    limit: float | None = None  # A number of documents for each task, or below 1 a share of them.
    apply_chat_template: bool = False  # Whether prompts are turns of a conversation.


def callback_nodes(config: Config) -> dict[str, dict[str, Any]]:
    """Return the config of each callback that scores tasks, by its key: `callbacks.NAME`."""
    return {
        f"callbacks.{name}": node
        for name, node in config.callbacks.items()
        if isinstance(node, dict) and node.get("_target_") == _CALLBACK
    }


def is_task_file(name: str) -> bool:
    return name.endswith((".yaml", ".yml"))


def task_names(tasks: Any) -> tuple[str, ...]:
    """Return the distinct names in a list, or in a text that separates them with commas."""
    if not isinstance(tasks, list | tuple):
        tasks = str(tasks or "").split(",")
    names = [str(name).strip() for name in tasks]
    return tuple(dict.fromkeys(name for name in names if name))


def select(
    prefix: str,
    tasks: Any,
    include_path: Any = None,
    num_fewshot: Any = None,
    limit: Any = None,
    apply_chat_template: Any = None,
) -> Selection:
    """Check the user's options, and return them as a `Selection`.

    `prefix` is what the user writes before an option's name, such as `--`. Errors quote it.
    """
    names = task_names(tasks)
    if not names:
        raise InputError(f"{prefix}tasks names no task.")
    if num_fewshot is not None and not (type(num_fewshot) is int and num_fewshot >= 0):
        raise InputError(f"{prefix}num_fewshot must be 0 or more, not {num_fewshot}.")
    is_positive = type(limit) in (int, float) and limit > 0
    if limit is not None and not (is_positive and (limit < 1 or limit % 1 == 0)):
        raise InputError(
            f"{prefix}limit must be a number of documents, or a share below 1, not {limit}."
        )
    if apply_chat_template is not None and not isinstance(apply_chat_template, bool):
        raise InputError(
            f"{prefix}apply_chat_template must be true or false, not {apply_chat_template}."
        )
    if not find_spec("lm_eval"):
        raise InputError(
            "Tasks need lm-eval, which is not installed: pip install 'baton-lm[eval]', or in a "
            "clone pip install -e '.[eval]'."
        )
    folder = include_path and str(include_path)
    return Selection(names, folder, num_fewshot, limit, bool(apply_chat_template))
