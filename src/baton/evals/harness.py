"""Runs lm-eval on tasks that are loaded once, for any number of models or training steps."""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import lru_cache, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import lm_eval.api.task
import numpy as np
from lm_eval import defaults, utils
from lm_eval.evaluator import evaluate

from baton.cancellation import heartbeat
from baton.errors import BatonError, InputError
from baton.evals.loading import load_tasks
from baton.evals.model import Answer, DryRun, TaskModel
from baton.evals.passes import Passes
from baton.evals.selection import Selection, TaskFailed
from baton.seeds import seeded

Results = dict[str, Any]  # What lm-eval's `evaluate` returns.

# The methods of a task that lm-eval calls as it works through the task's documents.
_TASK_STAGES = ("fewshot_context", "apply_filters", "process_results", "aggregation")


class Harness:
    """A selection of loaded tasks.

    lm-eval draws its few-shot examples from the global random generators. The harness seeds those
    as lm-eval's command does, and restores them afterwards, so scoring never affects training.
    """

    def __init__(self, selection: Selection, cache: Path) -> None:
        self._limit = selection.limit
        self._applies_template = selection.apply_chat_template
        with seeded(defaults.DEFAULT_OTHER_SEED), redirect_stdout(sys.stderr):
            random.seed(defaults.DEFAULT_RANDOM_SEED)
            np.random.seed(defaults.DEFAULT_OTHER_SEED)
            self._task_dict = load_tasks(selection, cache)
            # Every evaluation goes on from these states, as if the tasks had just been loaded.
            self._python_state = random.getstate()
            self._numpy_state = np.random.get_state()
        self.names: list[str] = list(self._task_dict["tasks"])
        self._current_task = ""  # The task to name if lm-eval fails.
        self._own_error: Exception | None = None

    def rehearse(self) -> None:
        """Take every document through its task's templates and metrics, with no network."""
        scores = flat_scores(self._evaluate(DryRun(), errors=False))
        for name in self.names:
            if not any(key.startswith(f"{name}/") for key in scores):
                raise TaskFailed(f"The task {name} gives no score. Check its metric_list.")

    def check_tokenizer(self, tokenizer: Any) -> None:
        """Refuse a tokenizer of `transformers` that cannot make the tasks' prompts."""
        if self._applies_template and not tokenizer.chat_template:
            raise InputError(
                "This model has no chat template for the tasks. Leave out apply_chat_template, or "
                "fine-tune it on conversations with datamodule.rows=chat."
            )

    def score(self, passes: Passes, tokenizer: Any, answer: Answer, *, errors: bool) -> Results:
        """Score a network on all the tasks, and return lm-eval's results.

        `passes` gives the sizes of the context and of a batch, and `answer` runs the batches.
        `tokenizer` is one of `transformers`. With `errors`, the results have standard errors.
        """
        self.check_tokenizer(tokenizer)
        answer = partial(self._call_own_code, answer)
        model = TaskModel(passes, tokenizer, answer, partial(self._call_own_code, heartbeat))
        return self._evaluate(model, errors)

    def _evaluate(self, model: Any, errors: bool) -> Results:
        options = {"limit": self._limit, "log_samples": False}
        if self._applies_template:  # lm-eval's command makes each example a turn as well.
            options |= {"apply_chat_template": True, "fewshot_as_multiturn": True}
        if not errors:
            options["bootstrap_iters"] = 0
        with seeded(defaults.DEFAULT_OTHER_SEED), redirect_stdout(sys.stderr), self._patched():
            random.setstate(self._python_state)
            np.random.set_state(self._numpy_state)
            for task in self._task_dict["tasks"].values():
                task.set_fewshot_seed(defaults.DEFAULT_OTHER_SEED)
            try:
                results: Results = evaluate(lm=model, task_dict=self._task_dict, **options)
            except Exception as error:
                if isinstance(error, BatonError | MemoryError) or error is self._own_error:
                    raise
                raise TaskFailed.of(self._current_task, error) from error
        return results

    def _call_own_code(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call Baton's code from inside lm-eval, so that no task is blamed for its errors."""
        try:
            return function(*args)
        except Exception as error:
            self._own_error = error
            raise

    @contextmanager
    def _patched(self) -> Iterator[None]:
        """Give lm-eval's loops over the documents a heartbeat, and make them quiet and quick.

        Those loops can take a minute, and have no hook through which a signal could stop them.
        """

        def run_stage(name: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self._current_task = name
            self._call_own_code(heartbeat)
            return method(*args, **kwargs)

        with ExitStack() as stack:
            for name, task in self._task_dict["tasks"].items():
                for stage in _TASK_STAGES:
                    wrapped = partial(run_stage, name, getattr(task, stage))
                    stack.enter_context(patch.object(task, stage, wrapped))
            stack.enter_context(patch.object(lm_eval.api.task, "tqdm", lambda items, **_: items))
            # lm-eval would compile each Jinja template again for every document.
            compile_once = lru_cache(1024)(utils.env.from_string)
            stack.enter_context(patch.object(utils.env, "from_string", compile_once))
            yield


def flat_scores(results: Results) -> dict[str, float]:
    """Return the scores by `task/metric`, or by `task/metric/filter` if the filter has a name."""
    scores = {}
    for task, values in results["results"].items():
        for key, value in values.items():
            # A score's key is "metric,filter". The other keys, such as "alias", have no comma.
            metric, _, filter_name = key.partition(",")
            is_number = isinstance(value, int | float | np.number)
            if not filter_name or metric.endswith("_stderr") or not is_number:
                continue
            name = f"{task}/{metric}"
            if filter_name != "none":
                name += f"/{filter_name}"
            scores[name] = float(value)
    return scores


def table(results: Results) -> str:
    """Return the results as the table that lm-eval's command prints."""
    return str(utils.make_table(results)).rstrip()
