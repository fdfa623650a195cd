"""Running lm-eval on tasks that are loaded once, for any number of models or steps."""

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
from baton.errors import BatonError
from baton.evals.loading import load_tasks
from baton.evals.model import Answer, DryRun, TaskModel
from baton.evals.passes import Passes
from baton.evals.selection import Selection, TaskFailed
from baton.seeds import seeded

Results = dict[str, Any]  # as lm-eval's `evaluate` returns them


class Harness:
    """It seeds the global generators as lm-eval's command does, and then puts them back."""

    def __init__(self, selection: Selection, cache: Path) -> None:
        self._limit = selection.limit
        with seeded(defaults.DEFAULT_OTHER_SEED), redirect_stdout(sys.stderr):
            random.seed(defaults.DEFAULT_RANDOM_SEED)
            np.random.seed(defaults.DEFAULT_OTHER_SEED)
            self._loaded = load_tasks(selection, cache)
            self._generators = random.getstate(), np.random.get_state()
        self.names: list[str] = list(self._loaded["tasks"])
        self._suspect = ""  # the task to blame for a failure
        self._not_a_tasks: Exception | None = None

    def rehearse(self) -> None:
        """Take every document through its templates and metrics."""
        scores = flat_scores(self._evaluate(DryRun(), errors=False))
        for name in self.names:
            if not any(key.startswith(f"{name}/") for key in scores):
                raise TaskFailed(f"The task {name} gives no score. Check its metric_list.")

    def score(
        self,
        passes: Passes,
        tokenizer: Any,
        answer: Answer,
        *,
        errors: bool,
    ) -> Results:
        """`tokenizer` is one of `transformers`. `errors` asks for standard errors too."""
        model = TaskModel(
            passes, tokenizer, partial(self._ours, answer), partial(self._ours, heartbeat)
        )
        return self._evaluate(model, errors)

    def _evaluate(self, model: Any, errors: bool) -> Results:
        options = {"limit": self._limit, "log_samples": False}
        options |= {} if errors else {"bootstrap_iters": 0}
        with seeded(defaults.DEFAULT_OTHER_SEED), redirect_stdout(sys.stderr), self._heartbeats():
            random.setstate(self._generators[0])
            np.random.set_state(self._generators[1])
            for task in self._loaded["tasks"].values():
                task.set_fewshot_seed(defaults.DEFAULT_OTHER_SEED)
            try:
                results: Results = evaluate(lm=model, task_dict=self._loaded, **options)
            except Exception as error:
                if isinstance(error, BatonError | MemoryError) or error is self._not_a_tasks:
                    raise
                raise TaskFailed.of(self._suspect, error) from error
        return results

    def _ours(self, call: Callable[..., Any], *args: Any) -> Any:
        try:
            return call(*args)
        except Exception as error:
            self._not_a_tasks = error
            raise

    @contextmanager
    def _heartbeats(self) -> Iterator[None]:
        """lm-eval has no hook in its loops over the documents, which can take a minute."""

        def noting(name: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self._suspect = name
            self._ours(heartbeat)
            return method(*args, **kwargs)

        with ExitStack() as stack:
            for name, task in self._loaded["tasks"].items():
                for method in (
                    "fewshot_context",
                    "apply_filters",
                    "process_results",
                    "aggregation",
                ):
                    noted = partial(noting, name, getattr(task, method))
                    stack.enter_context(patch.object(task, method, noted))
            stack.enter_context(patch.object(lm_eval.api.task, "tqdm", lambda items, **_: items))
            # It would compile a template again for each document.
            compile_once = lru_cache(1024)(utils.env.from_string)
            stack.enter_context(patch.object(utils.env, "from_string", compile_once))
            yield


def flat_scores(results: Results) -> dict[str, float]:
    """By `task/metric`, with `/filter` after it where the task has named one."""
    scores = {}
    for task, values in results["results"].items():
        for key, value in values.items():
            metric, _, chosen = key.partition(",")
            if (
                chosen
                and not metric.endswith("_stderr")
                and isinstance(value, int | float | np.number)
            ):
                scores[f"{task}/{metric}" + f"/{chosen}" * (chosen != "none")] = float(value)
    return scores


def table(results: Results) -> str:
    return str(utils.make_table(results)).rstrip()
