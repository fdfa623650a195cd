"""What a tokenizer's folder says besides how to split text: token roles, chat templates, limits."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

Roles = dict[str, str]

TOKENS_MAP, SETTINGS = "special_tokens_map.json", "tokenizer_config.json"
TEMPLATE, MORE_TEMPLATES = "chat_template.jinja", "additional_chat_templates"
# With this class, `transformers` runs tokenizer.json as it stands.
NO_FAMILY = {"tokenizer_class": "PreTrainedTokenizerFast"}
_PLAIN = NO_FAMILY | {
    "clean_up_tokenization_spaces": False,
    "model_input_names": ["input_ids", "attention_mask"],
}
# Where it was once loaded from, and code that is never run or copied.
_NOT_KEPT = ("_file", "name_or_path", "is_local", "local_files_only", "auto_map")


@dataclass(frozen=True)
class TokenizerSettings:
    options: dict[str, Any] = field(default_factory=_PLAIN.copy)  # of tokenizer_config.json
    chat_templates: dict[str, str] = field(default_factory=dict)  # by name; `default` is used

    @classmethod
    def read(cls, folder: Path) -> "TokenizerSettings":
        tokens, stated = (read_json_if_any(folder / name) for name in (TOKENS_MAP, SETTINGS))
        tokens = {role: content_of(token) for role, token in tokens.items()}
        stated = tokens | (stated or _PLAIN) | (NO_FAMILY if "auto_map" in stated else {})
        inline: Any = stated.pop("chat_template", None) or {}
        if isinstance(inline, str):
            inline = {"default": inline}
        elif isinstance(inline, list):
            inline = {each["name"]: each["template"] for each in inline}
        files = {path.stem: path for path in sorted(folder.glob(f"{MORE_TEMPLATES}/*.jinja"))}
        if (folder / TEMPLATE).is_file():
            files["default"] = folder / TEMPLATE
        templates = {name: path.read_text(encoding="utf-8") for name, path in files.items()}
        options = {key: value for key, value in stated.items() if not key.endswith(_NOT_KEPT)}
        return cls(options, templates or inline)

    def with_options(self, options: dict[str, Any]) -> "TokenizerSettings":
        return replace(self, options=self.options | options)

    def write(self, folder: Path) -> None:
        options = dict(self.options)
        if self.chat_templates.keys() == {"default"}:
            (folder / TEMPLATE).write_text(self.chat_templates["default"], encoding="utf-8")
        elif named := self.chat_templates.items():  # as a list, which needs no folder
            options["chat_template"] = [{"name": name, "template": text} for name, text in named]
        (folder / SETTINGS).write_text(json.dumps(options, indent=2) + "\n")


def content_of(token: Any) -> Any:
    """Older files give a token as an object, with its text as `content`."""
    if isinstance(token, list):
        return [*map(content_of, token)]
    return token.get("content", token) if isinstance(token, dict) else token


def read_json_if_any(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.is_file() else {}
