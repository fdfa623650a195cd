"""Which code made a run: the versions of Baton and its libraries, and the user's own files."""

import json
import platform
import subprocess
import sys
import sysconfig
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import xxhash

import baton
from baton.storage.atomic import write_text

_LIBRARIES = ("torch", "lightning", "hydra-core", "submitit", "tokenizers", "datasets")
# The last prefix is that of `<string>` and `<frozen ...>`.
_NOT_THE_USERS = (sysconfig.get_path("stdlib"), f"{Path(baton.__file__).parent}/", "<")


def code_version() -> str:
    """Return Baton's version, with the commit if it runs from a checkout or a snapshot of one."""
    package = Path(baton.__file__).parent
    with suppress(OSError):
        return (package / "VERSION").read_text()
    if (package.parents[1] / ".git").exists():
        with suppress(OSError, subprocess.SubprocessError):
            command = ["git", "-C", str(package), "describe", "--always", "--dirty"]
            described = subprocess.run(command, capture_output=True, text=True, check=True)
            return f"{baton.__version__}+{described.stdout.strip()}"
    return baton.__version__


def is_users_file(path: str) -> bool:
    """Return whether a source file belongs neither to Python, nor to Baton, nor to a library."""
    return not (path.startswith(_NOT_THE_USERS) or "-packages/" in path)


def record_versions(run_dir: Path) -> list[str]:
    """Write `versions.json`, and return a sentence for each change that may alter the result."""
    versions: dict[str, object] = {"baton": code_version(), "python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):  # local files need no `datasets`
            versions[name] = metadata.version(name)
    path = run_dir / "versions.json"
    sources = _checksums_of_users_files()
    changes = []
    with suppress(OSError, ValueError, KeyError, TypeError):  # the file is missing or damaged
        before = json.loads(path.read_bytes())
        if before["torch"] != versions["torch"]:
            changes.append(
                f"torch was {before['torch']} at the last attempt, so rounding may differ."
            )
        known = dict(before["sources"])
        edited = [name for name in sources if name in known and known[name] != sources[name]]
        if edited:
            changes.append(
                f"{', '.join(edited)} changed since the last attempt. The run goes on with the new "
                "code, so it may not end as it would have."
            )
        sources = known | sources
    write_text(path, json.dumps(versions | {"sources": sources}, indent=1))
    return changes


def _checksums_of_users_files() -> dict[str, str]:
    """A file's key is its path from the import root, which a submission's copy shares."""
    checksums = {}
    for name, module in list(sys.modules.items()):
        # A plain `getattr` would make a lazy module import itself.
        file = getattr(module, "__dict__", {}).get("__file__")
        if not (isinstance(file, str) and file.endswith(".py") and is_users_file(file)):
            continue
        depth = len(name.split("."))
        if file.endswith("__init__.py"):
            depth += 1
        with suppress(OSError):
            key = "/".join(Path(file).parts[-depth:])
            checksums[key] = xxhash.xxh3_64_hexdigest(Path(file).read_bytes())
    return dict(sorted(checksums.items()))
