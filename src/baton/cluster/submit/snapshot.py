"""A copy of the code as it was at submission, which every attempt of a job then runs."""

import importlib.util
import logging
import os
import shutil
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path

import baton
from baton.config.schema import Config
from baton.config.targets import target_modules
from baton.runs.versions import code_version

log = logging.getLogger(__name__)

_SKIPPED = shutil.ignore_patterns("__pycache__", ".*")
_CODE = (".py", ".pyi", ".so", ".c", ".cc", ".cpp", ".h", ".cu", ".cuh", ".yaml", ".yml", ".toml")
# A package's other files are copied too, if together they are too small to be a corpus.
_MAX_RESOURCE_BYTES = 2**16


def freeze(folder: Path, configs: Iterable[Config]) -> None:
    """Copy Baton, and the user's own code that the configs name, into `folder`."""
    # Baton's bytecode comes along, or every rank of every job would compile it at its start.
    # `*.pyc.*` is bytecode that another process is writing, and may rename during the copy.
    skipped = shutil.ignore_patterns(".*", "*.pyc.*")
    shutil.copytree(Path(baton.__file__).parent, folder / "baton", ignore=skipped)
    (folder / "baton" / "VERSION").write_text(code_version())
    modules = {name for config in configs for name in target_modules(config)}
    for name in modules - {"baton", *sys.stdlib_module_names}:
        _copy_with_neighbours(name, folder)


def _copy_with_neighbours(name: str, folder: Path) -> None:
    """Copy a top-level module of the user's, with the modules beside it, which it may import."""
    spec = importlib.util.find_spec(name)
    if spec is None:
        return  # the job's `setup` lines may provide the module
    packages = [Path(path) for path in spec.submodule_search_locations or ()]
    home = packages[0].parent if packages else Path(spec.origin or ".").parent
    is_installed = home.name.endswith("-packages") or home == Path(sysconfig.get_path("purelib"))
    if is_installed:
        return
    packages += [path.parent for path in home.glob("*/__init__.py")]
    for package in set(packages):
        if not (folder / package.name).exists():
            _copy_package(package, folder / package.name)
    for module in home.glob("*.py"):
        shutil.copy(module, folder)


def _copy_package(package: Path, copy: Path) -> None:
    files = []
    for parent, folders, names in os.walk(package, followlinks=True):
        folders[:] = set(folders) - _SKIPPED(parent, folders)
        paths = [Path(parent, name) for name in set(names) - _SKIPPED(parent, names)]
        files += [path for path in paths if path.is_file()]
    resource_bytes = sum(file.stat().st_size for file in files if file.suffix not in _CODE)
    if resource_bytes > _MAX_RESOURCE_BYTES:
        log.info("The job's copy of %s has its code, and not its data files.", package.name)
        files = [file for file in files if file.suffix in _CODE]
    for file in files:
        target = copy / file.relative_to(package)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, target)
