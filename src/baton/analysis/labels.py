"""Settings as words. A user's text in them is safe to print."""

import json
from collections import Counter
from typing import Any


def plain(value: Any) -> str:
    """On one line, with whatever a terminal would obey written as an escape."""
    text = (
        value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=str)
    )
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def short_names(keys: list[str]) -> dict[str, str]:
    """`lr` for `optimizer.lr` and `optimizer` for `optimizer.name`, unless two would be alike."""
    names = {key: key.replace("._target_", "").removesuffix(".name") for key in keys}
    for key, name in names.items():
        if not name.startswith(("branch.", "datamodule.mixture.")) and ".name " not in name:
            names[key] = name.rpartition(".")[2]
    counts = Counter(names.values())
    return {key: name if counts[name] == 1 else key for key, name in names.items()}


def assignments(changes: dict[str, Any], names: dict[str, str]) -> list[str]:
    """A key that is not set is left out."""
    values = {name: changes.get(key) for key, name in names.items()}
    return [plain(f"{name}={plain(value)}") for name, value in values.items() if value is not None]
