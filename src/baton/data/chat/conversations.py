"""`datamodule.rows=chat`: the usual forms of instruction data, each as a list of messages."""

import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

Message = dict[str, Any]
Conversation = dict[str, Any]  # `messages`, and perhaps `tools`

_LISTS = ("messages", "conversations", "conversation")
_QUESTIONS = ("instruction", "prompt")
_ANSWERS = ("output", "completion", "response")
_OTHERS = ("input", "context", "history", "system", "tools")
_ROLES = {
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("tool", "observation", "ipython"), "tool"),
}


class Malformed(Exception):
    """A conversation that cannot be trained on. Whoever read it adds the file and the line."""


def chat_fields(names: Iterable[str], text_field: str) -> list[str]:
    """Those of a record's fields that make up its conversation, if it has one."""
    known = (*_lists(text_field), *_QUESTIONS, *_ANSWERS, *_OTHERS)
    found = {name for name in names if name in known}
    is_pair = text_field == "text" and found & {*_QUESTIONS} and found & {*_ANSWERS}
    return sorted(found) if is_pair or found & {*_lists(text_field)} else []


def no_conversation(names: Iterable[str], text_field: str) -> str:
    listed = ", ".join(repr(name[:40]) for name in list(names)[:30]) or "none"
    if text_field != "text":
        return f"there is no field '{text_field}'. The fields are {listed}"
    return (
        "a conversation needs `messages`, `conversations`, `instruction` and `output`, or "
        f"`prompt` and `completion`, and the fields are {listed}. If another holds a list of "
        "messages, name it with datamodule.text_field"
    )


def read_conversation(record: dict[str, Any], text_field: str) -> str | None:
    """A record's conversation as JSON, the same in whatever form. None for an empty answer."""
    if not chat_fields(record, text_field):
        raise Malformed(no_conversation(record, text_field))
    answers = [
        name for name in (_ANSWERS if text_field == "text" else [text_field]) if name in record
    ]
    record = _without_nulls(record)
    name = _first(record, _lists(text_field))
    # Preference data often keeps the prompt apart from what is `chosen`.
    if name and not (name in answers and "prompt" in record and _is_reply(record[name])):
        messages = _messages(_list(record, name))
    elif not (messages := _pair(record, answers)):
        return None
    if record.get("system") and not any(each["role"] == "system" for each in messages[:1]):
        messages.insert(0, {"role": "system", "content": _text(record["system"], "`system`")})
    if not any(each["role"] == "assistant" for each in messages):
        raise Malformed("the conversation has no message from the assistant")
    if all(each["role"] == "assistant" for each in messages):
        raise Malformed("the conversation has no message but the assistant's")
    tools = {"tools": _list(record, "tools")} if record.get("tools") else {}
    return json.dumps({"messages": messages} | tools, ensure_ascii=False, default=str)


def read_cell(text: str) -> Any:
    """A CSV cell's list of messages, or else its text."""
    with suppress(RecursionError, ValueError):
        items = json.loads(text) if text.lstrip().startswith("[") else []
        if items and all(isinstance(i, dict) and i.keys() & {"role", "from"} for i in items):
            return items
    return text


def _is_reply(value: Any) -> bool:
    value = read_cell(value) if isinstance(value, str) else value
    return not isinstance(value, list) or all(m["role"] != "user" for m in _messages(value))


def _lists(text_field: str) -> tuple[str, ...]:
    return _LISTS if text_field == "text" else (text_field,)


def _first(record: dict[str, Any], names: Iterable[str]) -> str | None:
    return next((name for name in names if record.get(name, "") != ""), None)


def _pair(record: dict[str, Any], answers: list[str]) -> list[Message]:
    """Alpaca's fields, or a prompt and its completion. Either may be a list of messages."""
    asked, answer = _first(record, _QUESTIONS), _first(record, answers)
    if not asked or not answers:
        raise Malformed(
            f"the record's {'answer' if asked else 'prompt or conversation'} is missing"
        )
    if not answer:
        return []
    if isinstance(record[asked], list):  # the assistant's turns among them are only context
        messages = [
            each | {"weight": 0} if each["role"] == "assistant" else each
            for each in _messages(record[asked])
        ]
    else:
        history = _list(record, "history") if record.get("history") else []
        if not all(isinstance(turn, list) and len(turn) == 2 for turn in history):
            raise Malformed("`history` is not a list of [question, answer] pairs")
        messages = [
            {"role": role, "content": _text(text, "`history`")}
            for turn in history
            for role, text in zip(("user", "assistant"), turn, strict=True)
        ]
        names = (asked, "input", "context")
        texts = [_text(record.get(name, ""), f"`{name}`") for name in names]
        messages.append({"role": "user", "content": "\n\n".join(filter(None, texts))})
    if isinstance(record[answer], list):
        return messages + _messages(record[answer])
    return [*messages, {"role": "assistant", "content": _text(record[answer], f"`{answer}`")}]


def _messages(items: list[Any]) -> list[Message]:
    return [_message(item, f"message {number}") for number, item in enumerate(items, 1)]


def _message(item: Any, what: str) -> Message:
    if not isinstance(item, dict):
        raise Malformed(f"{what} is {type(item).__name__}, not an object with a role and content")
    more = dict(sorted(item.items()))
    role, content = (
        more.pop(name, more.pop(old, None))
        for name, old in (("role", "from"), ("content", "value"))
    )
    if not (isinstance(role, str) and role.strip().lower() in _ROLES):
        has = "no role" if role is None else f"the role {str(role)[:40]!r}"
        raise Malformed(f"{what} has {has}. A role is system, user, assistant or tool")
    if more.get("weight", 1) not in (0, 1):
        raise Malformed(f"the weight of {what} is {more['weight']!r}, and not the number 0 or 1")
    if more.get("function_call"):
        raise Malformed(f"{what} has a function_call, which templates know as tool_calls")
    if not more.get("tool_calls"):
        more.pop("tool_calls", None)
        if content is None:
            raise Malformed(f"{what} has no content")
    content = _text("" if content is None else content, f"the content of {what}")
    return {"role": _ROLES[role.strip().lower()], "content": content} | more


def _text(value: Any, what: str) -> str:
    if isinstance(value, list) and all(isinstance(p, dict) and "text" in p for p in value):
        return "".join(_text(part["text"], what) for part in value)
    if not isinstance(value, str):
        raise Malformed(f"{what} is {type(value).__name__}, not text")
    return value


def _list(record: dict[str, Any], name: str) -> list[Any]:
    """A table may hold one as JSON."""
    value = record[name]
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (RecursionError, ValueError) as error:
        raise Malformed(f"`{name}` is text, and not a list in JSON ({error})") from error
    if not isinstance(value, list):
        raise Malformed(f"`{name}` is {type(value).__name__}, not a list")
    return value


def _without_nulls(value: Any) -> Any:
    """Arrow and Parquet give each object the fields of all the others."""
    if isinstance(value, dict):
        return {name: _without_nulls(each) for name, each in value.items() if each is not None}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value
