"""Hydra's errors, as one message that says what to write instead."""

import difflib
import re
from dataclasses import fields

from omegaconf.errors import OmegaConfBaseException

from baton.config import parse
from baton.config.schema import PARTS, SWAPPABLE, Config

_OWN_EXPERIMENT = (
    "An experiment of your own goes in conf/experiment/NAME.yaml (not .yml), and runs with "
    "`--config-dir conf experiment=NAME`."
)
_CHOOSE_IN_DEFAULTS = "In an experiment's `defaults` list, write `- override /{}: {}`."


def explain(error: BaseException) -> str:
    """Hydra's own advice to add a `+` is left out, since it would hide a misspelling."""
    text = re.sub(r"\n+Config search path:.*", "", str(error), flags=re.DOTALL).strip()
    in_file = re.match(r"In '([^']+)'", text)
    where = f"In {in_file[1]}.yaml, " if in_file else ""
    wrapped = error.__cause__ or error.__context__ or error
    cause = error if isinstance(error, OmegaConfBaseException) else wrapped
    if unknown := re.match(r"Could not override '([^']+)'\.\nTo append", text):
        return _unknown_key(unknown[1], getattr(cause, "object_type", None) is dict)
    if isinstance(cause, OmegaConfBaseException) and cause.full_key:
        return where + parse.explain(cause)
    if section := re.search(r"str is not a subclass of (\w+)\. value: (.*)", text):
        group = next((f.name for f in fields(Config) if section[1] in str(f.type)), "GROUP")
        advice = _CHOOSE_IN_DEFAULTS.format(group, section[2])
        return f"{where}`{group}:` takes keys, not a name. {advice}"
    if "Cannot merge DictConfig with ListConfig" in text:
        return (
            f"{where}a list stands where names belong, or names where a list does. Write "
            "`callbacks: {mine: {...}}`, and `mixture` and `weights` likewise. `phases` is a list."
        )
    if nested := re.search(r"Could not find 'experiment/(\w+)/(.+)'", text):
        return f"{where}{nested[1]} is not found. {_CHOOSE_IN_DEFAULTS.format(*nested.groups())}"
    if "Could not find 'experiment/" in text:
        return f"{text}\n{_OWN_EXPERIMENT}"
    if text.startswith("Sweeping over Hydra's configuration"):
        return f"{text}\nIf it is one value with commas, quote it twice: \"key='a,b'\"."
    if isinstance(error, UnicodeDecodeError):
        return "A YAML config is not UTF-8. Save it as UTF-8."
    if type(error).__name__ == "OverrideParseException":
        override = getattr(error, "override", "")
        if "=" not in override and override.endswith((".yaml", ".yml")):
            return f"A config is not given by its path. {_OWN_EXPERIMENT}"
        return (
            f"Could not parse the override {override}. Write KEY=VALUE, and "
            "quote a value that has commas, brackets or `=` twice: \"key='a,b'\"."
        )
    return re.sub(r"\s+(full_key|reference_type|object_type)[:=].*", "", text)


def _unknown_key(name: str, is_argument: bool) -> str:
    from hydra_plugins.baton_launcher._settings import SlurmSettings

    open_ended = ("callbacks", "logger", "loss", "hydra.launcher.additional_parameters")
    parts = (f"model.{part}" for part in PARTS)
    is_argument &= name.split(".")[0] in SWAPPABLE
    if is_argument or name.startswith(tuple(f"{key}." for key in (*open_ended, *parts))):
        return f"{name} is not set yet. To add it, put a plus in front: +{name}=..."
    if not name.startswith("hydra.launcher."):
        return parse.unknown_key(name)
    leaf, known = name.removeprefix("hydra.launcher."), [f.name for f in fields(SlurmSettings)]
    if leaf in known:
        return f"{name} needs `-m hydra/launcher=submitit_slurm`."
    guess = [key for key in known if key.startswith(leaf)] or difflib.get_close_matches(leaf, known)
    hint = f"Did you mean {guess[0]}?" if guess else "`--cfg hydra -p hydra.launcher` lists them."
    return f"{name} is not one of the launcher's keys. {hint}"
