"""A copy of the code as it was at submission, which every attempt of a job then runs."""

import importlib.util
import logging
import os
import shutil
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path

from baton.config.schema import Config
from baton.config.targets import target_modules
from baton.runs.versions import code_version

_SKIPPED = shutil.ignore_patterns("__pycache__", ".*")
_CODE = (".py", ".pyi", ".so", ".c", ".cc", ".cpp", ".h", ".cu", ".cuh", ".yaml", ".yml", ".toml")
# A package's other files come too, if together they are too small to be a corpus.
_RESOURCE_BYTES = 2**16

log = logging.getLogger(__name__)


def freeze(folder: Path, configs: Iterable[Config]) -> None:
    """Copy Baton, and the user's own code that the configs name, into `folder`."""
    shutil.copytree(Path(__file__).parents[2], folder / "baton", ignore=_SKIPPED)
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
                _copy_code(package, folder / package.name)
        for module in home.glob("*.py"):
            shutil.copy(module, folder)


def _copy_code(package: Path, copy: Path) -> None:
    code: list[Path] = []
    others: list[Path] = []
    for parent, folders, names in os.walk(package, followlinks=True):
        folders[:] = set(folders) - _SKIPPED(parent, folders)
        for file in (Path(parent, name) for name in set(names) - _SKIPPED(parent, names)):
            if file.is_file():
                (code if file.suffix in _CODE else others).append(file)
    if sum(file.stat().st_size for file in others) > _RESOURCE_BYTES:
        log.info("The job's copy of %s has its code, and not its data files.", package.name)
        others = []
    for file in code + others:
        (target := copy / file.relative_to(package)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, target)


def search_path(folder: Path) -> str:
    """The `PYTHONPATH` that puts the copy ahead of the original."""
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


def _is_installed(folder: Path) -> bool:
    return folder.name.endswith("-packages") or folder == Path(sysconfig.get_path("purelib"))
