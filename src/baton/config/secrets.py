"""Decides which values of a config are secrets, so that a config holds only references to them."""

import os
import re
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, Node, OmegaConf
from omegaconf.resolvers.oc import env as stock_env

from baton import redaction
from baton.config.parse import own_nodes
from baton.config.schema import Config

# What is typed as a token but has blanks or brackets, or is one short word, is no credential.
_CREDENTIAL = re.compile(r"(?=.*\d)[^\s<>|]{8,}|[^\s<>|]{20,}")
_PASSWORD_IN_URL = re.compile(r"://[^/\s:@]*:[^/\s@]+@")
_SHELL_ASSIGNMENT = re.compile(r"""\b(\w+)=(["']?)([^\s"'$`;<]+)\2""")
_NUMBER_OR_FLAG = re.compile(r"[-+.\de]{1,10}|true|false|null", re.IGNORECASE)


def register_resolver() -> None:
    """Make `${oc.env:NAME}` give a reference wherever the value may be a secret."""

    def env(name: str, *default: Any, _node_: Node, _root_: DictConfig) -> str | None:
        value = stock_env(name, *default)
        if name in os.environ and _may_be_secret(name, _node_._get_full_key(None), _root_):
            return redaction.reference_to(name)
        return value

    OmegaConf.register_new_resolver("oc.env", env, replace=True)


def _may_be_secret(variable: str, key: str, root: DictConfig) -> bool:
    """Any text for a logger or a watching callback may be. Elsewhere a name must say so."""
    value = os.environ[variable]
    parts = key.split(".")
    if value.startswith("/") and Path(value).exists():
        return False
    if redaction.names_a_secret(variable) or redaction.names_a_secret(parts[-1]):
        return True
    if _PASSWORD_IN_URL.search(value):
        return True
    if (
        parts[0] not in ("logger", "callbacks")
        or len(parts) < 3
        or _NUMBER_OR_FLAG.fullmatch(value)
    ):
        return False
    if parts[-1] in ("_target_", "changes_result"):
        return False
    node = root[parts[0]][parts[1]]
    is_batons = parts[0] == "callbacks" and str(node.get("_target_")).startswith("baton.")
    return not (is_batons or node.get("changes_result"))


def hide_typed_secrets(config: Config, *, keeps_newer: bool = False) -> None:
    """Move each credential that is written out among a class's arguments into the environment.

    With `keeps_newer`, one that the command has already put there is not replaced.
    """

    def hide_in(node: Any, key: str) -> None:
        if isinstance(node, list):
            for index, item in enumerate(node):
                hide_in(item, f"{key}.{index}")
        elif isinstance(node, dict):
            for name, value in node.items():
                if isinstance(value, str) and _is_credential(str(name), value):
                    node[name] = _move_to_environment(f"{key}.{name}", value, keeps_newer)
                else:
                    hide_in(value, f"{key}.{name}")

    for key, node in own_nodes(config).items():
        hide_in(node, key)


def hide_in_shell(line: str) -> str:
    """Do the same for an assignment such as `export HF_TOKEN=...` in a job's `setup`."""

    def hide(match: re.Match[str]) -> str:
        name, _, value = match.groups()
        if not _is_credential(name, value):
            return match[0]
        return f"{name}={_move_to_environment(name, value)}"

    return _SHELL_ASSIGNMENT.sub(hide, line)


def _is_credential(name: str, value: str) -> bool:
    if redaction.REFERENCE.search(value) or value.startswith("/"):
        return False
    if _PASSWORD_IN_URL.search(value):
        return True
    return redaction.names_a_secret(name) and bool(_CREDENTIAL.fullmatch(value))


def _move_to_environment(key: str, secret: str, keeps_newer: bool = False) -> str:
    """Ranks and jobs inherit the variable, so nothing need hold the secret on the way to them."""
    variable = redaction.TYPED + re.sub(r"\W", "_", key, flags=re.ASCII).upper()
    if not (keeps_newer and variable in os.environ):
        os.environ[variable] = secret
    return redaction.reference_to(variable)
