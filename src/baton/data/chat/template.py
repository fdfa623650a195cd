"""From a conversation to the ids that `apply_chat_template` gives, and which of them are scored."""

import logging
import re
from datetime import date
from os.path import commonprefix
from typing import Any

import numpy as np
from numpy.typing import NDArray

from baton.data.chat.conversations import Conversation, Message
from baton.data.formats.readers import Malformed
from baton.data.notes import say_once
from baton.data.tokenizer import Tokenizer
from baton.errors import InputError

# The template for a base model. It needs no new token, and ends a reply with end-of-text.
DEFAULT_TEMPLATE = (
    "{% for message in messages %}{{ '<|' + message.role + '|>\\n' + message.content }}"
    "{{ (eos_token if message.role == 'assistant' else '') + '\\n' }}{% endfor %}"
    "{{ '<|assistant|>\\n' if add_generation_prompt else '' }}"
)
# Some templates print today's date, and a run's batches must not change overnight.
TRAINING_DAY = date(2024, 7, 26)
# A private-use character. In place of a message's text, it shows where a template puts that text.
_PLACEHOLDER = "\U000f0002"


def with_template(tokenizer: Tokenizer) -> Tokenizer:
    """Return the tokenizer, with the default chat template if it has none."""
    if tokenizer.chat_template:
        return tokenizer
    if tokenizer.bos_id is None:
        return tokenizer.with_chat_template(DEFAULT_TEMPLATE)
    return tokenizer.with_chat_template(tokenizer.decode([tokenizer.bos_id]) + DEFAULT_TEMPLATE)


class ChatTemplate:
    """A tokenizer's chat template.

    What the template writes may hold special tokens, while what a message says is always text. To
    tell them apart, rendered text has the template's special tokens under their hidden names.
    """

    def __init__(self, tokenizer: Tokenizer, today: date = TRAINING_DAY) -> None:
        self.source = str(with_template(tokenizer).chat_template)
        self.omitted: set[str] = set()  # The roles of messages that the template has left out.
        self._tokenizer = tokenizer
        self._markers = tokenizer.markers
        self._special_ids = np.array(list(self._markers.ids.values()))
        self._dated_source = _with_date(self.source, today)

        # A reply's closing is what follows it, up to and including the first special token.
        probe = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _PLACEHOLDER}]
        try:
            _, placeholder, self._closing = self._render(probe).rpartition(_PLACEHOLDER)
            if not placeholder:
                raise Malformed("it leaves out the reply")
        except Malformed as error:
            raise InputError(f"The tokenizer's chat template is broken: {error}.") from error
        self.stop_id: int | None = None
        stop = self._markers.hidden_pattern.search(self._closing)
        if stop:
            self._closing = self._closing[: stop.end()]
            self.stop_id = self._markers.ids[self._markers.swap(stop[0])]

    def prompt(self, messages: list[Message]) -> list[int]:
        """Return the ids after which the assistant's next reply begins."""
        text = self._render(self._escaped(messages), asks_for_reply=True)
        return list(self._tokenizer.chat_markers.encode([text])[0].ids)

    def encode(
        self, conversations: list[Conversation]
    ) -> list[tuple[NDArray[np.uint32], NDArray[np.bool_]]]:
        """Return each conversation's ids, and which of them belong to a reply or its closing."""
        rendered = [self.replies(conversation) for conversation in conversations]
        encodings = self._tokenizer.chat_markers.encode([text for text, _ in rendered])
        results = []
        for encoding, (_, replies) in zip(encodings, rendered, strict=True):
            ids = np.array(encoding.ids, np.uint32)
            starts, ends = np.array(encoding.offsets).reshape(-1, 2).T
            # A special token may swallow the white space with which a reply begins.
            ends = np.where(np.isin(ids, self._special_ids), starts + 1, ends)
            is_scored = np.zeros(len(ids), bool)
            for reply in replies:
                is_scored |= (ends > reply.start) & (starts < reply.stop)
            results.append((ids, is_scored))
        return results

    def replies(self, conversation: Conversation) -> tuple[str, list[range]]:
        """Return a conversation's text, and the ranges that the assistant would have generated."""
        messages = self._escaped(conversation["messages"])
        tools = self._escaped(conversation.get("tools"))
        has_tool_calls = any("tool_calls" in message for message in messages)
        if has_tool_calls and "tool_calls" not in self.source:
            raise Malformed("the chat template would leave out its tool_calls")
        text = self._render(messages, tools)
        replies = []
        for index, message in enumerate(messages):
            self._warn_if_omitted(text, messages, tools, index)
            if message["role"] == "assistant" and message.get("weight") != 0:
                reply = self._find_reply(text, messages, tools, index)
                if reply is not None:
                    replies.append(reply)
        return text, replies

    def _find_reply(
        self, text: str, messages: list[Message], tools: Any, index: int
    ) -> range | None:
        """Return where in `text` the reply at `index` is, unless the template leaves it out.

        Few templates mark their replies, and many write a turn differently once another follows
        it. So a reply is found as the text that changes when the reply is replaced.
        """
        replaced = list(messages)
        replaced[index] = {"role": "assistant", "content": _PLACEHOLDER}
        before, placeholder, after = self._render(replaced, tools).partition(_PLACEHOLDER)
        if not placeholder:
            return None
        prompt = ""
        if index > 0:
            prompt = self._render(messages[:index], tools, asks_for_reply=True)
        if prompt and text.startswith(prompt):
            start = len(prompt)
        else:
            start = _common_prefix_length(text, before)
        end = len(text) - _common_prefix_length(text[::-1], after[::-1])
        return range(start, end + _common_prefix_length(text[end:], self._closing))

    def _warn_if_omitted(self, text: str, messages: list[Message], tools: Any, index: int) -> None:
        message = messages[index]
        content = self._markers.swap(message["content"]).strip()
        if message["role"] in self.omitted or content in text:
            return
        # The template may only have rewritten the message, so see whether it matters at all.
        replaced = list(messages)
        replaced[index] = message | {"content": _PLACEHOLDER}
        if self._render(replaced, tools) == text:
            self.omitted.add(message["role"])
            warn_of_omitted(message["role"])

    def _escaped(self, value: Any) -> Any:
        """Hide the special tokens in a message. `_render` swaps again, and so spells them out."""
        if isinstance(value, dict):
            return {self._escaped(name): self._escaped(each) for name, each in value.items()}
        if isinstance(value, list):
            return [self._escaped(each) for each in value]
        if isinstance(value, str):
            return self._markers.swap(value)
        return value

    def _render(
        self, messages: list[Message], tools: Any = None, asks_for_reply: bool = False
    ) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template  # slow to import

        render: Any = render_jinja_template
        try:
            [text], _ = render(
                [messages],
                tools,
                chat_template=self._dated_source,
                add_generation_prompt=asks_for_reply,
                **self._tokenizer.roles,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise Malformed(f"the chat template says: {str(error).rstrip('.')}") from error
        return self._markers.swap(text)


def warn_of_omitted(role: str) -> None:
    say_once(
        logging.WARNING,
        f"The chat template leaves out messages whose role is `{role}`, so the model does not see "
        "them. Change the template, or move their text into a user's message.",
    )


def _common_prefix_length(text: str, other: str) -> int:
    if text.startswith(other):  # This is the usual case, and much quicker.
        return len(other)
    return len(commonprefix([text, other]))  # noqa: RUF071


def _with_date(template: str, day: date) -> str:
    """Write `day` in place of the template's calls to the clock.

    `transformers` lets a template be given only data, so its clock cannot simply be replaced.
    """

    def literal(call: re.Match[str]) -> str:
        quote, date_format = call.groups()
        return quote + day.strftime(date_format) + quote

    dated = re.sub(r"""strftime_now\(\s*(['"])([^'"]*)\1\s*\)""", literal, template)
    if re.search(r"strftime_now\s*\(", dated):
        raise InputError(
            "The tokenizer's chat template reads the clock, so a resumed run would get other text. "
            "Give `strftime_now` a literal format."
        )
    return dated
