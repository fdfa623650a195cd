"""Where runs are kept, and how a command that is given no folder finds them."""

import os
from contextlib import suppress
from pathlib import Path

from baton.runs.directory import Run, find_runs
from baton.storage.paths import refuse_url

# This file in the working directory lists each other `log_dir` that was used from there.
_NOTES = Path(".baton_log_dirs")
_NEWLINE = b"/./n"  # stands for a newline there, since a normalised path never has `/./`


def log_dir(stated: str | None = None) -> Path:
    """Return the absolute folder for new runs: `stated`, `$BATON_LOG_DIR` or `logs`.

    Links are not followed.
    """
    folder = stated or os.environ.get("BATON_LOG_DIR") or "logs"
    refuse_url(folder, "The folder of runs" if stated else "$BATON_LOG_DIR")
    return Path(os.path.abspath(os.path.expanduser(folder)))  # noqa: PTH100, PTH111


def known_log_dirs() -> list[Path]:
    """Return the default folders, and those that `remember` has noted and that still exist."""
    folders = [log_dir(), log_dir("logs")]
    with suppress(OSError):
        for line in _NOTES.read_bytes().split(b"\n"):
            name = line.replace(_NEWLINE, b"\n")
            if name.startswith(b"/") and os.path.isdir(name):  # noqa: PTH112
                folders.append(Path(os.fsdecode(name)))
    return list(dict.fromkeys(folders))


def remember(stated: str | None) -> None:
    """Note a folder that holds runs, even one from `$BATON_LOG_DIR`, which a shell may lack."""
    folder = log_dir(stated)
    if folder == log_dir("logs"):
        return
    line = bytes(folder).replace(b"\n", _NEWLINE) + b"\n"
    with suppress(OSError), _NOTES.open("a+b") as notes:  # the working directory may be read-only
        notes.seek(0)
        if line not in notes.readlines():
            notes.write(line)


def runs_in(folder: str | None) -> list[Run]:
    """Return the runs under `folder`, or with None, those under every known folder."""
    roots = [log_dir(folder)] if folder else known_log_dirs()
    distinct: dict[str, Path] = {}
    for root in roots:
        distinct.setdefault(os.path.realpath(root), root)  # `logs` may be a link to another
    runs = [run for root in distinct.values() for run in find_runs(root)]
    return list(dict.fromkeys(runs))
