"""From a request's prompts, plain or as turns of a conversation, to the ids that the model sees."""

import logging
from bisect import bisect_left
from datetime import date
from itertools import takewhile

from baton.data.chat.conversations import Malformed, Message
from baton.data.chat.template import ChatTemplate
from baton.data.tokenizer import Tokenizer
from baton.errors import InputError
from baton.inference.request import Request

log = logging.getLogger(__name__)


def chat_template_of(tokenizer: Tokenizer) -> ChatTemplate:
    if not tokenizer.chat_template:
        raise InputError(
            "This model has no default chat template, so it cannot chat. Give it plain prompts, "
            "or fine-tune it on conversations with datamodule.rows=chat."
        )
    return ChatTemplate(tokenizer, today=date.today())


def encode_prompts(
    request: Request, tokenizer: Tokenizer, template: ChatTemplate | None, context: int
) -> dict[str, list[int]]:
    """The ids of each different prompt."""
    encoded = {
        prompt: _chat(prompt, request, template, context) if template else _plain(prompt, tokenizer)
        for prompt in dict.fromkeys(request.prompts)
    }
    if (longest := max(map(len, encoded.values()), default=0)) > context:
        sizes = f"A prompt has {longest:,} tokens, and the context is {context:,}"
        log.warning("%s: the model sees only its end.", sizes)
    return encoded


def _plain(prompt: str, tokenizer: Tokenizer) -> list[int]:
    # With no BOS, end-of-text is what came before a document in training.
    return tokenizer.encode_document(prompt) or [tokenizer.eos_id]


def _chat(prompt: str, request: Request, template: ChatTemplate, context: int) -> list[int]:
    """With the system message, and as many of the latest turns as leave room for a reply."""
    system = [] if request.system is None else [{"role": "system", "content": request.system}]
    messages = [*system, *request.history, {"role": "user", "content": prompt}]
    system = [*takewhile(lambda message: message["role"] == "system", messages)]
    rest = messages[len(system) :]
    starts = [n for n, message in enumerate(rest) if n == 0 or message["role"] == "user"]
    room = context - min(request.max_tokens, context // 4)

    def fits(start: int) -> bool:
        return len(_rendered(template, system + rest[start:])) <= room

    if dropped := bisect_left(starts[:-1], True, key=fits):
        log.warning(
            "The conversation has outgrown the context of %s tokens: dropped its oldest %s.",
            f"{context:,}",
            "turn" if dropped == 1 else f"{dropped} turns",
        )
    kept = rest[starts[dropped] :]
    ids, other_system = _rendered(template, system + kept), [m | {"content": "\0"} for m in system]
    if system and ids == _rendered(template, other_system + kept):
        raise InputError("This model's chat template leaves out a system message. Give it none.")
    return ids


def _rendered(template: ChatTemplate, messages: list[Message]) -> list[int]:
    try:
        return template.prompt(messages)
    except Malformed as error:
        raise InputError(f"Cannot make a prompt of this conversation: {error}.") from error
