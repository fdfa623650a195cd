"""How release 2 found a conversation's replies. A run that began so must go on so.

It gave the template each record as it was, and did not check what the template left out.
"""

from os.path import commonprefix
from typing import Any

from baton.data.chat.conversations import Conversation, Message
from baton.data.chat.replies import Example
from baton.data.chat.template import ChatTemplate, with_template
from baton.data.formats.readers import Malformed
from baton.data.tokenizer import CHAT_RULES_KEY, Tokenizer
from baton.data.tokenizer.files import Spec

_DEFAULT_TEMPLATE = (
    "{% for message in messages %}{{ '<|' + message.role + '|>\\n' + message.content }}"
    "{{ (eos_token if message.role == 'assistant' else '') + '\\n' }}{% endfor %}"
    "{{ '<|assistant|>\\n' if add_generation_prompt else '' }}"
)
_PLACEHOLDER = "\U000f0002"  # In place of a reply, it shows where a template puts that.


def template_of_run(tokenizer: Tokenizer, stored_splitting: Spec | None) -> ChatTemplate:
    """Return the template under the rules that the `splitting` of a run's manifest names."""
    if stored_splitting and CHAT_RULES_KEY in stored_splitting:
        return ChatTemplate(tokenizer)
    return _UncheckedTemplate(with_template(tokenizer, _DEFAULT_TEMPLATE))


def as_release_2_pinned(manifest: dict[str, Any]) -> dict[str, Any]:
    """Return a new manifest with the rules of release 2, for a position that was stored alone."""
    if "sources" in manifest:
        sources = {name: as_release_2_pinned(pin) for name, pin in manifest["sources"].items()}
        return manifest | {"sources": sources}
    earlier = dict(manifest)
    splitting = dict(earlier.pop("splitting", {}))
    if splitting.pop(CHAT_RULES_KEY, None):  # Plain text had the splitting of tokenizer.json.
        earlier["splitting"] = splitting
    return earlier


class _UncheckedTemplate(ChatTemplate):
    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__(tokenizer)
        self.tool_source = None
        # A reply's closing is what follows it, up to and including the first special token.
        probe = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _PLACEHOLDER}]
        self._closing = self._renderer.render(probe).rpartition(_PLACEHOLDER)[2]
        stop = tokenizer.markers.hidden_pattern.search(self._closing)
        if stop:
            self._closing = self._closing[: stop.end()]

    def examples(self, conversation: Conversation) -> list[Example]:
        messages = self._renderer.escaped(conversation["messages"])
        tools = self._renderer.escaped(conversation.get("tools"))
        has_tool_calls = any("tool_calls" in message for message in messages)
        if has_tool_calls and "tool_calls" not in self.source:
            raise Malformed("the chat template would leave out its tool_calls")
        text = self._renderer.render(messages, tools)
        replies = []
        for index, message in enumerate(messages):
            if message["role"] == "assistant" and message.get("weight") != 0:
                replies.append(self._find_reply(text, messages, tools, index))
        return [Example(text, replies)]

    def _find_reply(self, text: str, messages: list[Message], tools: Any, index: int) -> range:
        """Return the part of `text` that changes when the reply at `index` is replaced."""
        render = self._renderer.render
        replaced = list(messages)
        replaced[index] = {"role": "assistant", "content": _PLACEHOLDER}
        before, placeholder, after = render(replaced, tools).partition(_PLACEHOLDER)
        if not placeholder:
            return range(0)
        prompt = ""
        if index > 0:
            prompt = render(messages[:index], tools, asks_for_reply=True)
        if prompt and text.startswith(prompt):
            start = len(prompt)
        else:
            start = _common_prefix_length(text, before)
        end = len(text) - _common_prefix_length(text[::-1], after[::-1])
        return range(start, end + _common_prefix_length(text[end:], self._closing))


def _common_prefix_length(text: str, other: str) -> int:
    if text.startswith(other):  # This is the usual case, and much quicker.
        return len(other)
    return len(commonprefix([text, other]))  # noqa: RUF071
