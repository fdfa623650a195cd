"""Runs Hydra on a command line, and turns its errors into one message."""

import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigSource
from hydra.plugins.sweeper import Sweeper
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from baton.config.hydra import composition
from baton.config.hydra import errors as hydra_errors
from baton.config.schema import Config
from baton.errors import BatonError, InputError
from baton.launch.resolve import resolve
from baton.runs.log_dirs import log_dir


def run_hydra(
    task: Callable[[Config], Any],
    argv: Sequence[str],
    *,
    trains: bool,
    prepares: bool = False,
    root: str = "config",
) -> None:
    """Compose `argv` and call `task`, or with `-m` a launcher, which may submit it."""
    from hydra_plugins.baton_launcher._settings import register as register_launchers

    ConfigStore.instance().store(name="schema", node=Config)
    register_launchers()
    composition.install()
    ConfigSource._get_header_dict = staticmethod(_read_header)  # type: ignore[method-assign, assignment]
    Sweeper.validate_batch_is_legal = _validate_batch  # type: ignore[method-assign, assignment]
    OmegaConf.register_new_resolver("baton.log_dir", lambda key: str(log_dir(key)), replace=True)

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

    vars(run_task).update(trains=trains, prepares=prepares)
    main = hydra.main("pkg://baton.configs", config_name=root, version_base="1.3")(run_task)

    os.environ["HYDRA_FULL_ERROR"] = "1"  # or Hydra would print the error itself, and exit with 1
    real_argv, sys.argv = sys.argv, [sys.argv[0], *_for_hydra(argv)]
    try:
        main()
        if failures:
            raise failures[0]
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeDecodeError) as error:
        raise InputError(hydra_errors.explain(error)) from None
    finally:
        sys.argv = real_argv


def _validate_batch(sweeper: Any, batch: Any, stock: Any = Sweeper.validate_batch_is_legal) -> None:
    """Hydra composes every member before it calls the launcher. Baton's do that themselves."""
    if not getattr(getattr(sweeper, "launcher", None), "checks_members", False):
        stock(sweeper, batch)


def _read_header(text: str, read: Any = ConfigSource._get_header_dict) -> Any:
    """Hydra misses `# @package` behind a byte-order mark, a `---` or another comment."""
    return read("\n".join(re.findall(r"^\ufeff?(#\s*@package\b.*)", text, re.MULTILINE)))


def _for_hydra(argv: Sequence[str]) -> list[str]:
    """Hydra takes no flag between two overrides, and no -m beside a flag that only prints."""
    flags = {word.split("=")[0] for word in argv if word.startswith("-")}
    sections = {field.name for field in fields(Config)} | {"experiment"}
    for flag in flags:
        if flag.startswith("--") and flag[2:].split(".")[0] in sections:
            raise InputError(f"{flag} is not a flag. Write {flag[2:]}=VALUE, with no dashes.")
    if flags & {"--cfg", "-c", "--info", "-i"}:
        argv = [word for word in argv if word not in ("-m", "--multirun")]
    return sorted(argv, key=lambda word: bool(re.match(r"[+~]*[\w.@]+(/[\w@]+)*=|~\w", word)))
