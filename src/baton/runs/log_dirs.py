"""Where runs are kept, and how a command that is given no folder finds them."""

import os
from contextlib import suppress
from pathlib import Path

from baton.runs.directory import Run, find_runs

# In the working directory: each other `log_dir` that was used from there, one a line.
_NOTES = Path(".baton_log_dirs")


def log_dir(stated: str | None = None) -> Path:
    """Links are not followed."""
    folder = stated or os.environ.get("BATON_LOG_DIR") or "logs"
    return Path(os.path.abspath(os.path.expanduser(folder)))  # noqa: PTH100, PTH111


def known_log_dirs() -> list[Path]:
    noted: list[bytes] = []
    with suppress(OSError):
        noted = _NOTES.read_bytes().splitlines()
    folders = (Path(os.fsdecode(line)) for line in noted if line.startswith(b"/"))
    return [*dict.fromkeys([log_dir(), log_dir("logs"), *filter(os.path.isdir, folders)])]


def remember(stated: str | None) -> None:
    """Also where the variable named it, since another shell may lack that."""
    if (folder := log_dir(stated)) != log_dir("logs"):
        line = b"%s\n" % bytes(folder)
        with suppress(OSError), _NOTES.open("a+b") as notes:  # the folder may be read-only
            notes.seek(0)
            if line not in notes.readlines():
                notes.write(line)


def runs_in(folder: str | None) -> list[Run]:
    """With no `folder`, those of every known one."""
    roots = [log_dir(folder)] if folder else known_log_dirs()
    distinct = {os.path.realpath(root): root for root in reversed(roots)}  # `logs` may be a link
    return [*dict.fromkeys(run for root in reversed(distinct.values()) for run in find_runs(root))]
