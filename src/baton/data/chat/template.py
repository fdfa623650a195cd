"""From a conversation to the ids that `apply_chat_template` gives, and which of them are scored."""

import logging
import re
from datetime import date
from os.path import commonprefix
from typing import Any

import numpy as np
from numpy.typing import NDArray

from baton.data.chat.conversations import Conversation, Malformed, Message
from baton.data.notes import say_once
from baton.data.tokenizer import Tokenizer
from baton.errors import InputError

# For a base model. It needs no new token, and a reply ends with end-of-text.
DEFAULT_TEMPLATE = (
    "{% for message in messages %}{{ '<|' + message.role + '|>\\n' + message.content }}"
    "{{ (eos_token if message.role == 'assistant' else '') + '\\n' }}{% endfor %}"
    "{{ '<|assistant|>\\n' if add_generation_prompt else '' }}"
)
# Some templates print today's date, and a run's batches may not change overnight.
TRAINING_DAY = date(2024, 7, 26)
_STAND_IN = "\U000f0002"  # for a reply's text, to see where a template puts it


def with_template(tokenizer: Tokenizer) -> Tokenizer:
    """The tokenizer, with the default template if it has none."""
    if tokenizer.chat_template:
        return tokenizer
    bos = "" if tokenizer.bos_id is None else tokenizer.decode([tokenizer.bos_id])
    return tokenizer.with_chat_template(bos + DEFAULT_TEMPLATE)


class ChatTemplate:
    """What a template writes may hold special tokens. What a message says is always text."""

    def __init__(self, tokenizer: Tokenizer, today: date = TRAINING_DAY) -> None:
        self.source = str(with_template(tokenizer).chat_template)
        self._markers = markers = tokenizer.markers
        self._tokenizer = tokenizer
        self._special_ids = np.array([*markers.ids.values()])
        self._dated, self._roles = _dated(self.source, today), tokenizer.roles
        self.omitted: set[str] = set()  # the roles of messages that it has left out
        probe = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _STAND_IN}]
        try:
            _, reply, after = self._render(probe).rpartition(_STAND_IN)
            if not reply:
                raise Malformed("it leaves out the reply")
        except Malformed as error:
            raise InputError(f"The tokenizer's chat template is broken: {error}.") from error
        stop = markers.hidden_pattern.search(after)
        # What ends a reply: up to the first special token, if the template writes one.
        self._closing = after[: stop.end()] if stop else after
        self.stop_id = markers.ids[markers.swap(stop[0])] if stop else None

    def prompt(self, messages: list[Message]) -> list[int]:
        """The ids after which the assistant's next reply begins."""
        text = self._render(self._escaped(messages), asks_for_reply=True)
        return list(self._tokenizer.chat_markers.encode([text])[0].ids)

    def encode(
        self, conversations: list[Conversation]
    ) -> list[tuple[NDArray[np.uint32], NDArray[np.bool_]]]:
        """Each one's ids, and whether each is part of a reply or its stop token."""
        rendered = [*map(self.replies, conversations)]
        encodings, found = self._tokenizer.chat_markers.encode([text for text, _ in rendered]), []
        for encoding, (_, replies) in zip(encodings, rendered, strict=True):
            starts, ends = np.array(encoding.offsets).reshape(-1, 2).T
            ids, scored = np.array(encoding.ids, np.uint32), np.zeros(len(starts), bool)
            # A special token may swallow the white space with which a reply begins.
            ends = np.where(np.isin(ids, self._special_ids), starts + 1, ends)
            for reply in replies:
                scored |= (ends > reply.start) & (starts < reply.stop)
            found.append((ids, scored))
        return found

    def replies(self, conversation: Conversation) -> tuple[str, list[range]]:
        """Its text, and the characters that the assistant would have had to generate.

        Few templates mark those, and many write a turn differently once another follows it. So a
        reply is found as the text that changes when the reply is replaced.
        """
        messages, tools = self._escaped([conversation["messages"], conversation.get("tools")])
        if any("tool_calls" in each for each in messages) and "tool_calls" not in self.source:
            raise Malformed("the chat template would leave out its tool_calls")
        text, replies = self._render(messages, tools), []
        for number, message in enumerate(messages):
            replaced, role = [*messages], message["role"]
            if (
                role not in self.omitted
                and self._markers.swap(message["content"]).strip() not in text
            ):
                replaced[number] = message | {"content": _STAND_IN}
                if self._render(replaced, tools) == text:
                    self.omitted.add(role)
                    warn_of_omitted(role)
            if role != "assistant" or message.get("weight") == 0:
                continue
            replaced[number] = {"role": "assistant", "content": _STAND_IN}
            before, is_shown, after = self._render(replaced, tools).partition(_STAND_IN)
            if not is_shown:
                continue
            prompt = self._render(messages[:number], tools, asks_for_reply=True) if number else None
            start = len(prompt) if prompt and text.startswith(prompt) else _shared(text, before)
            end = len(text) - _shared(text[::-1], after[::-1])
            replies.append(range(start, end + _shared(text[end:], self._closing)))
        return text, replies

    def _escaped(self, value: Any) -> Any:
        """Rendering swaps once more, which gives a message's special tokens their letters back."""
        if isinstance(value, dict):
            return {self._escaped(name): self._escaped(each) for name, each in value.items()}
        if isinstance(value, list):
            return [*map(self._escaped, value)]
        return self._markers.swap(value) if isinstance(value, str) else value

    def _render(
        self, messages: list[Message], tools: Any = None, asks_for_reply: bool = False
    ) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template  # slow to import

        render: Any = render_jinja_template
        try:
            [text], _ = render(
                [messages],
                tools,
                chat_template=self._dated,
                add_generation_prompt=asks_for_reply,
                **self._roles,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise Malformed(f"the chat template says: {str(error).rstrip('.')}") from error
        return self._markers.swap(text)


def warn_of_omitted(role: str) -> None:
    say_once(
        logging.WARNING,
        f"The chat template leaves out messages whose role is `{role}`, so the model does not see "
        "them. Change the template, or move their text into a user's message.",
    )


def _shared(text: str, other: str) -> int:
    """How many characters both begin with."""
    return len(other) if text.startswith(other) else len(commonprefix([text, other]))  # noqa: RUF071


def _dated(template: str, day: date) -> str:
    """`transformers` lets a template be given data only, so no clock in the place of its own."""
    call = r"""strftime_now\(\s*(['"])([^'"]*)\1\s*\)"""
    dated = re.sub(call, lambda found: found[1] + day.strftime(found[2]) + found[1], template)
    if re.search(r"strftime_now\s*\(", dated):
        raise InputError(
            "The tokenizer's chat template reads the clock, so a resumed run would get other text. "
            "Give `strftime_now` a literal format."
        )
    return dated
