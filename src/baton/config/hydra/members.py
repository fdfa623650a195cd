"""Composing a sweep's members. Hydra takes 0.2 s for one, though most differ only in values."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from hydra._internal.config_loader_impl import get_overrides_dirname
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf, read_write

# No group has a dot in its name.
_VALUE_KEY = re.compile(r"(?!hydra\.)\w+(\.\w+)+|seed|init_from|run_dir|log_dir|experiment_name")


def compose_members(
    loader: Any, sweep: DictConfig, members: Sequence[Sequence[str]]
) -> Iterator[DictConfig]:
    """What `load_sweep_config` gives for each. The next member may reuse the object."""
    lines = [*dict.fromkeys(line for member in members for line in member)]
    parser = OverridesParser.create(config_loader=loader)
    parsed = dict(zip(lines, parser.parse_overrides(lines), strict=True))
    shared = set(lines).intersection(*members)
    composed: dict[tuple[str, ...], DictConfig] = {}
    for member in members:
        overrides = [parsed[line] for line in member]
        values = {
            line: overrides[index]
            for index, line in enumerate(member)
            if line not in shared and _only_sets_a_value(overrides[index], overrides)
        }
        kind = tuple(values[line].get_key_element() if line in values else line for line in member)
        if kind not in composed:
            composed[kind] = loader.load_sweep_config(sweep, list(member))
        else:
            for override in values.values():
                OmegaConf.update(composed[kind], override.key_or_group, override.value())
            _note_overrides(composed[kind].hydra, overrides)
        yield composed[kind]


def _only_sets_a_value(override: Override, member: list[Override]) -> bool:
    """Whether it can be set last, over another member's value, with the same outcome."""
    key = override.key_or_group
    others = [other for other in member if other is not override]
    return bool(
        _VALUE_KEY.fullmatch(key)
        and not (override.is_delete() or override.package or "_target_" in key)
        and isinstance(override.value(), int | float | str)
        and "${" not in str(override.value())
        and not any(_reaches(other, key) for other in others)
    )


def _reaches(other: Override, key: str) -> bool:
    """`optimizer=muon` chooses from a group, which comes before any value."""
    name = other.key_or_group
    is_group = "." not in name and isinstance(other.value(), str)
    return f"{name}.".startswith(f"{key}.") or (key.startswith(f"{name}.") and not is_group)


def _note_overrides(hydra: Any, overrides: list[Override]) -> None:
    own = [override for override in overrides if not override.is_hydra_override()]
    with read_write(hydra):
        hydra.overrides.task = [override.input_line for override in own]
        hydra.job.override_dirname = get_overrides_dirname(own, **hydra.job.config.override_dirname)
