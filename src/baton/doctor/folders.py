"""What Baton needs of a filesystem: locks, atomic renames, room and speed, seen from every rank."""

import fcntl
import os
import shutil
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from rich.filesize import decimal

from baton.doctor import Check
from baton.engine.ranks import Ranks
from baton.storage.atomic import point_link, write_text

_WRITTEN_MIB = 128
# NFS may take this long to show one node's change to another node.
_VISIBLE_SECONDS = 60

Verdict = tuple[bool, str]  # whether a test passed, and what it found


@dataclass
class Folder:
    """A folder that the real run would use, and what the run would need of it."""

    name: str
    path: str  # the tests write here, so by then it is a scratch folder on the same filesystem
    key: str  # the override with which the user chooses another folder
    needed: int  # the bytes that the whole run takes
    checkpoint: int = 0  # the bytes that must be written within `warning_seconds`
    warning_seconds: float = 0
    needs_locks: bool = True


def check_folder(folder: Folder, ranks: Ranks) -> list[Check]:
    """Test a folder's filesystem. All ranks call this together, and get the same answer."""
    tests: dict[str, Callable[[Folder, Ranks], Verdict]] = {
        "renames": _renames,
        "locks": _locks,
        "free space": _space,
        "write rate": _write_rate,
    }
    if not folder.needs_locks:
        del tests["locks"]
    checks = []
    for name, test in tests.items():
        try:
            ok, detail = test(folder, ranks)
        except OSError as error:
            ok, detail = False, f"{error.strerror or error}."
        if not ok:
            detail += f" Choose another filesystem with {folder.key}."
        checks.append(Check(f"{folder.name}: {name}", ok, detail))
    return checks


def _renames(folder: Folder, ranks: Ranks) -> Verdict:
    """Do what a save does: rename a folder into place, move a link to it, and replace a file."""
    root = Path(folder.path)

    def save_while_reading() -> bool:
        for name in ("old", "new"):
            (root / "staged").mkdir()
            write_text(root / "staged" / "file", name)
            (root / "staged").rename(root / name)
            point_link(root / "latest", root / name)
        seen = set()
        done = threading.Event()

        def read() -> None:
            while not done.is_set():
                seen.add(_read(root / "latest" / "file"))

        reader = threading.Thread(target=read, daemon=True)
        reader.start()
        try:
            for _ in range(20):
                write_text(root / "new" / "file", "new")
        finally:
            done.set()
            reader.join()
        return seen <= {"new"}

    def sees_the_new_file() -> bool:
        deadline = time.monotonic() + _VISIBLE_SECONDS
        while _read(root / "latest" / "file") != "new":
            if time.monotonic() > deadline:
                return False
            time.sleep(0.5)
        return True

    if not ranks.on_rank_zero(save_while_reading):
        return False, "A reader found a file missing or half written while it was being replaced."
    saw_it = ranks.on_each(sees_the_new_file)
    if not all(saw_it):
        rank = saw_it.index(False)
        return False, f"Rank {rank} does not see rank 0's files: the nodes do not share it."
    return True, "Atomic, and seen by every rank."


def _read(path: Path) -> str | None:
    try:
        return path.read_text()
    except OSError:
        return None


def _locks(folder: Folder, ranks: Ranks) -> Verdict:
    """Take a lock on rank 0, and then have every rank try to take it too."""
    path = Path(folder.path, "lock")
    risk = "so two jobs could write to the same files."
    with ExitStack() as files:

        def can_lock() -> bool:
            try:
                fcntl.flock(files.enter_context(path.open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            return True

        try:
            ranks.on_rank_zero(can_lock)
            intruders = ranks.on_each(can_lock)
        except OSError as error:
            return False, f"flock fails ({error.strerror}), {risk}"
    if any(intruders):
        return False, (
            f"Rank {intruders.index(True)} took a lock that rank 0 held, {risk} Lustre's "
            "localflock and NFS's nolock allow this."
        )
    return True, "A held lock keeps every rank out."


def _space(folder: Folder, ranks: Ranks) -> Verdict:
    free = ranks.on_rank_zero(lambda: shutil.disk_usage(folder.path).free)
    detail = f"{decimal(free)} free, and the run needs up to {decimal(folder.needed)}."
    return free >= folder.needed, f"{detail} A quota is not seen."


def _write_rate(folder: Folder, ranks: Ranks) -> Verdict:
    """Time one rank of each node as they all write at once."""

    def write() -> float:
        if ranks.layout.local_rank:
            return 0
        path = Path(folder.path, f"written_{ranks.layout.rank}")
        block = os.urandom(2**20)  # random, so that a filesystem cannot compress it
        began = time.monotonic()
        with path.open("wb") as file:
            file.writelines([block] * _WRITTEN_MIB)
            file.flush()
            os.fsync(file.fileno())
        seconds = time.monotonic() - began
        path.unlink()
        return seconds

    rate = ranks.layout.nodes * _WRITTEN_MIB * 2**20 / max(ranks.on_each(write))
    detail = f"{decimal(int(rate))}/s from {ranks.layout.nodes} node(s)."
    if not folder.checkpoint:
        return True, detail
    seconds = folder.checkpoint / rate
    detail += f" A checkpoint of {decimal(folder.checkpoint)} takes about {seconds:.1f} s."
    if seconds < folder.warning_seconds:
        return True, detail
    return False, (
        f"{detail} A job is warned only {folder.warning_seconds:g} s before its limit: raise "
        "hydra.launcher.signal_delay_s, or write faster."
    )
