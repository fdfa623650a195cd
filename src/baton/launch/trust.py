"""Keeps `baton resume` and `baton branch` from running what a stranger's run names.

Baton leaves a mark, in the user's own state folder, for each class with its arguments and each
version of code that the user has trained with. A run that holds only such things is trusted,
wherever it has been moved or copied.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from baton import redaction
from baton.branches import lineage
from baton.branches.changes import moved
from baton.config import targets
from baton.config.parse import own_nodes
from baton.config.schema import TRANSFORMERS, Config
from baton.errors import InputError
from baton.evals.selection import is_task_file, task_names
from baton.runs import provenance
from baton.runs.code import syntax
from baton.runs.code.files import Code, collect
from baton.runs.directory import Run
from baton.runs.stored_config import stored_launcher

FLAG = "--trust_code"
# Classes that run no other code, whatever their arguments.
_HARMLESS = re.compile(
    r"baton\.(api|engine\.[\w.]+|training\.(loggers|callbacks\.\w+|objectives\.\w+))\.[A-Z]\w*"
    r"|lightning\.pytorch\.(callbacks|loggers|profilers)\.[A-Z]\w*"
    r"|torch\.(nn|optim|optim\.lr_scheduler)\.[A-Z]\w*"
    rf"|{re.escape(TRANSFORMERS)}"
)
# The launcher's settings that are, or may be, commands.
_COMMAND_KEYS = ("setup", "python", "srun_args", "additional_parameters")


def remember(config: Config, code: Code) -> None:
    """Note that the user has trained with these classes and this code."""
    for _, node in _risky_nodes(config):
        _mark(node)
    if code.files:
        _mark(code.checksum)


def remember_launcher(settings: dict[str, Any]) -> None:
    if commands := _commands(settings):
        _mark(commands)


def require(run: Run, config: Config, *, is_given: bool, uses_launcher: bool) -> None:
    """Raise an `InputError` unless the user knows all that `run`, which has `config`, would call.

    `is_given` says that the command has `--trust_code`, which holds for later commands too.
    """
    record = lineage.read(run)
    configs = [config]
    if record:
        configs += [record.parent, record.base, *(stage.config for stage in record.stages)]
    # A run from before Baton kept marks has none. It can only reach the user's own project.
    is_unrecorded = provenance.stored_code(run) is None
    unknown: dict[str, Any] = {}
    for each in configs:
        for key, node in _risky_nodes(each):
            if not (_is_marked(node) or (is_unrecorded and _is_in_project(node, run))):
                unknown[f"{key}={node['_target_']}"] = node
    for code in _versions(run):
        if not _is_known(code):
            unknown[f"the code in {Run(code.folder or run.path)}"] = code.checksum
    commands = _commands(stored_launcher(run) or {}) if uses_launcher else {}
    if commands and not _is_marked(commands):
        unknown["the job's commands in launcher.json"] = commands
    if unknown and not is_given:
        raise InputError(
            f"{run} would run {', '.join(unknown)}, which you have not trained with here. Read "
            f"its config.yaml and its code, and if you trust them add {FLAG}."
        )
    for item in unknown.values():
        _mark(item)


def require_code(run: Run, code: Code) -> None:
    """The same, where the command itself gives the config, and only the code is the run's."""
    if not _is_known(code):
        raise InputError(
            f"You have not trained here with the code that {run} has stored. If you trust it: "
            f"baton resume {run} {FLAG}"
        )


def _versions(run: Run) -> Iterator[Code]:
    for step in {None, *(version.after_step for version in provenance.read(run).code)}:
        code = provenance.stored_code(run, step)
        if code:
            yield code


def _is_known(code: Code) -> bool:
    return not code.files or _is_marked(code.checksum)


def _risky_nodes(config: Config) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each node that may run any code, with its paths into the run made general."""
    for key, node in own_nodes(config).items():
        if not _is_harmless(node):
            yield key, moved(node, str(config.run_dir), "${run_dir}")


def _is_harmless(node: dict[str, Any]) -> bool:
    if not all(_HARMLESS.fullmatch(target) for _, target in targets.targets_in(node, "")):
        return False
    if node.get("trust_code"):  # the run's copy of its teacher may then bring any code
        return False
    # A task's YAML file may name functions, and a kernel's name may be a repository on the Hub.
    if node.get("include_path") or any(map(is_task_file, task_names(node.get("tasks")))):
        return False
    if any(key.endswith("_implementation") and "/" in str(node[key]) for key in map(str, node)):
        return False
    return not redaction.REFERENCE.search(repr(node))  # a logger could send the secret away


def _is_in_project(node: dict[str, Any], run: Run) -> bool:
    """Return whether the node names classes that the user's own files define."""
    if _HARMLESS.fullmatch(str(node["_target_"])):  # so its arguments are what may run code
        return False
    targets.search_working_directory()
    for _, target in targets.targets_in(node, ""):
        if _HARMLESS.fullmatch(target):
            continue
        module, _, name = target.rpartition(".")
        code = collect([target])
        if not code.file_of(module) or any(run.path in f.path.parents for f in code.files.values()):
            return False
        sources = [file.content for path, file in code.files.items() if path.endswith(".py")]
        definitions = [each for source in sources for each in syntax.statements(source)]
        if not any(getattr(each, "name", None) == name for each in definitions):
            return False
    return True


def _commands(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: settings[key] for key in _COMMAND_KEYS if settings.get(key)}


def _mark_of(item: Any) -> Path:
    state = os.environ.get("XDG_STATE_HOME") or Path("~/.local/state").expanduser()
    digest = hashlib.sha256(json.dumps(item, sort_keys=True, default=str).encode()).hexdigest()
    return Path(state, "baton", "trusted", digest)


def _is_marked(item: Any) -> bool:
    return os.path.exists(_mark_of(item))  # noqa: PTH110 (False for a folder that is closed)


def _mark(item: Any) -> None:
    with suppress(OSError):  # a compute node may have no home, and the submitter has left the mark
        _mark_of(item).parent.mkdir(parents=True, exist_ok=True)
        _mark_of(item).touch()
