"""Hydra's merging, for a section that names a class of the user's.

Hydra would merge the schema's defaults, and a shipped experiment's values for the built-in class,
into that class's arguments.
"""

import copy
import functools
import logging
import re
from dataclasses import field, make_dataclass
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf, open_dict

from baton.config import trainer_arguments
from baton.config.schema import SWAPPABLE, Config, SourceConfig, TrainerConfig
from baton.errors import InputError

_ADDS_TO_SOURCE = re.compile(r"\++datamodule\.mixture\.([\w-]+)[.=]")


class _Loader(ConfigLoaderImpl):
    """One for each composition."""

    def __init__(self, stock: ConfigLoaderImpl, overrides: list[str]) -> None:
        vars(self).update(vars(stock))
        keys, naming = set(), [override for override in overrides if "_target_" in override]
        for override in OverridesParser.create().parse_overrides(naming):
            keys.add(key := override.key_or_group)
            if not override.is_sweep_override() and isinstance(value := override.value(), dict):
                keys |= {f"{key}.{name}" for name in value}
        self._own = {section for section in SWAPPABLE if f"{section}._target_" in keys}
        self._trainer_arguments: set[str] = set()
        self._new_sources = {found[1] for found in map(_ADDS_TO_SOURCE.match, overrides) if found}

    def _compose_config_from_defaults_list(self, defaults: Any, repo: Any) -> DictConfig:
        for default in defaults:
            config = super()._load_single_config(default, repo).config
            self._own |= {section for section in SWAPPABLE if "_target_" in _keys(config, section)}
            self._trainer_arguments |= _keys(config, "trainer") & {*trainer_arguments.NAMES}
        composed = super()._compose_config_from_defaults_list(defaults, repo)
        if "mixture" in _keys(
            composed, "datamodule"
        ):  # OmegaConf cannot make one from a dotted key
            for name in sorted(self._new_sources - {*composed.datamodule.mixture}):
                composed.datamodule.mixture[name] = SourceConfig()
        return composed

    def _load_single_config(self, default: Any, repo: Any) -> Any:
        loaded = super()._load_single_config(default, repo)
        if not (self._own or self._trainer_arguments):
            return loaded
        loaded = copy.deepcopy(loaded)
        is_ours = loaded.path == "pkg://baton.configs" or default.config_path == "stored"
        if default.config_path == "schema":
            loaded.config = self._schema()
        elif is_ours and isinstance(loaded.config, DictConfig):
            for section in self._own:
                if (keys := _keys(loaded.config, section)) and "_target_" not in keys:
                    with open_dict(loaded.config):
                        del loaded.config[section]
        return loaded

    def _schema(self) -> Any:
        more = [(name, Any, None) for name in sorted(self._trainer_arguments)]
        trainer = make_dataclass("TrainerConfig", more, bases=(TrainerConfig,))
        sections = {"trainer": trainer} | dict.fromkeys(self._own, dict)
        fields: list[Any] = [
            (name, dict[str, Any] if kind is dict else kind, field(default_factory=kind))
            for name, kind in sections.items()
        ]
        return OmegaConf.structured(make_dataclass("Config", fields, bases=(Config,)))


def _keys(config: Any, section: str) -> set[str]:
    node = config._get_node(section, validate_access=False) if OmegaConf.is_dict(config) else None
    return {*map(str, node.keys())} if isinstance(node, DictConfig) else set()


def as_written(section: Any, key: str) -> Any:
    """A key's value with its `${...}` unresolved, or None if it is not there."""
    node = section._get_node(key, validate_access=False)
    return node if node is None else node._value()


def _take_run_dir(composed: DictConfig) -> None:
    """`hydra.run.dir` is another name for `run_dir`. Hydra itself is to make no folder."""
    theirs, ours = as_written(composed.hydra.run, "dir"), as_written(composed, "run_dir")
    if theirs in (".", None) or "log_dir" not in composed:  # such as for --hydra-help
        return
    if re.search(r"\$\{hydra[:.](run\.dir|runtime\.output_dir)", str(ours)):
        return
    if ours not in (None, "???", theirs) and theirs != "${run_dir}":
        _warn_once(f"hydra.run.dir={theirs} is ignored, since run_dir={ours} names the run.")
    elif "${now:" in theirs:
        _warn_once(
            f"hydra.run.dir={theirs} is ignored: it is another folder at each start, so the run "
            "could never resume. Give log_dir= in its place, or a fixed run_dir=."
        )
    elif theirs != "${run_dir}":
        composed.run_dir = theirs.replace("${hydra.", "${hydra:")  # as a job's config reads them
    composed.hydra.run.dir = "."


@functools.cache  # a command composes its config several times
def _warn_once(message: str) -> None:
    logging.getLogger(__name__).warning("%s", message)


def _adding_recipe(loader: ConfigLoaderImpl, override: str) -> str:
    """`recipe=` needs no plus. The root config has no such entry, so that an experiment may."""
    if not (chosen := re.fullmatch(r"\+?recipe=(.*)", override)):
        return override
    option = chosen[1].split(",")[0]  # each member of a sweep comes here again with its own
    found = [each for each in loader.get_sources() if each.is_config(f"recipe/{option}")]
    theirs = [each for each in found if each.provider != "main"]
    if theirs and theirs != found:
        raise InputError(
            f"Baton's recipe={option} hides yours, in {theirs[0].path}. Rename yours: its runs "
            "are named by their keys, and will resume."
        )
    return override if theirs else f"+{chosen[0].lstrip('+')}"


_stock_load = ConfigLoaderImpl._load_configuration_impl


def _load(
    stock: ConfigLoaderImpl, config_name: Any, overrides: list[str], *args: Any, **kwargs: Any
) -> DictConfig:
    # A source's keys all exist from its first on, where a single plus would be refused.
    overrides = [f"++{o.lstrip('+')}" if _ADDS_TO_SOURCE.match(o) else o for o in overrides]
    overrides = [_adding_recipe(stock, override) for override in overrides]
    composed = _stock_load(_Loader(stock, overrides), config_name, overrides, *args, **kwargs)
    _take_run_dir(composed)
    return composed


def install() -> None:
    ConfigLoaderImpl._load_configuration_impl = _load  # type: ignore[method-assign, assignment]
