"""A copy of the code as it was at submission, which every attempt of a job then runs."""

import importlib.util
import os
import shutil
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path

from baton.config.schema import Config
from baton.config.targets import target_modules
from baton.runs.directory import code_version

_SKIPPED = shutil.ignore_patterns("__pycache__", ".*")


def freeze(folder: Path, configs: Iterable[Config]) -> None:
    """Copy Baton, and the user's own code that the configs name, into `folder`."""
    shutil.copytree(Path(__file__).parents[1], folder / "baton", ignore=_SKIPPED)
    (folder / "baton" / "VERSION").write_text(code_version())
    named = {name for config in configs for name in target_modules(config)}
    for name in named - {"baton", *sys.stdlib_module_names}:
        spec = importlib.util.find_spec(name)
        if spec is None:
            continue  # the job's set-up lines may provide it
        packages = [Path(path) for path in spec.submodule_search_locations or ()]
        home = (packages[0] if packages else Path(spec.origin or ".")).parent
        if _is_installed(home):
            continue
        # The modules and packages beside it come too, as it may import them.
        for package in {*packages, *(path.parent for path in home.glob("*/__init__.py"))}:
            if not (folder / package.name).exists():
                shutil.copytree(package, folder / package.name, ignore=_SKIPPED)
        for module in home.glob("*.py"):
            shutil.copy(module, folder)


def search_path(folder: Path) -> str:
    """The `PYTHONPATH` that puts the copy ahead of the original."""
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


def _is_installed(folder: Path) -> bool:
    return folder.name.endswith("-packages") or folder == Path(sysconfig.get_path("purelib"))
