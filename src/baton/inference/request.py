"""A request to generate text, and its completions. It is checked before torch is imported."""

import logging
import math
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any

from baton.errors import InputError

log = logging.getLogger(__name__)

# The fields of a request that a model's generation_config.json may have defaults for.
SAMPLING = ("temperature", "top_k", "top_p")
# Settings of that file which Baton lacks, each with the value that turns it off.
_NOT_APPLIED = {
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "min_p": 0,
    "typical_p": 1,
    "num_beams": 1,
}
# The C0 and C1 controls except tab and newline, and the marks that reorder a line's text.
CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
# Python keeps the undecodable bytes of a command's arguments as lone surrogates.
_SURROGATES = re.compile("[\ud800-\udfff]")


@dataclass
class Request:
    """Prompts, and how to continue them. A value that is out of range raises `InputError`."""

    prompts: list[str]
    max_tokens: int = 128
    temperature: float = 1.0  # 0 is greedy decoding.
    top_k: int = 0  # 0 turns it off.
    top_p: float = 1.0
    seed: int = 0
    context: int | None = None  # None takes the model's own context length.
    batch_size: int = 16
    stop_at_end_of_text: bool = True  # This covers the model's other stop tokens too.
    # Receives a prompt's index and its new text: prompt after prompt, and at least once for each.
    on_text: Callable[[int, str], None] | None = None
    chat: bool = False  # Treat each prompt as a user's message, for the model's chat template.
    system: str | None = None
    # The messages before each prompt, oldest first, each with a `role` and a `content`.
    history: list[dict[str, str]] = field(default_factory=list)

    def __post_init__(self) -> None:
        rules = (
            ("max_tokens", self.max_tokens >= 0, "0 or more"),
            ("temperature", 0 <= self.temperature < math.inf, "a finite number, 0 or more"),
            ("top_k", self.top_k >= 0, "0 or more"),
            ("top_p", 0 < self.top_p <= 1, "above 0 and at most 1"),
            ("context", self.context is None or self.context >= 1, "1 or more"),
            ("batch_size", self.batch_size >= 1, "1 or more"),
        )
        for name, is_valid, rule in rules:
            if not is_valid:
                raise InputError(f"{name} must be {rule}, not {getattr(self, name)}.")

        if isinstance(self.prompts, str):
            self.prompts = [self.prompts]
        for prompt in self.prompts:
            _check_text("prompt", prompt)

        if (self.system is not None or self.history) and not self.chat:
            raise InputError("system and history belong to a conversation: add chat=True.")
        if self.system is not None:
            _check_text("system message", self.system)
        for message in self.history:
            if not (isinstance(message, dict) and message.keys() >= {"role", "content"}):
                raise InputError("history must be a list of dicts, each with a role and a content.")
            _check_text("message", message["content"])


def with_models_defaults(
    request: Request, generation: dict[str, Any], given: Collection[str]
) -> Request:
    """Take the `SAMPLING` fields that were not `given` from a model's generation config."""
    stated = {name: value for name, value in generation.items() if value is not None}
    defaults = {name: stated[name] for name in SAMPLING if name in stated and name not in given}
    # Whoever gives a sampling flag means to sample, even from a model that by default does not.
    if stated.get("do_sample") is False and not given:
        defaults["temperature"] = 0
    if defaults.get("top_k") == -1:  # vLLM's way to turn it off
        defaults["top_k"] = 0
    lacking = [name for name, off in _NOT_APPLIED.items() if stated.get(name, off) != off]
    if lacking:
        log.warning("Baton does not apply the model's default %s.", " or ".join(lacking))
    try:
        return replace(request, **defaults)
    except (InputError, TypeError) as error:
        raise InputError(
            f"The model's generation_config.json has {defaults}, which cannot be sampled with. "
            "Give a flag in place of the wrong value."
        ) from error


def _check_text(what: str, text: object) -> None:
    if not isinstance(text, str):
        raise InputError(f"A {what} must be text, not {type(text).__name__}.")
    if _SURROGATES.search(text):
        raise InputError(f"The {what} {text[:60]!a} is not valid UTF-8.")


@dataclass
class Completion:
    """A prompt, and the text that the model added to it."""

    prompt: str
    completion: str = ""
    tokens: list[int] = field(default_factory=list)  # The new ids, without the stop token.


def printable(text: str) -> str:
    """Return `text` with an escape in place of each character that a terminal would obey."""
    return CONTROL_CHARACTERS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
