"""From a command line, through Hydra, to a checked `Config` that knows its run directory."""

import copy
import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigSource
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from baton.config import identity, parse
from baton.config.checks import check
from baton.config.schema import Config, ModelConfig
from baton.data.tokenizer import load_tokenizer
from baton.errors import BatonError, InputError
from baton.runs.directory import Run
from baton.training.pretrained import open_pretrained

# The keys of `model` that leave the shapes and the meaning of pretrained weights alone.
_FREE_MODEL_KEYS = ("dropout", "init_std", "zero_init")


def run_hydra(
    task: Callable[[Config], Any], argv: Sequence[str], *, trains: bool, root: str = "config"
) -> None:
    """Compose `argv` and call `task`, or with `-m` a launcher. Only training is ever submitted."""
    from hydra_plugins.baton_launcher._settings import register as register_launchers

    ConfigStore.instance().store(name="schema", node=Config)
    register_launchers()
    ConfigSource._get_header_dict = staticmethod(_read_header)  # type: ignore[method-assign, assignment]

    failures: list[Exception] = []

    def run_task(composed: DictConfig) -> Any:
        settings = HydraConfig.get()
        if settings.mode == RunMode.MULTIRUN:
            return task(resolve(composed))
        try:
            if trains and "timeout_min" in settings.launcher:
                raise InputError(
                    "Hydra uses hydra/launcher only with -m. Add -m to submit the job."
                )
            return task(resolve(composed))
        except (BatonError, OmegaConfBaseException) as error:
            failures.append(error)  # if it were raised here, Hydra would add a line of its own

    run_task.trains = trains  # type: ignore[attr-defined]
    main = hydra.main("pkg://baton.configs", config_name=root, version_base="1.3")(run_task)

    os.environ["HYDRA_FULL_ERROR"] = "1"  # or Hydra would print the error itself, and exit with 1
    real_argv, sys.argv = sys.argv, [sys.argv[0], *sorted(argv, key=_is_override)]
    try:
        main()
        if failures:
            raise failures[0]
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeDecodeError) as error:
        raise InputError(_explain(error)) from None
    finally:
        sys.argv = real_argv


def _read_header(text: str, read: Any = ConfigSource._get_header_dict) -> Any:
    """Hydra misses `# @package` behind a byte-order mark, a `---` or another comment."""
    return read("\n".join(re.findall(r"^\ufeff?(#\s*@package\b.*)", text, re.MULTILINE)))


def _is_override(word: str) -> bool:
    """Hydra takes no flag between two overrides, so flags are moved to the front."""
    return re.match(r"[+~]*[\w.@]+(/[\w@]+)*=|~\w", word) is not None


def resolve(composed: DictConfig) -> Config:
    """Check the config and name its run. `HydraConfig` must be set."""
    config = _typed(composed)
    check(config)
    if "experiment" not in HydraConfig.get().runtime.choices:
        return config  # `baton resume`: the stored config has been through what follows
    changed = _changes_from_experiment(config)
    name = Path("logs", config.experiment_name, identity.run_name(changed))
    composed = copy.deepcopy(composed)
    composed.run_dir = parse.literal(parse.absolute(config.run_dir or str(name)))
    config = _typed(composed)  # again, now that `${run_dir}` has a value
    if config.init_from:
        _adopt_pretrained(config, changed)
    return config


def launcher_settings(composed: DictConfig) -> dict[str, Any]:
    settings: Any = OmegaConf.to_container(composed.hydra.launcher, resolve=True)
    return dict(settings)


def _typed(composed: DictConfig) -> Config:
    own = OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"])
    config = parse.from_dict(OmegaConf.to_container(own, resolve=True, throw_on_missing=True))
    parse.anchor_paths(config)
    return config


def _changes_from_experiment(config: Config) -> identity.Changes:
    settings = HydraConfig.get()
    experiment = settings.runtime.choices["experiment"]
    plain = hydra.compose(settings.job.config_name, [f"experiment='{experiment}'"])
    for name in OmegaConf.missing_keys(plain):  # `???`: the experiment leaves it to the user
        section, _, leaf = name.rpartition(".")
        parent = OmegaConf.select(plain, section) if section else plain
        del parent[leaf]
    return identity.changes(_typed(plain), config)


def _adopt_pretrained(config: Config, changed: identity.Changes) -> None:
    """Take the shape and the tokenizer from `init_from`, or from the run once it has begun."""
    assert config.init_from
    run = Run.of(config)
    stored = run.stored_config() if run.has_checkpoint() else None
    if stored and stored.init_from in (config.init_from, parse.absolute(config.init_from)):
        config.init_from = stored.init_from  # which may be gone by now
        shape, tokenizer = stored.model, stored.datamodule.tokenizer
    else:
        source = open_pretrained(config.init_from)
        shape, tokenizer = source.model_config, source.tokenizer
    for name in {field.name for field in fields(ModelConfig)} - set(_FREE_MODEL_KEYS):
        if f"model.{name}" in changed and getattr(config.model, name) != getattr(shape, name):
            raise InputError(
                f"model.{name}={getattr(config.model, name)}, but init_from={config.init_from} "
                f"has {getattr(shape, name)}. The shape comes from init_from: leave it out."
            )
    if "datamodule.tokenizer" in changed and not stored:
        asked, given = load_tokenizer(config.datamodule.tokenizer), load_tokenizer(tokenizer)
        if asked.fingerprint != given.fingerprint:
            raise InputError(
                f"datamodule.tokenizer={config.datamodule.tokenizer} is not the tokenizer that "
                f"init_from={config.init_from} was trained with. Leave it out."
            )
    config.model = replace(shape, **{key: getattr(config.model, key) for key in _FREE_MODEL_KEYS})
    config.datamodule.tokenizer = tokenizer


def _explain(error: BaseException) -> str:
    """Hydra's errors, without their advice to add a `+`, which would hide a misspelling."""
    text = str(error)
    if unknown := re.match(r"Could not override '([^']+)'\.\nTo append", text):
        return parse.unknown_key(unknown[1])
    cause = error.__cause__ or error.__context__ or error
    if isinstance(cause, OmegaConfBaseException) and cause.full_key:
        where = re.match(r"In '([^']+)'", text)
        return (f"In {where[1]}.yaml, " if where else "") + parse.explain(cause)
    if isinstance(error, UnicodeDecodeError):
        return "A YAML config is not UTF-8. Save it as UTF-8."
    if type(error).__name__ == "OverrideParseException":
        return (
            f"Could not parse the override {getattr(error, 'override', '')}. Write KEY=VALUE, and "
            "quote a value that has commas, brackets or `=` twice: \"key='a,b'\"."
        )
    return re.sub(r"\n+Config search path:.*", "", text, flags=re.DOTALL).strip()
