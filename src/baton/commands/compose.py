"""Runs Hydra on a command line, and turns its errors into one message."""

import os
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigSource
from hydra.types import RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from baton.commands.resolve import resolve
from baton.config import parse
from baton.config.schema import Config
from baton.errors import BatonError, InputError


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
