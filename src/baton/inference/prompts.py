"""Encodes a request's prompts, as plain text or as turns of a conversation."""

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
    """Return the tokenizer's default chat template, with today's date for those that print it."""
    if not tokenizer.chat_template:
        raise InputError(
            "This model has no default chat template, so it cannot chat. Give it plain prompts, "
            "or fine-tune it on conversations with datamodule.rows=chat."
        )
    return ChatTemplate(tokenizer, today=date.today())


def encode_prompts(
    request: Request, tokenizer: Tokenizer, template: ChatTemplate | None, context: int
) -> dict[str, list[int]]:
    """Return the token ids of each distinct prompt. With a `template`, prompts are user's turns."""
    encoded = {}
    for prompt in dict.fromkeys(request.prompts):
        if template:
            encoded[prompt] = _encode_chat(prompt, request, template, context)
        else:
            # An empty prompt with no BOS gets end-of-text, which preceded documents in training.
            encoded[prompt] = tokenizer.encode_document(prompt) or [tokenizer.eos_id]
    longest = max((len(ids) for ids in encoded.values()), default=0)
    if longest > context:
        log.warning(
            "A prompt has %s tokens, and the context is %s: the model sees only its end.",
            f"{longest:,}",
            f"{context:,}",
        )
    return encoded


def _encode_chat(prompt: str, request: Request, template: ChatTemplate, context: int) -> list[int]:
    """Encode the system messages, and as many of the latest turns as leave room for a reply."""
    messages = [*request.history, {"role": "user", "content": prompt}]
    if request.system is not None:
        messages.insert(0, {"role": "system", "content": request.system})
    system = list(takewhile(lambda message: message["role"] == "system", messages))
    dialogue = messages[len(system) :]
    turn_starts = [
        index for index, message in enumerate(dialogue) if index == 0 or message["role"] == "user"
    ]
    room = context - min(request.max_tokens, context // 4)

    def fits_from(start: int) -> bool:
        return len(_render(template, system + dialogue[start:])) <= room

    # Find the first turn from which the rest fits. The last turn stays, whether it fits or not.
    dropped = bisect_left(turn_starts[:-1], True, key=fits_from)
    if dropped:
        log.warning(
            "The conversation has outgrown the context of %s tokens: dropped its oldest %s.",
            f"{context:,}",
            "turn" if dropped == 1 else f"{dropped} turns",
        )
    kept = dialogue[turn_starts[dropped] :]
    ids = _render(template, system + kept)

    # If another system message gives the same ids, the template ignores system messages.
    other_system = [message | {"content": "\0"} for message in system]
    if system and ids == _render(template, other_system + kept):
        raise InputError("This model's chat template leaves out a system message. Give it none.")
    return ids


def _render(template: ChatTemplate, messages: list[Message]) -> list[int]:
    try:
        return template.prompt(messages)
    except Malformed as error:
        raise InputError(f"Cannot make a prompt of this conversation: {error}.") from error
