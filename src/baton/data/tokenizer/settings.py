"""What a tokenizer's folder says besides how to split text: token roles, chat templates, limits."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

Roles = dict[str, str]  # Such as {"eos_token": "</s>"}.

TOKENS_MAP = "special_tokens_map.json"
SETTINGS = "tokenizer_config.json"
TEMPLATE = "chat_template.jinja"
MORE_TEMPLATES = "additional_chat_templates"
# With this class, `transformers` runs tokenizer.json as it stands.
NO_FAMILY = {"tokenizer_class": "PreTrainedTokenizerFast"}
_DEFAULT_OPTIONS = NO_FAMILY | {
    "clean_up_tokenization_spaces": False,
    "model_input_names": ["input_ids", "attention_mask"],
}
# The endings of options that say where the tokenizer was loaded from, or name code that is not run.
_DROPPED_OPTIONS = ("_file", "name_or_path", "is_local", "local_files_only", "auto_map")


@dataclass(frozen=True)
class TokenizerSettings:
    options: dict[str, Any] = field(default_factory=_DEFAULT_OPTIONS.copy)  # tokenizer_config.json
    chat_templates: dict[str, str] = field(default_factory=dict)  # By name. Baton uses `default`.

    @classmethod
    def read(cls, folder: Path) -> "TokenizerSettings":
        tokens = read_json_if_any(folder / TOKENS_MAP)
        options = {role: content_of(token) for role, token in tokens.items()}
        options |= read_json_if_any(folder / SETTINGS) or _DEFAULT_OPTIONS
        if "auto_map" in options:
            options |= NO_FAMILY
        inline_templates = _by_name(options.pop("chat_template", None))
        kept = {key: value for key, value in options.items() if not key.endswith(_DROPPED_OPTIONS)}

        files = {path.stem: path for path in sorted(folder.glob(f"{MORE_TEMPLATES}/*.jinja"))}
        if (folder / TEMPLATE).is_file():
            files["default"] = folder / TEMPLATE
        templates = {name: path.read_text(encoding="utf-8") for name, path in files.items()}
        return cls(kept, templates or inline_templates)

    def with_options(self, options: dict[str, Any]) -> "TokenizerSettings":
        return replace(self, options=self.options | options)

    def write(self, folder: Path) -> None:
        options = dict(self.options)
        if self.chat_templates.keys() == {"default"}:
            (folder / TEMPLATE).write_text(self.chat_templates["default"], encoding="utf-8")
        elif self.chat_templates:  # Several are written inline, which needs no subfolder.
            options["chat_template"] = [
                {"name": name, "template": text} for name, text in self.chat_templates.items()
            ]
        (folder / SETTINGS).write_text(json.dumps(options, indent=2) + "\n")


def _by_name(templates: Any) -> dict[str, str]:
    """Read the option `chat_template`, which may be one template, a list or a dictionary."""
    if not templates:
        return {}
    if isinstance(templates, str):
        return {"default": templates}
    if isinstance(templates, list):
        return {each["name"]: each["template"] for each in templates}
    return dict(templates)


def content_of(token: Any) -> Any:
    """Return the text of a token, or of each in a list. Older files give a token as an object."""
    if isinstance(token, list):
        return [content_of(each) for each in token]
    if isinstance(token, dict):
        return token.get("content", token)
    return token


def read_json_if_any(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    return dict(json.loads(path.read_bytes()))
