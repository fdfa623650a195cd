"""A network as lm-eval's model. It tokenizes and truncates as that library's `hf` model does."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from lm_eval.api.model import LM, TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text

from baton.evals.passes import Batch, Decoding, Passes, Prompt, Span, batched
from baton.evals.selection import TaskFailed

# The answers to each batch's items, whichever devices work them out.
Answer = Callable[[list[Batch]], list[list[Any]]]

# Settings of `transformers`' generate that are honoured only at the value that turns them off.
_OFF = {"num_beams": 1, "repetition_penalty": 1, "num_return_sequences": 1, "min_p": 0}


class Diverged(TaskFailed):
    exit_code = 1


class TaskModel(TemplateLM):  # type: ignore[misc]
    def __init__(
        self, passes: Passes, tokenizer: Any, answer: Answer, heartbeat: Callable[[], None]
    ) -> None:
        super().__init__()
        self.tokenizer, self._answer, self._heartbeat = tokenizer, answer, heartbeat
        self._context, self._batch_tokens = passes.context, passes.batch_tokens
        self._prefix: str = tokenizer.decode(self.prefix_token_id)
        self._encode = lru_cache(2)(tokenizer.encode)  # a question comes again with each choice

    @property
    def eot_token_id(self) -> int:
        return int(self.tokenizer.eos_token_id)

    @property
    def prefix_token_id(self) -> int:
        bos_id = self.tokenizer.bos_token_id
        return self.eot_token_id if bos_id is None else int(bos_id)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        self._heartbeat()
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self._prefix)
        return list(self._encode(string, add_special_tokens=add_special_tokens, verbose=False))

    def loglikelihood(self, requests: list[Any]) -> Any:
        return super().loglikelihood(requests, disable_tqdm=True)

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        texts: list[Any] = [(None, [], self.tok_encode(request.args[0])) for request in requests]
        return [score for score, _ in self._loglikelihood_tokens(texts)]

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        owners, spans = [], []
        for index, (_, before, scored) in enumerate(requests):
            tokens = (before or [self.prefix_token_id]) + scored
            for start in range(len(tokens) - len(scored), len(tokens), self._context):
                end = min(start + self._context, len(tokens))
                owners.append(index)
                spans.append(
                    Span(tokens[max(1, end - self._context) - 1 : end - 1], tokens[start:end])
                )
        totals = [(0.0, True)] * len(requests)
        for index, (score, is_greedy) in zip(owners, self._answers(spans), strict=True):
            if math.isnan(score):
                raise Diverged("The model's output is not finite: its weights have diverged.")
            totals[index] = totals[index][0] + score, totals[index][1] and is_greedy
        return totals

    def generate_until(self, requests: list[Any]) -> list[str]:
        prompts = []
        for number, request in enumerate(requests):
            decoding = decoding_of(request)
            # Where the answer alone could fill the context, the window slides as in `generate`.
            room = self._context - decoding.max_tokens
            tokens = self.tok_encode(request.args[0]) or [self.prefix_token_id]
            prompts.append(
                Prompt(tokens[-(room if room > 0 else self._context) :], decoding, number)
            )
        return [
            postprocess_generated_text(
                self.tokenizer.decode(tokens, skip_special_tokens=True),
                [*prompt.decoding.until, self.tokenizer.eos_token],
                None,
            )
            for prompt, tokens in zip(prompts, self._answers(prompts), strict=True)
        ]

    def _answers(self, items: list[Any]) -> list[Any]:
        batches = list(batched(items, self._batch_tokens))
        answers = self._answer([[items[index] for index in batch] for batch in batches])
        found: dict[int, Any] = {}
        for batch, its_answers in zip(batches, answers, strict=True):
            found.update(zip(batch, its_answers, strict=True))
        return [found[index] for index in range(len(items))]


class DryRun(LM):  # type: ignore[misc]
    """Answers with no network, so that a task's faults show before there is one."""

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        return [(-1.0, False)] * len(requests)

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        return [-1.0] * len(requests)

    def generate_until(self, requests: list[Any]) -> list[str]:
        return ["a" * bool(decoding_of(request).max_tokens) for request in requests]


def decoding_of(request: Any) -> Decoding:
    settings = dict(normalize_gen_kwargs(request.args[1]))
    temperature = float(settings.pop("temperature", 1.0))
    decoding = Decoding(
        settings.pop("max_gen_toks"),
        tuple(filter(None, settings.pop("until"))),
        temperature if settings.pop("do_sample") else 0.0,
        max(0, settings.pop("top_k", None) or 0),
        settings.pop("top_p", None) or 1.0,
    )
    for name, value in settings.items():
        if value is not None and value != _OFF.get(name):
            raise TaskFailed(
                f"The task {request.task_name} generates with {name}={value}, which Baton cannot. "
                "Run lm-eval on an export."
            )
    return decoding
